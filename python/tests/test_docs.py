"""Runs the Python blocks of the pages on PyTorch and on external ops."""

import re
import runpy

import pytest
import torch

import meshfuse as mf


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture
def blocks(root):
    return blocks_of(root / "docs/pytorch.md")


def test_the_external_op(root, tmp_path):
    (block,) = blocks_of(root / "docs/external_ops.md")
    script = tmp_path / "page.py"
    script.write_text(block)
    page = runpy.run_path(str(script), run_name="external_ops_page")
    kinds = [step.kind for step in mf.Planner(page["f"]).describe().steps]
    assert kinds.count("external") == 2 and set(kinds) == {"external", "kernel"}


def test_the_blocks_for_one_process(blocks, root, capsys, tmp_path):
    local = [block for block in blocks if not block.startswith("# torchrun")]
    assert local
    script = tmp_path / "page.py"
    script.write_text("\n".join(local))
    runpy.run_path(str(script), run_name="pytorch_page")
    printed = capsys.readouterr().out
    assert printed and printed in (root / "docs/pytorch.md").read_text()


def test_the_sharding_blocks_for_one_process(root, tmp_path):
    local = [x for x in blocks_of(root / "docs/torch_sharding.md") if not x.startswith("# torchrun")]
    assert local
    script = tmp_path / "page.py"
    script.write_text("\n".join(local))
    runpy.run_path(str(script), run_name="sharding_page")


def test_the_blocks_on_slow_paths(root, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks_of(root / "docs/torch_slow_paths.md")))
    assert runpy.run_path(str(script), run_name="slow_paths_page")["report"].fused


def test_the_blocks_for_torchrun(root, torchrun, tmp_path, monkeypatch):
    if torch.cuda.device_count() < 2:  # NCCL takes a GPU for each rank
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    pages = [root / "docs" / name for name in ("torch_sharding.md", "torch_collectives.md")]
    blocks = [x for page in pages for x in blocks_of(page) if x.startswith("# torchrun")]
    assert blocks
    for block in blocks:
        script = tmp_path / "page.py"
        script.write_text(block)
        torchrun(script, 2)
