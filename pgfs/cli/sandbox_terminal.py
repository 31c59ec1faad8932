"""Connects `pgfs run --sandbox` to the user's terminal.

The sandboxed command cannot join this terminal's session, so it gets a pseudo-terminal, which this module relays.
"""

import contextlib
import fcntl
import os
import select
import signal
import termios
import tty
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pgfs.api.steps.command_step import CommandStep
    from pgfs.api.steps.sandbox_jobs import SandboxedCommand

_KEYS = (signal.SIGINT, signal.SIGQUIT)
_PASSED_ON = (*_KEYS, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
_LAST_READS = 64  # more than a terminal holds, and a bound if something that it left running goes on writing


def attend(attempt: "CommandStep") -> tuple[int, bool]:
    """Runs the command. Returns its return code, and whether a signal from a key such as Ctrl-C was passed on."""
    terminals = [number for number in range(3) if os.isatty(number)]
    master, slave = os.openpty() if terminals else (None, None)
    if slave is not None:
        termios.tcsetattr(slave, termios.TCSANOW, termios.tcgetattr(terminals[0]))
        _resize(terminals[0], slave)
    early: list[int] = []
    for number in _PASSED_ON:
        signal.signal(number, lambda received, _: early.append(received))
    try:
        command = attempt.start_sandboxed([slave if number in terminals else None for number in range(3)], master)
    finally:
        if slave is not None:
            os.close(slave)
    keys: list[int] = []

    def pass_on(number: int, _: object = None) -> None:
        keys.extend([number] * (number in _KEYS))
        command.send_signal(number, to_group=number in _KEYS)

    for number in _PASSED_ON:
        signal.signal(number, pass_on)
    for received in early:
        pass_on(received)
    if master is not None:
        signal.signal(signal.SIGWINCH, lambda *_: _resize(terminals[0], master))
        _relay(command, master, terminals)
    return command.wait(), bool(keys)


def _relay(command: "SandboxedCommand", master: int, terminals: list[int]) -> None:
    screen, typed = terminals[-1], b""
    os.set_blocking(master, False)
    with _keyboard(terminals) as sources:
        sources.append(master)
        while not command.conversation.has_answer:
            daemon = command.conversation.connection.fileno()
            wanted = [daemon, *(source for source in sources if source or not typed)]
            readable, writable, _ = select.select(wanted, [master] * bool(typed), [])
            if master in readable and not _show(master, screen):
                sources.remove(master)
            if writable:
                typed = typed[os.write(master, typed) :]
            if 0 in readable and not (typed := _read(0)):
                sources.remove(0)
            if daemon in readable:
                command.listen()
        for _ in range(_LAST_READS):
            if not _show(master, screen):
                break


def _show(master: int, screen: int) -> bool:
    data = rest = _read(master)
    with contextlib.suppress(OSError):
        while rest:
            rest = rest[os.write(screen, rest) :]
    return bool(data)


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, 1 << 16)
    except OSError:
        return b""


@contextlib.contextmanager
def _keyboard(terminals: list[int]) -> Iterator[list[int]]:
    """Yields [0], with stdin in raw mode, if stdin is a terminal and this process is in its foreground. Else []."""
    try:
        is_ours = 0 in terminals and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:  # it is not this session's terminal, so nothing forbids reading it
        is_ours = True
    if not is_ours:
        yield []
        return
    settings = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    if 1 not in terminals:  # the rest of a pipeline writes to it too
        raw = termios.tcgetattr(0)
        termios.tcsetattr(0, termios.TCSANOW, [raw[0], settings[1], *raw[2:]])
    try:
        yield [0]
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, settings)


def _resize(terminal: int, own: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.ioctl(own, termios.TIOCSWINSZ, fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(8)))
