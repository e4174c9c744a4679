"""Runs the Python in the docs. A comment after a `print` is what it must print.

With DRAW=1 in the environment, each picture that follows a block is drawn again.
"""

import os
import re

import pytest
from matplotlib import pyplot as plt

from tests.common import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n!\[[^\]]*\]\((.*?)\))?", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_examples(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code, picture in BLOCK.findall(page.read_text()):
        exec(compile(code, page.name, "exec"), names)
        printed = capsys.readouterr().out
        for promised in re.findall(r"print\(.*\)  # (.*)", code):
            assert promised in printed
        if picture:
            assert plt.gcf().axes
            if os.environ.get("DRAW"):
                plt.savefig(page.parent / picture, dpi=90, bbox_inches="tight")
        plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
