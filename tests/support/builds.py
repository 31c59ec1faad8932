"""Tiny projects for real build tools. Each program prints the word in its library, and the one in its main file."""

import shlex
from os.path import dirname
from typing import NamedTuple


class Tool(NamedTuple):
    fixed: dict[str, str]
    library: dict[str, str]
    """By name, with WORD in place of the word."""
    main: dict[str, str]
    build: str
    """It runs in the project, builds into $OUT and prints what the program does."""


_C_LIBRARY = {"lib.c": 'const char *word(void) { return "WORD"; }\n', "word.txt": "WORD\n"}
_C_MAIN = {
    "main.c": 'int printf(const char *, ...); const char *word(void);\nint main() { printf("%s WORD\\n", word()); }\n'
}
_MAKEFILE = """\
OUT = out
all: $(OUT)/app $(OUT)/copy.txt
$(OUT)/copy.txt: word.txt
\tcat $< >$@
$(OUT)/app: $(OUT)/main.o $(OUT)/lib.o
\tcc -o $@ $^
$(OUT)/%.o: %.c
\tcc -c -o $@ $<
"""
_NINJA = """\
rule compile
  command = cc -c -o $out $in
rule link
  command = cc -o $out $in
rule copy
  command = cat $in >$out
build main.o: compile source/main.c
build lib.o: compile source/lib.c
build app: link main.o lib.o
build copy.txt: copy source/word.txt
"""
_MANIFEST = """\
[package]
name = "app"
version = "0.1.0"
edition = "2021"
[profile.dev]
debug = false
incremental = false
[workspace]
"""
_TSCONFIG = """{
  "compilerOptions": {"incremental": true, "lib": ["es5"], "types": [], "skipLibCheck": true, "module": "commonjs"},
  "files": ["main.ts", "lib.ts"]
}"""

TOOLS = {
    "make": Tool(
        {"Makefile": _MAKEFILE},
        _C_LIBRARY,
        _C_MAIN,
        'make -s OUT="$OUT"; "$OUT/app"; cat "$OUT/copy.txt"',
    ),
    "ninja": Tool(
        {"build.ninja": _NINJA},
        _C_LIBRARY,
        _C_MAIN,
        '[ "$OUT" = out ] && up=.. || up=$PWD; [ -L "$OUT/source" ] || ln -s "$up" "$OUT/source"; cd "$OUT";'
        " ninja -f source/build.ninja >&2; ./app; cat copy.txt",
    ),
    "cargo": Tool(
        {"Cargo.toml": _MANIFEST},
        {"src/word.rs": 'pub const TEXT: &str = "WORD";\n'},
        {"src/main.rs": 'mod word;\nfn main() { println!("{} WORD", word::TEXT); }\n'},
        'RUSTFLAGS="-C prefer-dynamic" cargo run -q --offline --target-dir "$OUT/target"',
    ),
    "tsc": Tool(
        {"tsconfig.json": _TSCONFIG},
        {"lib.ts": 'export const word: string = "WORD";\n'},
        {"main.ts": 'import { word } from "./lib";\ndeclare const console: any;\nconsole.log(word, "WORD");\n'},
        'tsc --outDir "$OUT" --tsBuildInfoFile "$OUT/app.tsbuildinfo" >&2; node "$OUT/main.js"',
    ),
    "python": Tool(
        {},
        {"lib.py": 'word = "WORD"\n'},
        {"main.py": 'import lib\nprint(lib.word, "WORD")\n'},
        'unset PYTHONDONTWRITEBYTECODE PYTHONSAFEPATH; [ "$OUT" = out ] || export PYTHONPYCACHEPREFIX=$OUT;'
        " python -S -c 'import main'",
    ),
}


def writing(directory, files, word=""):
    """A script."""
    texts = {f"{directory}/{name}": shlex.quote(text.replace("WORD", word)) for name, text in files.items()}
    return "".join(f"mkdir -p {dirname(path)}; printf %s {text} >{path}\n" for path, text in texts.items())


def building(directory, tool, out):
    """A script that leaves what the program prints on one line."""
    return f'said=$(set -e; cd {directory}; OUT={out}; mkdir -p "$OUT"; {TOOLS[tool].build}); echo {directory}: $said\n'
