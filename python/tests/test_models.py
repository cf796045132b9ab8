"""Small random models from transformers give eager's loss and gradients."""

import pytest
import torch
from compiling import DEVICE

from meshfuse.torch import Report

transformers = pytest.importorskip("transformers")

VOCABULARY = 99
TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}


def gpt2():
    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, n_positions=16, **TOKENS)
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # looking up the default logs a warning, which breaks the graph
    return model


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes, **TOKENS))


def loss_and_gradients(model, forward, tokens):
    torch.manual_seed(1)  # GPT-2 trains with dropout
    model.zero_grad()
    loss = forward(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: x.grad for name, x in model.named_parameters()}


@pytest.mark.parametrize(("build", "dynamic"), [(gpt2, False), (llama, True)])
def test_loss_and_gradients_match_eager(build, dynamic, request):
    torch.manual_seed(0)
    model = build().to(DEVICE).train()
    report = Report()
    compiled = torch.compile(model, backend="meshfuse", options={"report": report}, fullgraph=True)

    counts = set()
    for length in (9, 13) if dynamic else (9,):
        tokens = torch.randint(VOCABULARY, (2, length), device=DEVICE)
        if dynamic:
            torch._dynamo.mark_dynamic(tokens, 1)
        expected = loss_and_gradients(model, model, tokens)
        torch.testing.assert_close(
            loss_and_gradients(model, compiled, tokens), expected, rtol=1e-4, atol=1e-6
        )
        counts.add(report.fused.total())

    assert len(counts) == 1, "a new length compiled the model again"
    assert report.fused_share >= 0.9, str(report)
    request.node.user_properties.append(("report", str(report)))
