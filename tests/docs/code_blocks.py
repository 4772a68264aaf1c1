"""Read the manual's pages and their code blocks."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
GENERATED_PAGES = {"docs/reference/commands.md"}
PAGES = sorted(
    {str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]}
    - GENERATED_PAGES
)


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def list_code_blocks(page):
    return re.findall(r"^ *```.*\n((?s:.*?))^ *```", read_page(page), re.MULTILINE)


def get_code_block(page, phrase):
    """Return the only code block of `page` that contains `phrase`.

    Pass both as literals: test_pages.py parses these calls to detect untested blocks.
    """
    matches = [block for block in list_code_blocks(page) if phrase in block]
    assert len(matches) == 1, f"{page}: {len(matches)} code blocks contain {phrase!r}, expected 1"
    return matches[0]


def read_sections_by_anchor(page):
    """Return the text below each heading of `page`, without code blocks, by the heading's anchor.

    A section ends at the next heading of the same or a higher level.
    """
    prose = re.sub(r"```.*?```", "", read_page(page), flags=re.DOTALL)
    sections = {}
    for heading in re.finditer(r"^(#+) (.*)", prose, re.MULTILINE):
        anchor = re.sub(r"[^\w -]", "", heading[2].lower()).replace(" ", "-")
        next_heading = rf"^#{{1,{len(heading[1])}}} "
        sections[anchor] = re.split(next_heading, prose[heading.end() :], flags=re.MULTILINE)[0]
    return sections


def read_sources():
    """Return the text of every Python module of the product."""
    return [
        path.read_text(encoding="utf-8")
        for directory in ("spits", "apps", "infra", "lambda", "optimizer")
        for path in (ROOT / directory).rglob("*.py")
    ]
