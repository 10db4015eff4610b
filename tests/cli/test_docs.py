import re
import shlex
from pathlib import Path

import pytest

from perception.cli import _parser

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in re.findall(r"(?m)^#+ (.*)", page.read_text())
    }


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {file}#{anchor}"
    assert [it.name for it in PAGES[1:] if f"](docs/{it.name})" not in PAGES[0].read_text()] == []


def test_the_manuals_commands_parse():
    lines = [it for page in PAGES for it in re.findall(r"(?m)^sim2real (?!fit|validate|test)(.*)", page.read_text())]
    assert len(lines) > 30
    for line in lines:
        words = [it for it in shlex.split(re.sub(r" \[(--.*?)\]", r" \1", line), comments=True) if it != "..."]
        try:
            _parser().parse_args(words)
        except SystemExit:
            pytest.fail(line)
