"""Runs the examples of each page in order, and each notebook.

A block with `file=NAME` is written to that file, and `python` and `sh` blocks are run. A `console`
block installs something or needs a cluster, so it is not.
"""

import os
import re
import subprocess
import sys

import nbclient
import nbformat
import pytest
from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w+)(?: file=(\S+))?\n(.*?)^```", re.MULTILINE | re.DOTALL)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)


@pytest.fixture(autouse=True)
def _this_python(monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)


@each_page
def test_examples_run(page, tmp_path):
    for language, name, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        if name:
            (tmp_path / name).write_text(text, encoding="utf-8")
        elif language != "console":
            command = {"python": [sys.executable, "-c"], "sh": ["bash", "-ec"]}[language]
            done = subprocess.run([*command, text], cwd=tmp_path, capture_output=True, text=True)
            assert done.returncode == 0, f"{text}\n{done.stderr}"


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                heading.lower().replace(":", "").replace(" ", "-") for heading in headings
            ]


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_run_and_draw(path, tmp_path):
    notebook = nbformat.read(path, 4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    shown = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in shown)
