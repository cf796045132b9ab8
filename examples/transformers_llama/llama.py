"""Llamas from `transformers`, as they come, and where their parameters lie on a mesh with axes dp and tp."""

import torch
import transformers
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

SIZES = {  # vocabulary, width, hidden width, layers, heads, key heads
    "tiny": (96, 32, 48, 2, 4, 2),
    "llama3-8b": (128_256, 4096, 14_336, 32, 32, 8),
}


def build(name: str, layers: int | None = None) -> torch.nn.Module:
    vocabulary, width, hidden_width, own_layers, heads, key_heads = SIZES[name]
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=hidden_width,
        num_hidden_layers=layers or own_layers,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def placements_of(name: str, mesh: DeviceMesh, fsdp: bool) -> list[Placement]:
    """Those that `parallelize_module` gives with the usual plan, and then `fully_shard`."""
    if "norm" in name:
        along_tp: Placement = Replicate()
    else:
        along_tp = Shard(1) if "o_proj" in name or "down_proj" in name else Shard(0)
    if not fsdp:
        return [Replicate(), along_tp]
    return [_StridedShard(0, split_factor=mesh.size(1)) if along_tp == Shard(0) else Shard(0), along_tp]


def shard_parameters(model: torch.nn.Module, mesh: DeviceMesh, fsdp: bool) -> None:
    """Each rank has the whole model, and keeps its pieces."""
    for name, whole in list(model.named_parameters()):
        owner, _, attribute = name.rpartition(".")
        pieces = distribute_tensor(whole.detach(), mesh, placements_of(name, mesh, fsdp), src_data_rank=None)
        setattr(model.get_submodule(owner), attribute, torch.nn.Parameter(pieces))


def shard_batch(tokens: torch.Tensor, mesh: DeviceMesh) -> DTensor:
    return distribute_tensor(tokens, mesh, [Shard(0), Replicate()], src_data_rank=None)
