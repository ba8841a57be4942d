"""The manual builds, and what it and the source say of each other exists."""

import re
import subprocess
from pathlib import Path

import pytest
from pages import PAGES, blocks_of, inline_tokens_of

from support import REPOSITORY, Command

SOURCE_FOLDERS = ["bench", "cmake", "deploy", "examples", "experiments", "include", "python", "src"]
NOT_IN_THE_API_REFERENCE = {
    "roost.cli.main",
    # These exist only for Monarch's programs, and its page has them.
    "roost.actor.attach",
    "roost.actor.debug_controller",
    "roost.rdma.is_rdma_available",
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The build is strict, so a broken link or anchor fails it."""
    folder = tmp_path_factory.mktemp("manual")
    build = ("-m", "mkdocs", "build", "-f", REPOSITORY / "mkdocs.yml", "-d", folder / "site")
    with Command(folder, *build) as command:
        command.finish()
    return folder / "site"


def anchors_in(*paths):
    return {name for path in paths for name in re.findall(r' id="([^"]+)"', path.read_text())}


def test_the_site_loads_nothing_from_other_hosts(site):
    foreign = r'<(?!a )\w+ [^>]*(?:src|href)="(?:https?:)?//[^>]*>|class="mermaid"'
    assert [
        tag for path in site.rglob("*.html") for tag in re.findall(foreign, path.read_text())
    ] == []


def test_the_api_reference_has_every_released_class_and_function(site):
    released = (REPOSITORY / "tests/python/released/interface.txt").read_text()
    names = set(re.findall(r"^roost\.[\w.]+(?=\(| is )", released, re.MULTILINE))
    names = {name for name in names if not name.endswith("__")} - NOT_IN_THE_API_REFERENCE
    # A name may be exported by several modules, and is shown under one of them.
    shown = {name.rpartition(".")[2] for name in anchors_in(*site.glob("reference/api/*.html"))}
    assert len(names) > 300
    assert {name for name in names if name.rpartition(".")[2] not in shown} == set()


@pytest.mark.parametrize("page", [page for page in PAGES if not page.startswith("docs/")])
def test_the_links_of_a_page_outside_the_site_lead_somewhere(page, site):
    for token in inline_tokens_of(page):
        link = token.attrs.get("href") or token.attrs.get("src")
        if not link or "://" in link:
            continue
        path, _, anchor = link.partition("#")
        assert (REPOSITORY / path).exists(), link
        if anchor and path.startswith("docs/"):
            built = site / Path(path).relative_to("docs").with_suffix(".html")
            assert anchor in anchors_in(built), link


@pytest.mark.parametrize("page", PAGES)
def test_the_files_and_make_targets_that_a_page_names_exist(page):
    spans = [token.content for token in inline_tokens_of(page) if token.type == "code_inline"]
    folders = "|".join([*SOURCE_FOLDERS, "docs", "tests", r"\.ci"])
    paths = [span for span in spans if re.fullmatch(rf"({folders})/[\w./-]*", span)]
    assert [path for path in paths if not (REPOSITORY / path).exists()] == []

    scripts = [block.code for block in blocks_of(page) if block.language == "sh"]
    calls = r"^(?:\w+=\S+ )*make (?:-\w+ )*([a-z][\w-]+)"
    if targets := re.findall(calls, "\n".join([*spans, *scripts]), re.MULTILINE):
        subprocess.run(["make", "--dry-run", *targets], cwd=REPOSITORY, check=True)


def test_each_page_that_the_source_names_exists():
    files = [path for name in SOURCE_FOLDERS for path in (REPOSITORY / name).rglob("*.*")]
    named = {
        page: path
        for path in files
        if path.is_file() and path.suffix != ".pyc"
        for page in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text(errors="replace"))
    }
    assert named
    assert {page: path for page, path in named.items() if not (REPOSITORY / page).exists()} == {}
