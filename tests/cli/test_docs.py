import re
import shlex
from pathlib import Path

import pytest

from perception.cli import _parser
from perception.formats.migrations import RENAMED_KEYS

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
MANUAL = sorted(ROOT.glob("docs/**/*.md"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    for page in [README, *MANUAL]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {file}#{anchor}"


def test_the_readme_lists_every_page():
    unlisted = [page for page in MANUAL if f"]({page.relative_to(ROOT).as_posix()})" not in README.read_text()]
    assert unlisted == []


def test_the_manuals_commands_parse():
    text = "\n".join(page.read_text() for page in [README, *MANUAL])
    commands = re.findall(r"(?m)^sim2real (?!fit|validate|test)(.*)", text)
    assert len(commands) > 30
    for command in commands:
        with_optional_flags = re.sub(r" \[(--.*?)\]", r" \1", command)
        words = [word for word in shlex.split(with_optional_flags, comments=True) if word != "..."]
        try:
            _parser().parse_args(words)
        except SystemExit:
            pytest.fail(command)


def test_the_table_of_older_keys_is_complete():
    listed = re.findall(r"(?m)\| `(\w+)` \| `(\w+)` \|$", (ROOT / "docs/reference/configs.md").read_text())
    assert listed == [(current, older) for keys in RENAMED_KEYS.values() for older, current in keys.items()]
