"""The manual's pages, as CommonMark tokens."""

from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())
