"""PyTorch's attention kernels, as steps of a fusion.

They are tagged as random, and pass the generator's state from the forward to the backward pass. Without
dropout that state is never read, and it is all that would keep them out of a fusion.
"""

import operator
from typing import Any

import torch
from torch import fx

from meshfuse.torch.compiler.graph.effects import is_attention_without_dropout
from meshfuse.torch.compiler.graph.nodes import first_after_inputs

SEED_NAMES = ("philox_seed", "philox_offset", "rng_state", "unused")


def drop_unused_seeds(graph: fx.Graph) -> None:
    """What the forward kernels would save of the generator becomes empty tensors, and unread results go."""
    for node in filter(is_attention_without_dropout, list(graph.nodes)):
        op: Any = node.target
        for item in list(node.users):
            if item.target is not operator.getitem:
                continue
            if not item.users:
                graph.erase_node(item)
            elif op._schema.returns[item.args[1]].name in SEED_NAMES:
                like = item.meta["val"]
                item.target = torch.ops.aten.empty.memory_format
                item.args, item.kwargs = (list(like.shape),), {"dtype": like.dtype, "device": like.device}
                # Up front, where it cuts nothing.
                first_after_inputs(graph).prepend(item)
