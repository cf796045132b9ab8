"""meshfuse's steps: those of each fusion's plan, and PyTorch's ops between the fusions."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

import meshfuse as mf
from meshfuse.torch import backend
from meshfuse.torch.compiler.calls.boxed_call import Boxed
from meshfuse.torch.compiler.calls.fused_group import FusedGroup
from meshfuse.torch.compiler.collectives.ranks import groups_of
from meshfuse.torch.compiler.collectives.recognition import recognize
from meshfuse.torch.compiler.collectives.shared_graph import Compile, ranks_for
from meshfuse.torch.compiler.graph.sizes import Symbols
from meshfuse.torch.compiler.settings import Settings
from training_step.models import OPTIONS
from training_step.steps import Kind, Sizes, Step, kind_of_op

_KINDS = {"kernel": Kind.KERNEL, "matmul": Kind.LIBRARY, "attention": Kind.LIBRARY, "copy": Kind.EAGER}


def compile_to_steps(module: fx.GraphModule, inputs: Sequence[Any], sizes: Sizes) -> list[list[Step]]:
    """A list for each graph that AOTAutograd makes of Dynamo's `module`."""
    graphs = []

    def plan(graph: fx.GraphModule, settings: Settings, to_fusions: Compile) -> Boxed:
        """Takes the graph's collectives now, as ranks that agree would at its first call."""
        if groups_of(graph.graph) and not Symbols(graph.graph).finds_sizes_in_data:
            graph, _ = recognize(graph, ranks_for(graph.graph, settings))
        compiled = to_fusions(graph)
        graphs.append(list(_steps_of(compiled, graph, sizes)))
        return compiled.forward

    with mock.patch("meshfuse.torch.compiler.backend.compile_with_collectives", plan):
        backend(module, inputs, options=OPTIONS["meshfuse"])
    return graphs


def _steps_of(compiled: fx.GraphModule, traced: fx.GraphModule, sizes: Sizes) -> Iterator[Step]:
    """PyTorch's nodes keep their names, and only in the traced graph do all their operands have shapes."""
    originals = {(node.name, node.target): node for node in traced.graph.nodes}
    for node in compiled.graph.nodes:
        op: Any = node.target
        if node.op in ("call_module", "get_attr"):
            if isinstance(group := operator.attrgetter(op)(compiled), FusedGroup):
                yield from _planned(group, sizes)
        elif isinstance(op, torch._ops.OpOverload) and not op.is_view and (kind := kind_of_op(str(op))):
            operands = [x.meta.get("val") for x in originals[node.name, op].all_input_nodes]
            yield Step(kind, str(op), _bytes_of(operands, sizes), _bytes_of(node.meta.get("val"), sizes))


def _bytes_of(values: Any, sizes: Sizes) -> int:
    tensors = [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]
    return sum(sizes.bytes_of(x.shape, x.stride(), x.dtype) for x in tensors)


def _planned(group: FusedGroup, sizes: Sizes) -> Iterator[Step]:
    dims = {name: sizes(symbol) for name, symbol in group.dims.items()}
    plan = mf.Planner(group.programs[0].fusion, strict_communication=True).describe(sizes=dims)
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
