"""The manual's names, links and `make` targets exist."""

import re

import imbrex
import pytest
from paths import PAGES, ROOT


def test_the_reference_has_every_public_name():
    text = (ROOT / "docs/reference/api.md").read_text()
    names = [*imbrex.__all__, *imbrex.functional.__all__, *imbrex.optim.__all__]
    assert [name for name in names if not re.search(rf"[`.]{name}[`.(]", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_make_targets_exist(page):
    text = page.read_text()
    links = re.findall(r"\]\(([^)#:]+)[)#]", re.sub(r"```python.*?```", "", text, flags=re.S))
    assert [link for link in links if not (page.parent / link).exists()] == []
    for link, anchor in re.findall(r"\]\(([\w./-]*)#([^)]+)\)", text):
        headings = re.findall(r"^#+ (.*)", (page.parent / link if link else page).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], link
    rules = (ROOT / "Makefile").read_text() + (ROOT / "platforms/platforms.mk").read_text()
    targets = re.findall(r"^([\w-]+):", rules, re.MULTILINE)
    assert set(re.findall(r"(?:`|^)make ([\w-]+)", text, re.MULTILINE)) <= set(targets)


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES[1:] if f"]({page.relative_to(ROOT).as_posix()})" not in readme] == []
