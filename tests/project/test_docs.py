"""The manual's examples run, and its links lead somewhere."""

import os
import re
import shlex
from pathlib import Path

import pytest

import tilegrad as tg
from capped import capped
from checkout import ROOT
from tilegrad.cli import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def run_examples(page, folder):
    """The blocks of a page share a namespace and a folder. One that starts with `# name.ext` is that file."""
    os.chdir(folder)
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in FENCE.finditer(text):
        language, code = block.groups()
        if language == "python":
            exec(compile("\n" * text.count("\n", 0, block.start(2)) + code, str(page), "exec"), namespace)
        elif named := re.match(r"# (\S+\.\w+)\n", code):
            Path(named[1]).write_text(code[named.end() :], encoding="utf-8")
        elif language == "yaml":
            load_unnamed(code)
        elif language == "sh":
            for command in re.findall(r"^tilegrad ((?:analyze|list).*)", code, re.MULTILINE):
                assert main(shlex.split(command, comments=True)) == 0, command


def load_unnamed(code):
    Path("example.yaml").write_text(code, encoding="utf-8")
    if re.search("^model:", code, re.MULTILINE):
        tg.load_workload("example.yaml")
    else:
        assert re.search("^cores:", code, re.MULTILINE), "name this block's file, and use it in an example"
        tg.analyze("mlp", "example.yaml")


@every_page
def test_the_examples_run(page, tmp_path):
    capped(run_examples, page, tmp_path, seconds=90, mebibytes=4096)


def test_a_broken_example_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Text\n\n```python\nimport tilegrad as tg\n```\n\n```python\ntg.analyse\n```\n")
    with pytest.raises(pytest.fail.Exception, match=r'page\.md", line 8'):
        capped(run_examples, page, tmp_path)


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub("`[^`]*`", "", prose(page))):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


@every_page
def test_a_page_uses_only_public_names(page):
    assert set(re.findall(r"\btg\.([A-Za-z]\w*)", page.read_text(encoding="utf-8"))) <= set(tg.__all__)


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\]\(docs/([\w-]+\.md)", prose(PAGES[0]))) == {page.name for page in PAGES[1:]}
