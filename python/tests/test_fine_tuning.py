"""examples/fine_tune_gpt2.py, on a tiny random model."""

import copy
import runpy

import pytest
import torch
from compiling import DEVICE

transformers = pytest.importorskip("transformers")


def test_fine_tuning_follows_eager(root, report):
    fine_tune = runpy.run_path(str(root / "examples/fine_tune_gpt2.py"))["fine_tune"]
    config = transformers.GPT2Config(
        n_layer=1, n_embd=16, n_head=2, n_positions=8, vocab_size=50, bos_token_id=1, eos_token_id=2
    )
    model = transformers.GPT2LMHeadModel(config).to(DEVICE)
    start, eager = copy.deepcopy(model), copy.deepcopy(model)
    batches = [torch.randint(50, (2, 8), device=DEVICE)] * 3

    expected = list(fine_tune(eager, batches))
    torch.testing.assert_close(list(fine_tune(model, batches, report)), expected, rtol=1e-5, atol=0)
    moves = [x.lm_head.weight - start.lm_head.weight for x in (model, eager)]
    assert moves[1].abs().max() > 1e-4
    torch.testing.assert_close(*moves, rtol=0, atol=1e-6)
    assert report.fused["aten.sqrt.default"] >= len(list(model.parameters())), "the optimizer is not fused"
    assert not report.handed_back, str(report)
