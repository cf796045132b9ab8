"""The gradient of a `gather` that picks one element of each row, such as a label's log-probability.

It is traced as a `scatter_add` to zeros, a kernel whose result must be stored. As a choice between the
gradient and zero it fuses with its readers, which saves a wide tensor of the logits' size.
"""

from typing import Any

import torch
from torch import fx
from torch._prims_common import is_contiguous_or_false
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from meshfuse.torch.compiler.graph.nodes import add_call, is_zeros

aten = torch.ops.aten


def fuse_one_hot_scatters(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.scatter_add.default):
        arguments: Any = node.args
        zeros, dim, index, source = arguments
        if not is_zeros(zeros) or not all(_has_one_in_each_row(x, node, dim) for x in (index, source)):
            continue
        # Should PyTorch run the `where`, its result must still have the strides that were traced.
        if not all(is_contiguous_or_false(x.meta["val"]) for x in (zeros, node)):
            continue
        with graph.inserting_before(node):
            nowhere = add_call(node, aten.full_like.default, zeros, False, dtype=torch.bool)
            picked = add_call(node, aten.scatter.value, nowhere, dim, index, True)
        node.target, node.args = aten.where.self, (picked, source, zeros)


def _has_one_in_each_row(node: fx.Node, whole: fx.Node, dim: int) -> bool:
    x, shape = node.meta["val"], list(whole.meta["val"].shape)
    if not shape or x.ndim != len(shape):
        return False
    shape[dim] = 1
    return statically_known_true(sym_eq(list(x.shape), shape))
