"""Feeds a command's input and collects its output, for run()'s `input` and `capture_output`."""

import contextlib
import io
import os
import select
import selectors
import subprocess
import threading
import time
from typing import NamedTuple, Self

from pgfs.api.steps.run_namespace import Stream
from pgfs.errors import UsageError

_READ_BYTES = 1 << 16


class TextMode(NamedTuple):
    encoding: str | None
    errors: str | None

    def encode(self, text: str) -> bytes:
        with io.TextIOWrapper(buffer := io.BytesIO(), self.encoding, self.errors, write_through=True) as file:
            file.write(text)
            return buffer.getvalue()

    def decode(self, data: bytes) -> str:
        return io.TextIOWrapper(io.BytesIO(data), self.encoding, self.errors).read()


class Pipes:
    """A context manager. `streams` are for the command: those given, with a pipe in place of each subprocess.PIPE."""

    def __init__(
        self, streams: tuple[Stream, Stream, Stream], given: bytes | str | None, text: TextMode | None
    ) -> None:
        if given is not None and isinstance(given, str) != bool(text):
            raise UsageError("`input` is a str with text=True, and bytes without it.", "add text=True, or leave it out")
        self._text, self._wanted = text, streams
        self._input = memoryview(text.encode(given) if text and isinstance(given, str) else given or b"")  # type: ignore[arg-type]
        self._output = {number: io.BytesIO() for number in (1, 2) if streams[number] == subprocess.PIPE}
        self._pump: threading.Thread | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as held:
            self._theirs = held.enter_context(contextlib.ExitStack())
            self._selector = held.enter_context(selectors.DefaultSelector())
            self.streams = [self._pipe(n, held) if s == subprocess.PIPE else s for n, s in enumerate(self._wanted)]
            self._stop = os.eventfd(0)
            held.callback(os.close, self._stop)
            self._held = held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._halt()
        self._held.close()

    def start(self) -> None:
        """Call once the command has its streams."""
        self._theirs.close()
        if self._selector.get_map():
            self._selector.register(self._stop, selectors.EVENT_READ)
            self._pump = threading.Thread(target=self._move, daemon=True)
            self._pump.start()

    def drain(self, deadline: float | None) -> bool:
        """Waits until no process has the pipes open. False if the deadline, a monotonic time, comes first."""
        if self._pump:
            self._pump.join(None if deadline is None else max(deadline - time.monotonic(), 0))
            return not self._pump.is_alive()
        return True

    def collected(self, is_complete: bool = True) -> tuple[bytes | str | None, bytes | str | None]:
        """The output and the error output. Output that was cut off may end in half a character."""
        self._halt()
        text = self._text and (self._text if is_complete else self._text._replace(errors="replace"))
        found = {number: text.decode(b.getvalue()) if text else b.getvalue() for number, b in self._output.items()}
        return found.get(1), found.get(2)

    def _pipe(self, number: int, held: contextlib.ExitStack) -> int:
        reading, writing = os.pipe()
        theirs, ours = (writing, reading) if number else (reading, writing)
        self._theirs.callback(os.close, theirs)
        file = held.enter_context(io.FileIO(ours, "r" if number else "w"))
        self._selector.register(file, selectors.EVENT_READ if number else selectors.EVENT_WRITE, number)
        return theirs

    def _move(self) -> None:
        while len(self._selector.get_map()) > 1:
            for key, _ in self._selector.select():
                if key.fd == self._stop:
                    return
                if not (self._read(key.fd, key.data) if key.data else self._write(key.fd)):
                    self._selector.unregister(key.fileobj)
                    key.fileobj.close()  # type: ignore[union-attr]

    def _read(self, descriptor: int, number: int) -> bool:
        return bool(self._output[number].write(os.read(descriptor, _READ_BYTES)))

    def _write(self, descriptor: int) -> bool:
        try:
            self._input = self._input[os.write(descriptor, self._input[: select.PIPE_BUF]) :]
        except BrokenPipeError:
            return False
        return bool(self._input)

    def _halt(self) -> None:
        if self._pump:
            os.eventfd_write(self._stop, 1)
            self._pump.join()
