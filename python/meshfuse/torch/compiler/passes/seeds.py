"""The seeds from which fused dropouts make their masks."""

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from meshfuse.torch.compiler.graph.nodes import add_call, first_after_inputs
from meshfuse.torch.compiler.tracing.dropout import SEEDS

aten = torch.ops.aten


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
    with graph.inserting_before(first_after_inputs(graph)):
        drawn = add_call(first, aten.randint.default, SEEDS, [len(seeds)], **first.kwargs)
    for i, seed in enumerate(seeds):
        with graph.inserting_before(seed):
            seed.replace_all_uses_with(add_call(seed, aten.select.int, drawn, 0, i))
        graph.erase_node(seed)
