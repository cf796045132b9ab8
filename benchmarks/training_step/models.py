"""The models whose training step is measured: two layers each, with random weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers.models.gpt2.modeling_gpt2 import GPT2Attention
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.pytorch_utils import Conv1D

LAYERS = 2
EXPERTS, EXPERTS_PER_TOKEN = 4, 2
# Inductor also makes dropout's masks in its kernels, and they too differ from eager's.
OPTIONS: dict[str, Any] = {"meshfuse": {"fuse_dropout": True}, "inductor": None}


@dataclass(frozen=True)
class Shape:
    batch: int
    length: int
    vocabulary: int
    width: int
    inner_width: int  # of the MLP
    heads: int
    key_heads: int
    dtype: torch.dtype

    @property
    def tokens_per_expert(self) -> int:
        """On average. Bytes are linear in each expert's tokens, so their total is that of any routing."""
        return self.batch * self.length * EXPERTS_PER_TOKEN // EXPERTS


SMALL = Shape(4, 64, 1024, 128, 384, 4, 2, torch.float32)  # for memory and compile time
TINY = Shape(4, 16, 64, 16, 32, 2, 1, torch.float32)  # for host time, which has attention's arithmetic in it
_LLAMA_8B = Shape(2, 4096, 128256, 4096, 14336, 32, 8, torch.bfloat16)
FULL = {
    "gpt2": Shape(8, 1024, 50257, 768, 3072, 12, 12, torch.bfloat16),
    "llama": _LLAMA_8B,
    "experts": replace(_LLAMA_8B, vocabulary=32000),
}


class MixtureOfExperts(nn.Module):
    """Each expert takes just the tokens that chose it, so its sizes depend on data."""

    def __init__(self, config: transformers.LlamaConfig) -> None:
        super().__init__()
        self.router = nn.Linear(config.hidden_size, EXPERTS, bias=False)
        experts = [LlamaMLP(config) for _ in range(EXPERTS)]  # type: ignore[no-untyped-call]
        self.experts = nn.ModuleList(experts)

    def forward(self, hidden: Tensor) -> Tensor:
        x = hidden.flatten(0, 1)
        weights, chosen = self.router(x).float().softmax(-1).topk(EXPERTS_PER_TOKEN)
        weights = (weights / weights.sum(-1, keepdim=True)).to(x.dtype)
        y = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            token, slot = torch.where(chosen == number)
            y.index_add_(0, token, expert(x[token]) * weights[token, slot, None])
        return y.view_as(hidden)


def gpt2(shape: Shape) -> nn.Module:
    config = transformers.GPT2Config(
        n_layer=LAYERS,
        n_embd=shape.width,
        n_inner=shape.inner_width,
        n_head=shape.heads,
        n_positions=shape.length,
        vocab_size=shape.vocabulary,
        bos_token_id=1,
        eos_token_id=2,
        attn_pdrop=0.0,  # the CPU's fused attention has no dropout
    )
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # looking up the default logs a warning, which breaks the graph
    return model


def llama(shape: Shape) -> transformers.LlamaForCausalLM:
    config = transformers.LlamaConfig(
        num_hidden_layers=LAYERS,
        hidden_size=shape.width,
        intermediate_size=shape.inner_width,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_heads,
        max_position_embeddings=shape.length,
        vocab_size=shape.vocabulary,
    )
    return transformers.LlamaForCausalLM(config)


def experts(shape: Shape) -> nn.Module:
    model = llama(shape)
    for layer in model.model.layers:
        layer.mlp = MixtureOfExperts(model.config)
    return model


MODELS: dict[str, Callable[[Shape], nn.Module]] = {"gpt2": gpt2, "llama": llama, "experts": experts}


def full_size(name: str, mesh: DeviceMesh | None = None) -> nn.Module:
    """Its weights are never touched, so they take no memory."""
    with torch.device("meta"):
        model: Any = MODELS[name](FULL[name])
        if mesh is not None:
            _make_tensor_parallel(model, mesh)
    model.to(FULL[name].dtype).to_empty(device="cpu").tie_weights()
    return cast(nn.Module, model)


def _make_tensor_parallel(model: nn.Module, mesh: DeviceMesh) -> None:
    """Megatron's plan: attention and each MLP start with cut columns, and end with cut rows."""
    columns = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "c_attn", "c_fc")
    rows = ("o_proj", "down_proj", "c_proj")
    for name, module in list(model.named_modules()):
        if isinstance(module, GPT2Attention):
            module.split_size //= mesh.size()
        if isinstance(module, Conv1D):  # GPT-2's transposed Linear, which `parallelize_module` does not know
            model.set_submodule(name, nn.Linear(module.nx, module.nf))
        if name.endswith(columns + rows):
            style = ColwiseParallel() if name.endswith(columns) else RowwiseParallel()
            parallelize_module(model.get_submodule(name), mesh, style, src_data_rank=None)


def loss_of(model: nn.Module) -> Callable[[Tensor], Tensor]:
    def loss(tokens: Tensor) -> Tensor:
        value: Tensor = model(tokens, labels=tokens, use_cache=False).loss
        return value

    return loss


def compiled(loss: Callable[[Tensor], Tensor], side: str) -> Callable[[Tensor], Tensor]:
    return torch.compile(loss, backend=side, fullgraph=True, options=OPTIONS[side])
