import re
from pathlib import Path

import pytest
import write_api
import write_settings

import fastrl

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in PAGES
    if page.name != "tutorial.md"  # Its blocks build on each other, so test_tutorial.py runs them.
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize("code", EXAMPLES)
@pytest.mark.slow
def test_examples_run_without_a_warning(code, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    assert not caplog.messages


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in re.findall(r"\]\(([\w/.-]+)(#([\w-]+))?\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
        ]
    for picture in re.findall(r'<img src="(.*?)"', page.read_text()):
        assert (page.parent / picture).is_file()


def test_the_page_of_settings_is_current():
    assert write_settings.PAGE.read_text() == write_settings.page(), "run docs/write_settings.py"


def test_the_api_reference_is_current_and_has_every_public_name():
    page = write_api.PAGE.read_text()
    assert page == write_api.page(), "run docs/write_api.py"
    assert all(f"fastrl.{name}" in page for name in fastrl.__all__)


def test_the_architecture_page_names_files_that_exist():
    paths = re.findall(r"`([\w.]+/[\w./]*)`", (ROOT / "docs/architecture.md").read_text())
    assert len(paths) > 50
    assert [p for p in paths if not ((ROOT / p).exists() or (ROOT / "fastrl" / p).exists())] == []
