import re
from urllib.parse import unquote

from tests.docs import pages
from tests.docs.pages import PAGES, ROOT


def leads_somewhere(source, link):
    path, _, anchor = unquote(link).partition("#")
    target = (source.parent / path).resolve() if path else source
    return target.exists() and (not anchor or (target.suffix == ".md" and anchor in pages.anchors(target)))


def test_each_link_leads_somewhere():
    links = [(page, link) for page in PAGES.values() for link in pages.links(page)]
    assert links
    assert [f"{page.name}: {link}" for page, link in links if not leads_somewhere(page, link)] == []


def test_each_page_that_the_source_names_exists():
    """But for schema/: a migration cannot change once it is released."""
    files = [file for top in ("pgfs", "scripts", "docker", "bench") for file in (ROOT / top).rglob("*")]
    named = [
        (file, link)
        for file in files
        if file.is_file() and file.suffix != ".pyc"
        for link in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", file.read_text(errors="replace"))
    ]
    assert named
    assert [f"{file}: {link}" for file, link in named if not leads_somewhere(PAGES["README"], link)] == []


def test_each_page_can_be_reached_from_the_readme():
    reached = [PAGES["README"]]
    for page in reached:
        targets = {(page.parent / link.partition("#")[0]).resolve() for link in pages.links(page)}
        reached += targets.intersection(PAGES.values()).difference(reached)
    assert set(PAGES.values()) - set(reached) == set()


def test_each_source_file_that_the_manual_names_exists():
    spans = {span for page in PAGES.values() for span in pages.code_spans(page)}
    packages = "|".join(path.parent.name for path in ROOT.glob("pgfs/*/__init__.py"))
    named = [span for span in spans if re.fullmatch(rf"(pgfs/)?({packages}|tests|bench)/[a-z_/]*(/|\.py|\.toml)", span)]
    assert len(named) > 50
    assert [name for name in named if not ((ROOT / name).exists() or (ROOT / "pgfs" / name).exists())] == []
