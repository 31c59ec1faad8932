import pytest

from pgfs.errors import UsageError
from pgfs.model.policy import Policy, Scope
from pgfs.policy.bounds import Bounds
from pgfs.policy.globs import Globs


@pytest.mark.parametrize(
    ("patterns", "inside", "outside"),
    [
        ([".env"], ["/.env", "/a/.env", "/.env/a", "/a\nb/.env"], ["/.envrc", "/a.env", "/"]),
        (["/a/b"], ["/a/b", "/a/b/c"], ["/a/", "/c/a/b"]),
        (["./a"], ["/a"], ["/b/a"]),
        (["build/"], ["/build/", "/a/build/b"], ["/build"]),
        (["*/"], ["/abc/", "/abc/d"], ["/abc"]),
        (["**"], ["/a", "/a/b"], ["/"]),
        (["/a/**/*.py"], ["/a/b.py", "/a/b/c/d.py"], ["/b.py"]),
        (["/a/", "!/a/b/", "*.key"], ["/a/c", "/a/b/c.key"], ["/a/b/", "/a/b/c"]),
        ([], [], ["/a"]),
    ],
)
def test_globs_match_as_in_gitignore(patterns, inside, outside):
    globs = Globs(patterns)
    assert [path for path in inside + outside if globs.matches(path, path.endswith("/"))] == inside


@pytest.mark.parametrize("pattern", ["", "!", "/", "#a", "a\\", "[z-a]", "../a", "~/.ssh", " a", "a\\b", "*.{c,h}"])
def test_a_pattern_that_would_not_match_as_meant_is_refused(pattern):
    with pytest.raises(UsageError):
        Globs([pattern])


def test_only_an_anchored_pattern_leads_through_a_directory():
    globs = Globs(["/apps/*/src/", "lib/**/gen", "*.md", "**/a/b", "!/old/kept", "/\\[id\\]/page"])
    led = ["/", "/apps", "/apps/web", "/lib/a/b", "/[id]"]
    assert [path for path in [*led, "/apps/web/test", "/docs", "/a", "/old"] if globs.leads_to(path)] == led


BOUNDS = Bounds(
    Policy(
        protected=(".env", "/config/keys/"),
        scopes=(Scope(("Web-*",), ("/apps/web/",)), Scope(("web-1",), ("*.md",)), Scope(("docs",), ("/docs/",), False)),
    )
)


def test_the_scopes_of_an_actor_add_up():
    assert not BOUNDS.is_out_of_scope("web-1", "/README.md")
    assert not BOUNDS.is_out_of_scope("web-1", "/apps/web/a.js")
    assert BOUNDS.is_out_of_scope("web-2", "/README.md")


def test_an_actor_without_a_scope_has_no_limit():
    assert not BOUNDS.is_out_of_scope("other", "/a")
    assert not BOUNDS.is_out_of_scope(None, "/a")


def test_a_scope_that_is_not_enforced_is_only_reported():
    assert BOUNDS.is_out_of_scope("docs", "/a")
    assert BOUNDS.objection("docs", "/a") is None
    assert Bounds(Policy(scopes=(Scope(("a",), ("/a",), enforce=False),))).is_empty
    assert not BOUNDS.is_empty


@pytest.mark.parametrize(
    ("actor", "path", "moves", "objection"),
    [
        ("web-1", "/apps/web/.env", False, "/apps/web/.env is protected"),
        ("web-1", "/apps", False, "/apps is outside the scope of web-1"),
        ("web-1", "/apps/", False, None),
        ("web-1", "/apps/", True, "/apps is only partly in the scope of web-1"),
        ("web-1", "/apps/web/lib/", True, None),
        (None, "/config/", False, None),
        (None, "/config/", True, "/config leads to a protected path"),
    ],
)
def test_an_objection_gives_the_reason(actor, path, moves, objection):
    assert BOUNDS.objection(actor, path.rstrip("/"), path.endswith("/"), moves) == objection
