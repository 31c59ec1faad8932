"""ACLs as the acl package's tools show them."""

import subprocess

SAMPLE = """
    echo text > file; chmod 640 file; setfacl -m u:1234:rw file
    echo text > denied; chmod 664 denied; setfacl -m u:daemon:-,g:4321:r denied
    echo text > readonly; python3 -c 'import os; os.setxattr("readonly", "user.note", b"x")'
    setfacl -m u::r,u:1234:r readonly
    echo text > plain; ln file second; ln -s file link; mkfifo fifo; setfacl -m g:4321:rw fifo
    mkdir shared; echo text > shared/earlier; chmod 2750 shared; setfacl -m u:1234:rwx,d:u:1234:rwx,d:o::- shared
    mkdir shared/inner; echo text > shared/inner/later
"""


def rights(top):
    """Of everything below a directory: its mode as ls shows it, and its ACLs."""
    script = "find . -mindepth 1 ! -type l | sort | while read -r f; do stat -c %A $f; getfacl -n $f; done"
    return subprocess.run(["bash", "-ec", script], cwd=top, capture_output=True, text=True, check=True).stdout
