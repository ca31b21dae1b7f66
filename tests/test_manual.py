"""Runs the code that the manual shows, and checks its links."""

import dataclasses
import os
import re
import runpy
import sys
from pathlib import Path

import pytest

from jax_engine import EngineOptions

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.hub
def test_the_readmes_code(capsys):
    for code in re.findall(r"```python\n(.*?)```", PAGES[0].read_text(), re.DOTALL):
        exec(code, {})
    assert "Paris" in capsys.readouterr().out


@pytest.mark.hub
def test_the_tour_in_a_real_kernel(tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    notebook = nbformat.read(ROOT / "docs/tour.ipynb", as_version=4)
    nbclient.NotebookClient(
        notebook, timeout=600, resources={"metadata": {"path": tmp_path}}
    ).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = [each.data for each in outputs if each.output_type == "execute_result"]
    text = "".join(each["text/plain"] for each in shown) + "".join(
        each.get("text", "") for each in outputs
    )
    for expected in ("Kernels", "output   Paris", "'in_europe'", "KV pool", "It fits", "best of 4"):
        assert expected in text
    assert re.search(r"It answers: .*\bred\b", text, re.IGNORECASE)
    assert sum("<table>" in each.get("text/html", "") for each in shown) == 3


def test_the_rl_loop_learns_and_keeps_the_engine_on_its_policy(tiny_model):
    train = runpy.run_path(str(ROOT / "docs/rl_loop.py"))["train"]
    rewards, gaps = zip(*train(tiny_model, steps=16, learning_rate=3e-3), strict=True)
    assert rewards[0] < 0.1 < 0.5 < rewards[-1]
    assert max(gaps) < 1e-4


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in ("", *anchors), f"{page.name} links to {target}#{anchor}"


def test_every_option_is_in_the_manual():
    text = (ROOT / "docs/python.md").read_text()
    assert [
        each.name for each in dataclasses.fields(EngineOptions) if f"`{each.name}`" not in text
    ] == []
