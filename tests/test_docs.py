"""The manual's examples run, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest
from support import kinds

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_examples_of_a_page_run(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert blocks
    if any("torch.compile(" in block for block in blocks):
        kinds.require_cpp_compiler()
    exec("\n".join(blocks), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\(([^):#]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_gles_example(capsys):
    kinds.require("gles")
    runpy.run_path(str(ROOT / "examples/gles_half.py"), run_name="__main__")
    assert "float16 scores of shape (2, 10)" in capsys.readouterr().out


def test_blending_removes_the_seams_in_the_zarr_example(capsys, tmp_path):
    pytest.importorskip("zarr")
    runpy.run_path(str(ROOT / "examples/zarr_tiles.py"))["main"](tmp_path / "seams.jpg")
    abutting, blended = map(float, re.findall(r"([\d.]+) times", capsys.readouterr().out))
    assert blended < 1.3 < 2.5 < abutting
    assert (tmp_path / "seams.jpg").exists()


def test_the_segmentation_example_resumes(capsys):
    pytest.importorskip("zarr"), pytest.importorskip("torch")
    runpy.run_path(str(ROOT / "examples/zarr_segmentation.py"))["main"](48)
    printed = capsys.readouterr().out
    assert "region=(slice(24, 48), slice(0, 48), slice(0, 48))" in printed
    assert "equal to an unbroken run: True" in printed
    assert float(re.findall(r"([\d.]+)%", printed)[0]) > 98
