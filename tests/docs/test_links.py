"""The docs' links lead somewhere, and the safety page names the code as it is."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
SAFETY = ROOT / "docs/safety.md"


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def methods(path):
    """Yield the name and the source of each method in a file."""
    for owner in ast.parse(path.read_text()).body:
        for node in owner.body if isinstance(owner, ast.ClassDef) else ():
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                yield f"{owner.name}.{node.name}", ast.unparse(node)


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading_that_exist(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_safety_page_names_methods_that_are_in_the_files_that_it_links():
    named = re.findall(r"((?:`\w+\.\w+`(?: and )?)+),? in\s\[.*?\]\((.*?)\)", prose(SAFETY))
    assert len(named) > 10
    for names, path in named:
        assert set(re.findall(r"`(.*?)`", names)) <= dict(methods(SAFETY.parent / path)).keys()


def test_the_safety_page_names_every_method_that_ends_a_lease_or_an_accessor():
    ends = re.compile(r"leases\.release\(|\.drop_accessor\(")
    found = [
        name
        for path in (ROOT / "akv").rglob("*.py")
        for name, source in methods(path)
        if ends.search(source)
    ]
    assert "TransferRecord.release" in found
    assert [name for name in found if f"`{name}`" not in prose(SAFETY)] == []
