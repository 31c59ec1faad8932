"""An agent gets at an unreadable file in no way, and still reads everything else."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from pgfs import RefusedError
from pgfs.model.policy import Policy, Reader
from pgfs.policy.unreadable import Unreadable
from tests.support.harness import wait_until
from tests.support.mcp_client import connected

SECRET = "hunter2"
AGENT = {"PGFS_ACTOR": "agent"}
POLICY = 'unreadable = [".env", "/secrets/", "!/secrets/README", "/config/prod.key"]\n'
DENIED = "Permission denied"


@pytest.fixture
def project(mount, public):
    mount.sh(f"""
        mkdir secrets config; echo open > app.py; echo open > secrets/README
        for file in .env secrets/token config/prod.key; do echo KEY={SECRET} > $file; done
    """)
    public.savepoint("first")
    public.set_policy(POLICY)
    return mount


def as_agent(mount, script):
    return mount.sh(f"set +e; exec 2>&1; {script}; true", env=AGENT)


def refusals(workspace):
    return [(d.actor, d.action) for d in workspace.decisions() if d.verdict == "refused"]


def test_the_mount_refuses_every_way_to_the_content(project, public):
    assert project.sh("cat .env .pgfs/savepoints/first/.env; ln .env linked").count(SECRET) == 2  # now it is cached
    mapping = "import mmap; f = open('.env', 'r+b'); print(mmap.mmap(f.fileno(), 0).read())"
    reopening = "import os; print(open(f'/proc/self/fd/{os.open(\\\".env\\\", os.O_PATH)}').read())"
    for attempt in (
        "cat .env", "cat secrets/token", "cat linked", "cp .env copy", "ln -s .env pointer; cat pointer",
        "mv .env moved", "ln .env second", "mv secrets public", "mv config settings", "tar cf - config",
        "cat .pgfs/savepoints/first/.env", "cat .pgfs/at/now/linked", "mkdir sub; cat <> sub/.env",
        f'{sys.executable} -c "{mapping}"', f'{sys.executable} -c "{reopening}"',
    ):  # fmt: skip
        printed = as_agent(project, attempt)
        assert (DENIED in printed, SECRET in printed) == (True, False), attempt
    assert as_agent(project, "cat app.py secrets/README .pgfs/at/first/app.py; echo B=1 >> .env") == "open\n" * 3
    assert project.sh("cat .env") == f"KEY={SECRET}\nB=1\n"
    wanted = {("agent", a) for a in ("read /.env", "link /.env", "rename /config", "read a past version of /.env")}
    wait_until(lambda: wanted <= set(refusals(public)))

    public.set_policy("")
    assert SECRET in as_agent(project, "cat linked")


def test_a_file_stays_unreadable_under_every_name_that_it_has_had(project, public):
    project.sh(f"echo NEW={SECRET} > draft; mkdir staged; echo open > staged/prod.key")
    public.savepoint("saving")
    assert as_agent(project, "cat app.py staged/prod.key") == "open\n" * 2
    project.sh(f"""
        mv draft .env; mv .env env.bak; mv secrets old; mv config was
        mv staged config; echo {SECRET} > config/prod.key; mv config staged
    """)
    files = "env.bak old/token was/prod.key staged/prod.key .pgfs/at/saving/draft"
    assert as_agent(project, f"cat {files}").count(DENIED) == 5
    public.savepoint("moved")
    project.sh("rm -r env.bak old")
    public.restore("moved", "env.bak", "old")  # these are copies, with new inodes
    project.remount()
    assert as_agent(project, f"cat {files}").count(DENIED) == 5
    assert as_agent(project, "cat old/README") == "open\n"
    found = project.run("grep", ".", env=AGENT)
    assert (SECRET in found.stdout, "app.py" in found.stdout) == (False, True)

    project.sh("cp env.bak shared")
    assert SECRET in as_agent(project, "cat shared")


def test_a_merge_does_not_carry_a_secret_into_a_look_alike(project, public):
    settings = "".join(f"SETTING_{number}=on\n" for number in range(30))
    (project / ".env").write_text(settings)
    public.fork("try")
    (project / ".env").write_text(f"{settings}KEY={SECRET}\n")
    project.run("run", "--branch", "try", "--", "sh", "-c", f"rm .env; printf '{settings}' > guess", env=AGENT)
    public.merge("try")
    assert SECRET in (project / "guess").read_text()
    assert DENIED in as_agent(project, "cat guess")


def test_other_mounts_of_the_workspace_follow_the_policy(project, public):
    machine, name = project.machine, project.workspace
    public.fork("try")
    mounts = [
        machine.mount("fork", "-w", f"{name}/try"),
        machine.mount("past", "-w", name, "--at", "first"),
        machine.mount("follower", "-w", name, "--read-only"),
    ]
    for mount in mounts:
        assert SECRET in mount.sh("cat .env")
        assert as_agent(mount, "cat app.py .env .pgfs/at/now/.env").count(DENIED) == 2
    wait_until(lambda: refusals(public).count(("agent", "read /.env")) == 3)
    public.set_policy('unreadable = "app.py"')
    for mount in mounts:
        assert as_agent(mount, "cat app.py .env") == f"cat: app.py: {DENIED}\nKEY={SECRET}\n"


def test_commands_refuse_an_agent_or_leave_the_content_out(project, public, tmp_path):
    public.fork("try")
    project.sh(f"echo MORE={SECRET} >> .env; echo changed > app.py; cp secrets/token guess; rm secrets/token")
    project.sh("echo open > guess")
    for command in (
        ["cat", "first", ".env"], ["cat", "try", "config/prod.key"], ["blame", ".env"], ["grep", "KEY", ".env"],
        ["export", "now", tmp_path / "out"], ["hash"], ["backup", "create", tmp_path / "backup"], ["sql", "select 1"],
        ["sql"], ["drill"], ["merge", "try", "--driver", "*=cat %A"],
    ):  # fmt: skip
        assert "unreadable" in project.refused(*command, status=3, env=AGENT), command
    assert "unreadable" in project.machine.refused("eject", project.path, status=3, env=AGENT)
    assert DENIED in project.refused("savepoint", "--attach", ".env", status=2, env=AGENT)
    assert not list(tmp_path.iterdir())

    for options in ([], ["--binary"], ["--expand"]):
        patch = project.run("diff", "first", *options, env=AGENT).stdout
        assert (SECRET in patch, "+changed" in patch, "# .env is unreadable" in patch) == (False, True, True)
        assert "GIT binary patch" not in patch
    assert "Unreadable 12 -> 25 bytes" in project.run("diff", "first", "--stat", env=AGENT).stdout
    assert SECRET in project.run("diff", "first").stdout
    found = project.run("grep", "KEY", "--at", "first", status=1, env=AGENT)
    assert (found.stdout, "/.env, /config/prod.key, /secrets/token" in found.stderr) == ("", True)
    assert project.run("cat", "first", "secrets/README", env=AGENT).stdout == "open\n"
    assert {("agent", "diff /.env"), ("agent", "make a backup")} <= set(refusals(public))

    with connected(project.machine, cwd=project.path, **AGENT) as call:
        assert "unreadable" in call.refused("read", ref="now", path=".env")
        assert SECRET not in call("diff", old="first")


def test_the_python_api_refuses_an_agent(project, public, monkeypatch):
    monkeypatch.setenv("PGFS_ACTOR", "agent")
    with pytest.raises(RefusedError, match="unreadable"):
        public.read("now", ".env")
    for old in (".env", "secrets", "config"):
        with pytest.raises(RefusedError, match="unreadable"):
            public.rename(old, "moved")
    with public.edit() as tree:
        with pytest.raises(RefusedError, match="unreadable"):
            tree.read(".env")
        with pytest.raises(RefusedError, match="unreadable"):
            tree.copy(".env", "copy")
        with pytest.raises(RefusedError, match="unreadable"):
            tree.copy("config/prod.key", "copy", ref="first")
    assert not (project / "copy").exists()


def test_all_that_works_for_a_step_is_bound_like_it(project, public):
    public.set_policy(POLICY + 'protected = "app.py"\n[agents]\npeople = "ann"\n[review.checks]\nshow = "cat .env"\n')
    public.fork("try")
    project.sh("git init -q; git config user.name Ann; git config user.email ann@example.com")
    assert "as a person" in project.refused("run", "--actor", "ann", "--", "cat", ".env", status=125, env=AGENT)
    with ThreadPoolExecutor(1) as pool, public.step("tool", actor="bot"):
        with pytest.raises(RefusedError, match="bot may not read"):
            pool.submit(public.read, "now", ".env").result()
        with pytest.raises(RefusedError, match="protected"):
            pool.submit(public.write, "app.py", "changed").result()
        for words in (["-w", f"{public.name}/try", "cat", "now", ".env"], ["sql", "select 1"]):
            done = subprocess.run([sys.executable, "-m", "pgfs", *words], capture_output=True, text=True, timeout=60)
            assert (done.returncode, done.stdout, "bot may not" in done.stderr) == (3, "", True)
        assert public.review("try").checks[0].output == f"cat: .env: {DENIED}\n"
        with pytest.raises(RefusedError, match=r"bot may not commit /\.env"):
            public.export_git_branch("now", "out")
    assert public.read("now", ".env") == f"KEY={SECRET}\n".encode()


def test_gc_forgets_only_the_former_names(mount, public):
    mount.sh(f"mkdir secrets; echo {SECRET} | tee .env > secrets/token; sync .pgfs; mv .env env.bak")
    public.set_policy(POLICY)
    public.gc(keep=0)
    assert as_agent(mount, "cat secrets/token env.bak") == f"cat: secrets/token: {DENIED}\n{SECRET}\n"


def test_a_reader_and_what_it_starts_get_through(project, public, agents):
    (project / "serve.py").write_text("import subprocess; subprocess.run(['cat', '.env', 'secrets/token'])")
    public.set_policy(POLICY + '[[reader]]\ncommand = "serve.py"\npaths = ".env"\n')
    agent = agents()  # itself `python -I`
    status, printed = agent.shell(f"{sys.executable} -u serve.py")
    assert (status, printed) == (0, f"KEY={SECRET}\ncat: secrets/token: {DENIED}\n")
    public.set_policy(POLICY + '[[reader]]\ncommand = ["serve.py", "python* -I"]\n')
    for attempt in ("cat .env serve.py", "env -i cat .env", "sh -c 'cat .env' serve.py"):
        assert DENIED in agent.shell(attempt)[1]


@pytest.mark.parametrize(
    ("pattern", "command", "is_reader"),
    [
        ("vite", ["node", "/p/node_modules/.bin/vite", "--port", "1"], True),
        ("npm run dev", ["npm run dev", "", ""], True),
        ("npm run dev", ["npm test", ""], False),
        ("flask run", ["/usr/bin/python3.11", "-u", "-m", "flask", "run"], True),
        ("manage.py runserver", ["python", "manage.py", "shell"], False),
        ("vite", ["node", "-e", "vite"], False),
        ("vite", ["bash", "-lc", "vite; cat .env"], False),
        ("vite", ["cat", "vite"], False),
    ],
)
def test_a_reader_is_named_as_people_start_it(pattern, command, is_reader):
    rules = Unreadable(Policy(unreadable=(".env",), readers=(Reader((pattern,)),)))
    assert rules.lets_through([command], "/.env") == is_reader
