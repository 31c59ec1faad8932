import json
import random

import pytest

from tests.support.effort import LONG, SEED

LOOK = "find . -printf '%y %p\\n' -type f -exec cat {} + | sort"
CHANGES = [
    "echo $RANDOM >> f", "sed -i s/^/x/ f", "rm f", "mv f g", "echo new > d/new", "rm d/sub/x", "rm -r d",
    "rm -r d; mkdir d", "mv d e", "mv d/sub sub", "mkdir -p n/n; touch n/n/f", "rm f; mkdir f",
    "chmod 700 d", "ln -s f l",
]  # fmt: skip


@pytest.fixture
def host(machine):
    top = machine.scratch / "host"
    for name in "abc":
        (top / name / "d/sub").mkdir(parents=True)
        (top / name / "d/sub/x").write_text("x\n")
        (top / name / "f").write_text("f\n")
    return top


def changed(mount, *refs):
    return [(each["change"], each["path"].partition("/host/")[2]) for each in mount.json("diff", "--sandbox", *refs)]


def test_one_actor_goes_from_the_layer_and_the_others_stay(mount, box, host):
    chance = random.Random(SEED)
    mount.run("savepoint", "clean")
    untouched = box.sh(f"cd {host}/a; {LOOK}")
    for _ in range(3 * LONG):
        script = [(name, "; ".join(chance.sample(CHANGES, 3))) for name in chance.sample("aabbc", 5)]
        for name, changes in script:
            box.sh(f"cd {host}/{name}; set +e; {changes}; true", "--actor", name)
        others, everything = box.sh(f"cd {host}/b; {LOOK}; cd ../c; {LOOK}"), box.sh(f"cd {host}; {LOOK}")
        mount.run("revert", "--actor", "a")
        assert box.sh(f"cd {host}; for each in a b c; do (cd $each; {LOOK}); done") == untouched + others, script
        mount.run("undo")
        assert box.sh(f"cd {host}; {LOOK}") == everything, script
        mount.run("rollback", "clean")


def test_a_directory_that_stays_for_anothers_file_no_longer_hides_the_hosts(mount, box, host):
    box.sh(f"cd {host}/a; rm -r d; mkdir d", "--actor", "ann")
    box.sh(f"cd {host}/a; touch d/k", "--actor", "bob")
    mount.run("revert", "--actor", "ann")
    assert box.sh(f"cd {host}/a; find d -type f | sort").split() == ["d/k", "d/sub/x"]


def test_moving_the_hosts_directory_back_conflicts_with_work_in_it(mount, box, host):
    box.sh(f"cd {host}/a; mv d e", "--actor", "ann")
    box.sh(f"cd {host}/a; touch e/sub/k", "--actor", "bob")
    done = mount.run("revert", "--actor", "ann", status=3)
    assert "moved a directory of the host" in done.stdout + done.stderr
    mount.run("revert", "--actor", "ann", "--ours")
    assert box.sh(f"cd {host}/a; find . -type f | sort").split() == ["./d/sub/x", "./e/sub/k", "./f"]


def test_a_diff_shows_a_directory_of_the_host_that_was_made_again(mount, box, host):
    box.sh(f"cd {host}/a; touch d/k")
    mount.run("savepoint", "before")
    box.sh(f"cd {host}/a; rm -r d; mkdir d new; touch d/k")
    assert changed(mount, "before") == [("deleted", "a/d"), ("added", "a/d"), ("added", "a/new")]
    assert changed(mount, "now", "before") == [("deleted", "a/d"), ("added", "a/d"), ("deleted", "a/new")]


def test_a_rollback_to_before_the_first_sandbox_can_be_undone_after_another(mount, box, host):
    mount.run("savepoint", "clean")
    box.sh(f"echo kept > {host}/new")
    mount.run("rollback", "clean")
    box.sh(f"test ! -e {host}/new")
    mount.run("undo")
    assert box.sh(f"cat {host}/new") == "kept\n"


def test_a_step_among_others_on_the_same_files_conflicts_or_goes_and_comes_back(mount, box, host):
    chance, look = random.Random(SEED), f"cd {host}/a; {LOOK}"
    mount.run("savepoint", "clean")
    for _ in range(2 * LONG):
        script = ["; ".join(chance.sample(CHANGES, 2)) for _ in range(4)]
        for number, changes in enumerate(script):
            box.sh(f"cd {host}/a; set +e; {changes}; true", "--actor", f"actor-{number}")
        tree, actor = box.sh(look), f"actor-{chance.randrange(4)}"
        done = mount.run("revert", "--actor", actor, "--json", status=None)
        assert done.returncode in (0, 3), (script, actor, done.stderr)
        if done.returncode == 0 and json.loads(done.stdout)["version"]:
            box.sh(f"set -o pipefail; {look}")
            mount.run("undo")
        assert box.sh(look) == tree, (script, actor)
        mount.run("rollback", "clean")
