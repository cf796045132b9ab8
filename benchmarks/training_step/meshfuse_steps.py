"""meshfuse's steps: those of each fusion's plan, and PyTorch's ops between the fusions."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

import meshfuse as mf
from meshfuse.torch import Report, backend
from meshfuse.torch.compiler.fused_group import FusedGroup
from training_step.models import OPTIONS
from training_step.steps import Kind, Sizes, Step, kind_of_op

_KINDS = {"kernel": Kind.KERNEL, "matmul": Kind.LIBRARY, "attention": Kind.LIBRARY, "copy": Kind.EAGER}


def compile_to_steps(module: fx.GraphModule, inputs: Sequence[Any], sizes: Sizes) -> list[list[Step]]:
    """A list for each graph that AOTAutograd makes of Dynamo's `module`."""
    with mock.patch.object(Report, "add") as add:
        backend(module, inputs, options=OPTIONS["meshfuse"] | {"report": Report()})
    graphs = [x for call in add.call_args_list for x in call.args if isinstance(x, fx.GraphModule)]
    return [[step for node in graph.graph.nodes for step in _steps_of(node, graph, sizes)] for graph in graphs]


def _steps_of(node: fx.Node, graph: fx.GraphModule, sizes: Sizes) -> Iterator[Step]:
    op: Any = node.target
    if node.op in ("call_module", "get_attr"):
        if isinstance(group := operator.attrgetter(op)(graph), FusedGroup):
            yield from _planned(group, sizes)
    elif isinstance(op, torch._ops.OpOverload) and not op.is_view and (kind := kind_of_op(str(op))):
        read = _bytes_of([x.meta.get("val") for x in node.all_input_nodes], sizes)
        yield Step(kind, str(op), read, _bytes_of(node.meta.get("val"), sizes))


def _bytes_of(values: Any, sizes: Sizes) -> int:
    tensors = [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]
    return sum(sizes.bytes_of(x.shape, x.stride(), x.dtype) for x in tensors)


def _planned(group: FusedGroup, sizes: Sizes) -> Iterator[Step]:
    dims = {name: sizes(symbol) for name, symbol in group.dims.items()}
    plan = mf.Planner(group.programs[0].fusion).describe(sizes=dims)
    tensors = plan.tensors
    for step in plan.steps:
        ops = "_".join(dict.fromkeys(tensors[i].op for i in step.computes))
        kind = kind_of_op(step.label) if step.kind == "external" else _KINDS.get(step.kind, Kind.COLLECTIVE)
        read, written = (
            sum(_distinct_bytes(use) for use in step.tensors if use.written == is_write)
            for is_write in (False, True)
        )
        yield Step(kind or Kind.EAGER, f"{step.label}: {ops}", read, written)


def _distinct_bytes(use: mf.TensorUse) -> int:
    """The plan samples an access that has a condition, and may fall a little short of a whole tensor."""
    return use.local_bytes if use.bytes_moved > 0.95 * use.local_bytes else use.bytes_moved
