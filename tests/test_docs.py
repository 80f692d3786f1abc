"""Every ```python block of the docs runs as a script, alone and on two ranks. Fragments are marked ```py."""

import re

import pytest
from support import jobs

PAGES = [jobs.ROOT / "README.md", *sorted((jobs.ROOT / "docs").glob("*.md"))]
BLOCKS = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M), 1)
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * ("import torch" in BLOCKS[name])) for name in BLOCKS],
)
def test_code(name, tmp_path):
    script = jobs.write_script(tmp_path, BLOCKS[name], "example.py")
    jobs.run(None, script, cwd=tmp_path)
    if "cc.init(" in BLOCKS[name]:
        jobs.run(2, script, cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    assert page.stem == "README" or f"(docs/{page.name})" in PAGES[0].read_text()
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
