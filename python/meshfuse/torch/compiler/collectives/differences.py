"""Makes one graph of the ranks' graphs, where they differ only in numbers or in the chunk that they take.

rank 0                  rank 1                  both
i = tokens - 0          i = tokens - 512        i = tokens - offset      a new argument of the graph
y = x.chunk(2)[0]       y = x.chunk(2)[1]       y = meshfuse.own_chunk(x, 0, 2, group)
"""

import hashlib
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypedDict

import torch
from torch import fx

from meshfuse.torch.compiler.collectives import ops
from meshfuse.torch.compiler.collectives.ranks import Ranks
from meshfuse.torch.compiler.collectives.recognition import chunk_of, copy_of, drop_replaced_nodes, replace
from meshfuse.torch.compiler.graph.nodes import arguments_of, results_of
from meshfuse.torch.compiler.rules import UnsupportedError


class Outline(TypedDict):
    """What a rank tells the others of its graph. A node is known by its position."""

    ops: str  # a digest of the ops, and of which results each reads
    shapes: str  # a digest of the tensors' shapes and dtypes
    numbers: dict[str, str]  # by node and parameter
    chunks: dict[str, int]  # by node: which chunk of its operand it is


def digest(parts: Iterable[object]) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()


def outline_of(graph: fx.Graph, size: int) -> Outline:
    positions = {node: i for i, node in enumerate(graph.nodes)}
    return Outline(
        ops=digest((name_of(node), [positions[x] for x in node.all_input_nodes]) for node in positions),
        shapes=digest((x.shape, x.dtype) for node in positions for x in results_of(node) if not x.is_nested),
        numbers={f"{i} {name}": repr(x) for node, i in positions.items() for name, x in _numbers_of(node)},
        chunks={str(i): chunk.position for node, i in positions.items() if (chunk := chunk_of(node, size))},
    )


def name_of(node: fx.Node) -> str:
    """The same in every process, as a function's address and an argument's name are not."""
    return getattr(node.target, "__name__", "") if node.op == "call_function" else node.op


def without_differences(
    module: fx.GraphModule, outlines: Sequence[Outline], ranks: Ranks
) -> tuple[fx.GraphModule, list[Any]]:
    """A copy of the graph, and this rank's values for the arguments that it has gained at the end."""
    if len({outline["ops"] for outline in outlines}) > 1:
        raise UnsupportedError("the ranks' graphs have different ops")
    if len({outline["shapes"] for outline in outlines}) > 1:
        raise UnsupportedError("the ranks' tensors have different shapes, as uneven shards do")
    module = copy_of(module)
    values = []
    for i, node in enumerate(list(module.graph.nodes)):
        chunk = chunk_of(node, ranks.size)
        if chunk and [outline["chunks"].get(str(i)) for outline in outlines] == list(range(ranks.size)):
            replace(node, ops.OWN_CHUNK, (chunk.whole, chunk.dim), ranks, node)
            continue
        for name, value in _numbers_of(node):
            if len({outline["numbers"].get(f"{i} {name}") for outline in outlines}) > 1:
                _pass_in(node, name, value)
                values.append(value)
    drop_replaced_nodes(module.graph)
    return module, values


def _numbers_of(node: fx.Node) -> list[tuple[str, Any]]:
    """The constants that an op computes with, and not its dims or sizes."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return []
    types = {x.name: str(x.type) for x in node.target._schema.arguments}
    return [
        (name, x)
        for name, x in arguments_of(node).items()
        if isinstance(x, int | float) and types[name] in ("number", "Optional[number]", "Tensor")
    ]


def _pass_in(node: fx.Node, name: str, value: Any) -> None:
    with node.graph.inserting_after(node.graph.find_nodes(op="placeholder")[-1]):
        argument = node.graph.placeholder(f"{node.name}_{name}")
    argument.meta["val"] = value
    if name in node.kwargs:
        node.update_kwarg(name, argument)
    else:
        node.update_arg(operator.indexOf(arguments_of(node), name), argument)
