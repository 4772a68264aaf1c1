"""Every code block of the manual is tested, and its links, paths and quoted messages are valid."""

import ast
import re

from tests.docs.code_blocks import (
    GENERATED_PAGES,
    PAGES,
    ROOT,
    get_code_block,
    list_code_blocks,
    read_page,
    read_sections_by_anchor,
    read_sources,
)

DIAGRAMS = [
    ("docs/concepts/architecture.md", "Job Manager --> Worker"),
    ("docs/how-to/run-on-aws.md", "client --S3-->"),
]
RUN_BY_CI = [("README.md", "make demo")]
"""Blocks that install packages or run the test suite, which a test cannot do."""


def iter_tested_blocks():
    """Yield the page and phrase of each `get_code_block` call in the tests."""
    for path in (ROOT / "tests").rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        if "tests.docs.code_blocks" not in source:
            continue
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Call(
                    ast.Name("get_code_block"), [ast.Constant(page), ast.Constant(phrase)]
                ):
                    yield page, phrase


def list_link_targets(page):
    return re.findall(r"\]\(([^)#]*)", read_page(page))


def test_ci_scripts_contain_commands_of_ci_blocks():
    ci_source = read_page(".ci/run") + read_page(".ci/wheel")
    ci_commands = {line.strip() for line in ci_source.splitlines()}
    for page, phrase in RUN_BY_CI:
        lines = get_code_block(page, phrase).splitlines()
        assert {line.partition("#")[0].strip() for line in lines} <= ci_commands


def test_every_code_block_is_tested_or_is_diagram():
    references = [*iter_tested_blocks(), *RUN_BY_CI, *DIAGRAMS]
    tested = {(page, get_code_block(page, phrase)) for page, phrase in references}
    untested = {(page, block) for page in PAGES for block in list_code_blocks(page)} - tested
    assert not untested, "Run each block in a test that calls get_code_block(PAGE, PHRASE)."


def test_links_resolve_to_committed_pages_and_headings():
    generated_paths = {(ROOT / page).resolve() for page in GENERATED_PAGES}
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_page(page)):
            target = (ROOT / page).parent / path if path else ROOT / page
            assert target.exists(), f"{page}: {path}"
            assert target.resolve() not in generated_paths, f"{page}: {path} is not on GitHub"
            if anchor:
                assert anchor in read_sections_by_anchor(target), f"{page}: {path}#{anchor}"


def test_readme_and_index_link_to_every_page():
    linked_pages = set(list_link_targets("README.md"))
    assert "docs/index.md" in linked_pages
    linked_pages |= {f"docs/{target}" for target in list_link_targets("docs/index.md")}
    assert set(PAGES) - linked_pages == {"README.md"}


def test_site_navigation_lists_every_page():
    navigation = re.findall(r'"([\w/-]+\.md)"', read_page("zensical.toml"))
    manual_pages = {page for page in PAGES if page.startswith("docs/")} | GENERATED_PAGES
    assert {f"docs/{page}" for page in navigation} == manual_pages


def test_source_paths_in_development_pages_exist():
    for page in PAGES:
        if page.startswith("docs/development/"):
            for path in re.findall(r"`([\w./]+(?:/|\.py))`", read_page(page)):
                candidates = [ROOT / path, ROOT / "optimizer/spits_optimizer" / path]
                exists = any(candidate.exists() for candidate in candidates)
                assert exists or any(ROOT.glob(f"spits/*/{path}")), f"{page}: {path}"


def test_troubleshooting_messages_occur_in_source():
    string_literals = "\n".join(
        node.value
        for source in read_sources()
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    fragments = re.findall(r"^\| `(.+?)` \|", read_page("docs/troubleshooting.md"), re.MULTILINE)
    assert fragments
    assert [fragment for fragment in fragments if fragment not in string_literals] == []
