"""examples/transformers_llama, and what else `distribute` must get right about models from transformers."""

import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode

import meshfuse as mf
from meshfuse.torch import distribute, record_plans

transformers = pytest.importorskip("transformers")


def test_the_llama_trains_as_in_eager_on_four_processes(root, torchrun):
    printed = torchrun(root / "examples/transformers_llama/train.py", 4)
    losses = [float(line.split()[3].rstrip(",")) for line in printed.splitlines() if line.startswith("step")]
    assert len(losses) == 3 and losses == sorted(losses, reverse=True)


def test_its_collectives_are_no_more_than_those_of_dtensors_plans(root, command):
    printed = command(sys.executable, root / "examples/transformers_llama/compare.py", "--length=64")
    rows = [[cell.strip() for cell in line.split("|")[1:5]] for line in printed.splitlines()[2:]]
    counts = {(weights, plan): (int(n), int(size.replace(",", ""))) for weights, plan, n, size in rows}
    for weights in ("Replicated", "Sharded"):
        launches, received = counts[weights, "meshfuse"]
        assert 0 < launches <= counts[weights, "DTensor, sequence parallel too"][0]
        assert 0 < received <= counts[weights, "DTensor, tensor parallel"][1]


def test_a_llama_keeps_fused_attention_and_returns_its_cache():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=96, **sizes)
    model = distribute(transformers.LlamaForCausalLM(config).bfloat16())
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, record_plans() as plans:
        tokens = torch.zeros(2, 16, dtype=torch.int64)
        model(tokens, use_cache=False)
        output = model(tokens, use_cache=True)
    for plan in plans:
        (step,) = [step for step in plan.steps if step.kind == "attention"]
        operands = plan.tensors[step.computes[0]].operands
        assert [plan.tensors[i].shape[1] for i in operands[:3]] == [4, 2, 2]  # no key head is repeated

    assert type(output).__name__ == "CausalLMOutputWithPast"
    (cache,) = [x for x in output.values() if isinstance(x, transformers.Cache)]
    assert cache.layers[0].keys.fake_mode is mode and cache.layers[0].keys.shape == (2, 2, 16, 8)
    with pytest.raises(mf.Error, match="a DynamicCache that holds tensors"):
        model(torch.zeros(2, 1, dtype=torch.int64), cache=cache)
