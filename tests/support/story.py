"""Scripted agents at work on a small project, with one bad step."""

import shutil
import struct
import subprocess
import time
import zlib

import pgfs

POLICY = """
protected = ["/deploy/"]

[[scope]]
actor = "codex"
paths = ["/docs/", "/static/"]
enforce = false

[review.checks]
syntax = "python3 -B -c 'import shop.prices'"
"""
PRICES = '''"""What an order costs."""

from decimal import Decimal

TAX = Decimal("0.19")


def subtotal(items):
    return sum(item.price * item.count for item in items)


def total(items):
    # Tax is added last.
    return round(subtotal(items) * (1 + TAX), 2)
'''
_DISCOUNTS = "Add discount codes to the checkout, and keep the tests passing."


def png(red, green, blue, side=96):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    def pixel(x, y):
        return bytes((red, green, blue, 255 * ((2 * x - side) ** 2 + (2 * y - side) ** 2 < (side - 8) ** 2)))

    rows = b"".join(b"\0" + b"".join(pixel(x, y) for x in range(side)) for y in range(side))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 6, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


class Story:
    def __init__(self, top, pause=0.0):
        self.top, self._pause = top, pause

    def tell(self, workspace, fork_at):
        """Returns the number of the bad step."""
        self.workspace = workspace
        workspace.set_policy(POLICY)
        self._write({
            "README.md": "# Shop\n\nA small checkout.\n", "shop/__init__.py": "", "shop/prices.py": PRICES,
            "tests/test_prices.py": "def test_total():\n    assert total([]) == 0\n",
            ".gitignore": "node_modules/\n", "static/logo.png": png(36, 87, 197),
            **{f"data/orders-{n}.csv": f"order,total\n{n},19.99\n" for n in range(1, 7)},
        })  # fmt: skip
        workspace.savepoint("before-discounts", "The tests pass.")
        for name in ("shop/prices.py", "tests/test_prices.py", "README.md"):
            self._step("claude", "Read", {"file_path": name})
        self._step("claude", "Write", {"file_path": "shop/codes.py"}, {"shop/codes.py": 'CODES = {"WELCOME": 10}\n'})
        discounted = PRICES.replace("def total(items):", "def total(items, discount=0):").replace(
            "subtotal(items) * (1 +", "(subtotal(items) - discount) * (1 +"
        )
        self._step("claude", "Edit", {"file_path": "shop/prices.py"}, {"shop/prices.py": discounted})
        self._in_a_fork(fork_at)
        packages = {f"node_modules/lib{n // 10}/part{n}.js": f"export default {n};\n" for n in range(60)}
        self._step("claude", "Bash", "npm install", {"package.json": '{"name": "shop"}\n', **packages})
        self._step("claude", "Bash", "pytest -q", failure="1 failed: test_total, 23.79 != 23.78")
        workspace.savepoint("discounts")
        self._step("claude", "Bash", "sed -i 's/round(/int(/' shop/prices.py", {"shop/prices.py": "broken\n"})
        workspace.rollback("discounts")
        untaxed = {"shop/prices.py": discounted.replace('"0.19"', '"0"'), "data": None}
        bad = self._step("claude", "Bash", "sed -i 's/0.19/0/' shop/prices.py && rm -rf data", untaxed)
        self._step("claude", "Grep", {"pattern": "TAX"})
        self._step("claude", "Bash", "pytest -q")
        self._write({"README.md": "# Shop\n\nA small checkout, with discount codes.\n"})
        workspace.merge("docs")
        return bad

    def _in_a_fork(self, directory):
        self.workspace.fork("docs", mount=directory)
        side, prompt = Story(directory, self._pause), "Document the checkout, and freshen the logo."
        with pgfs.open(directory) as side.workspace:
            side._step(
                "codex", "Write", {"file_path": "docs/checkout.md"}, {"docs/checkout.md": "# Checkout\n"}, prompt
            )
            self._step("codex", "Bash", "make logo", {"static/logo.png": png(11, 122, 110)}, prompt)
            self.workspace.fork("cleanup", at="docs")
        pgfs.unmount(directory)

    def _step(self, actor, tool, subject, files=None, prompt=_DISCOUNTS, failure=None):
        command, arguments = (subject, None) if isinstance(subject, str) else (None, subject)
        try:
            with self.workspace.step(tool, arguments, command=command, actor=actor, prompt=prompt) as step:
                self._write(files or {})
                if failure:
                    step.result = failure
                    raise subprocess.SubprocessError
        except subprocess.SubprocessError:
            pass
        return step.number

    def _write(self, files):
        for name, content in files.items():
            path = self.top / name
            if content is None:
                shutil.rmtree(path)
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content.encode() if isinstance(content, str) else content)
        time.sleep(self._pause * min(1 + len(files), 4))
