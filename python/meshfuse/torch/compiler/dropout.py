"""Dropout that fuses: PyTorch's generator draws one seed, and the kernel makes the mask from it."""

from collections.abc import Sequence

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

import meshfuse as mf
from meshfuse.torch.tensors import open_device, run

aten = torch.ops.aten

_SEEDS = 2**62


@torch.library.custom_op("meshfuse::rand", mutates_args=())
def rand(seed: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Uniform f32 in [0, 1). This body runs only where the op is left out of every fusion."""
    fusion = mf.Fusion()
    values = fusion.rand(shape, fusion.input("seed", mf.DType.I64, []))
    fusion.output("values", values, order=range(len(shape)))
    return run(mf.Executor(fusion, open_device(seed.device)), {"seed": seed})["values"]


@rand.register_fake
def _rand_shape(seed: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return seed.new_empty(shape, dtype=torch.float32)


def philox_dropout(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = rand(torch.randint(_SEEDS, (), device=x.device), x.shape) >= p
    return x * kept * (1 / (1 - p) if p < 1 else 0.0), kept


def _seeds_of(graph: fx.Graph) -> list[fx.Node]:
    draws = graph.find_nodes(op="call_function", target=aten.randint.default)
    return [x for x in draws if any(user.target is torch.ops.meshfuse.rand.default for user in x.users)]


def save_seeds(joint: fx.Graph) -> None:
    """A checkpoint then makes its masks again from the seeds, and need not turn the generator back."""
    for seed in _seeds_of(joint):
        seed.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def draw_seeds_together(graph: fx.Graph) -> None:
    """One launch then serves all of a graph's dropouts. It comes first, where it cuts no fusion."""
    seeds = _seeds_of(graph)
    if len(seeds) < 2 or len({x.meta["val"].device for x in seeds}) > 1:
        return
    first = seeds[0]
    with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
        drawn = graph.call_function(aten.randint.default, (_SEEDS, [len(seeds)]), first.kwargs)
    with first.meta["val"].fake_mode:
        drawn.meta = first.meta | {"val": first.meta["val"].new_empty(len(seeds))}
        for i, seed in enumerate(seeds):
            with graph.inserting_before(seed):
                picked = graph.call_function(aten.select.int, (drawn, 0, i))
            picked.meta = seed.meta | {"val": drawn.meta["val"][i]}
            seed.replace_all_uses_with(picked)
            graph.erase_node(seed)
