"""Every link in the manual leads somewhere, and every file of the project that it names exists."""

import re
from functools import cache
from itertools import pairwise
from urllib.parse import urlsplit

import pytest

from docs.pages import PAGES, ROOT, tokens

PACKAGE = ROOT / "src" / "tensorkiln"
FOLDERS = {path.parent.name: PACKAGE for path in PACKAGE.glob("*/__init__.py")}
FOLDERS |= dict.fromkeys([".ci", "benchmarks", "docs", "examples", "scripts", "tests"], ROOT)
"""Where a path starts, by its first part."""

on_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def spans(page):
    return [span for token in tokens(page) for span in token.children or [token]]


@cache
def anchors(page):
    """As GitHub makes them from the headings."""
    headings = (text for opening, text in pairwise(tokens(page)) if opening.type == "heading_open")
    titles = ("".join(span.content for span in heading.children) for heading in headings)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@on_each_page
def test_links_resolve(page):
    links = [urlsplit(span.attrs[key]) for span in spans(page) for key in ("href", "src") if key in span.attrs]

    def resolves(link):
        file = page.parent / link.path if link.path else page
        return file.exists() and (not link.fragment or link.fragment in anchors(file))

    assert [link.geturl() for link in links if not link.scheme and not resolves(link)] == []


@on_each_page
def test_named_files_exist(page):
    code = " ".join(span.content for span in spans(page) if span.type in ("code_inline", "fence"))
    paths = re.findall(r"(?<![\w/.$-])(?:src/tensorkiln/)?([\w.]+)/([\w/.-]*)", code)
    assert [f"{top}/{rest}" for top, rest in paths if top in FOLDERS and not (FOLDERS[top] / top / rest).exists()] == []


def test_the_readme_lists_every_page():
    listed = {ROOT / span.attrs["href"] for span in spans(ROOT / "README.md") if span.type == "link_open"}
    assert set(PAGES) - listed == {ROOT / "README.md"}
