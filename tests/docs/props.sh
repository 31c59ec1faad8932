# Helpers for the scenes' scripts. HOME is a scratch directory.

# stand_in NAME SCRIPT: a program on PATH, in place of someone else's.
stand_in() {
    mkdir -p ~/.local/bin
    printf '#!/usr/bin/env bash\nset -e\n%s\n' "$2" >~/.local/bin/"$1"
    chmod +x ~/.local/bin/"$1"
}

as() { PGFS_ACTOR=$1 bash -ec "$2"; }

agent() { PYTHONPATH=$CHECKOUT python -B -m tests.docs.agent "$@"; }

# project [DIR]: plain files, in git.
project() (
    mkdir -p "${1:-$HOME/project}" && cd "$_"
    mkdir src data
    echo '# Shop' >README.md
    echo 'ship on Friday' >notes.md
    echo 'timeout = 30' >src/app.py
    echo 1,ann >data/users.csv
    echo 1,tea >data/orders.csv
    echo KEY=hunter2-hunter2 >.env
    echo .env >.gitignore
    printf 'test:\n\tgrep timeout src/app.py\n' >Makefile
    git init -q -b main && git add -A && git commit -qm start
)

# That project as a mount, with the shell in it.
adopted() {
    project
    pgfs init ~/project
    cd ~/project
}

# The same, made two days ago, so that `10m ago` and `14:03` mean something.
adopted_long_ago() {
    project
    pgfs server start
    FAKETIME_DONT_FAKE_MONOTONIC=1 NO_FAKE_STAT=1 faketime -m -f -2d pgfs init ~/project
    pgfs unmount ~/project
    pgfs mount ~/project
    cd ~/project
}

# Enters a checkout that is installed already: the real scripts/setup would change this machine.
checkout() {
    mkdir -p ~/pgfs/scripts && cd ~/pgfs
    cp "$CHECKOUT/scripts/start" scripts
    ln -s "$(type -P true)" scripts/setup
    ln -s "$(python -c 'import sys; print(sys.prefix)')" .venv
}
