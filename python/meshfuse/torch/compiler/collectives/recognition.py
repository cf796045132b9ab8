"""Finds a group's collectives in a graph, and restates each with its wait as one op.

PyTorch gathers and scatters only along dim 0, and shuffles chunks to reach another dim. The shuffle goes into
the op, so that the planner can choose layouts that need none:

    started = all_gather_into_tensor(x, 2, group)
    a, b = wait_tensor(started).chunk(2)              ->   y = meshfuse.all_gather(x, 1, 2, group)
    y = cat([a, b], 1)
"""

import operator
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from meshfuse.torch.compiler.collectives import ops
from meshfuse.torch.compiler.collectives.matmul_rows import unflatten_matmul_rows
from meshfuse.torch.compiler.collectives.ranks import Ranks, group_name_of, kind_of
from meshfuse.torch.compiler.graph.nodes import arguments_of
from meshfuse.torch.compiler.rules import UnsupportedError

aten = torch.ops.aten
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)
_REPLACEABLE = {*_SPLITS, aten.slice.Tensor, aten.cat.default, operator.getitem, ops.ALL_GATHER}


@dataclass(frozen=True)
class Chunk:
    """One of as many equal parts of a tensor as there are ranks."""

    whole: fx.Node
    dim: int
    position: int


def chunk_of(node: fx.Node, count: int) -> Chunk | None:
    if node.target is operator.getitem and node.all_input_nodes[0].target in _SPLITS:
        cut = node.all_input_nodes[0]
        parts, positions = cut.meta["val"], [node.args[1]]
    elif node.target is aten.slice.Tensor and arguments_of(node).get("step", 1) == 1:
        cut, parts, positions = node, [node.meta["val"]] * count, list(range(count))
    else:
        return None
    arguments = arguments_of(cut)
    whole = arguments["self"].meta["val"]
    dim = arguments.get("dim", 0) % whole.ndim
    if len(parts) != count or not all(_equal(x.shape[dim] * count, whole.shape[dim]) for x in parts):
        return None
    if cut is node:
        start = _size(arguments.get("start") or 0)
        positions = [i for i in range(count) if _equal(start, i * parts[0].shape[dim])]
    position: Any = next(iter(positions), None)
    return None if position is None else Chunk(arguments["self"], dim, position % count)


def copy_of(module: fx.GraphModule) -> fx.GraphModule:
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return fx.GraphModule(module, graph)


def replace(node: fx.Node, op: Any, arguments: tuple[Any, ...], ranks: Ranks, before: fx.Node) -> None:
    """Puts one of the ops of `ops` in the place of `node`."""
    with node.graph.inserting_before(before):
        new = node.graph.call_function(op, (*arguments, ranks.size, ranks.group_name))
    new.meta = node.meta | {"ranks": ranks}
    node.replace_all_uses_with(new)
    node.graph.erase_node(node)


def drop_replaced_nodes(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and node.target in _REPLACEABLE:
            graph.erase_node(node)


def recognize(module: fx.GraphModule, ranks: Ranks) -> tuple[fx.GraphModule, Counter[str]]:
    """A copy of the graph with the ops of `ops`, and how many collectives stay as they were, by reason."""
    module = copy_of(module)
    left: Counter[str] = Counter()
    for node in [x for x in module.graph.nodes if group_name_of(x) is not None]:
        try:
            _restate(node, ranks)
        except UnsupportedError as refusal:
            left[str(refusal)] += 1
    for node in list(module.graph.nodes):
        _take_in_shuffle(node, ranks)
    drop_replaced_nodes(module.graph)
    unflatten_matmul_rows(module.graph)
    return module, left


def _restate(node: fx.Node, ranks: Ranks) -> None:
    arguments = arguments_of(node)
    if arguments["group_name"] != ranks.group_name:
        raise UnsupportedError("another group has more of the graph's collectives")
    op, attributes = _op_for(node, arguments, ranks.size)
    if kind_of(node) == "shard_dim_alltoall":  # which waits by itself
        replace(node, op, (arguments["input"], *attributes), ranks, node)
        return
    if "inputs" in arguments:
        operands = {item: arguments["inputs"][item.args[1]] for item in node.users if _is_item(item)}
    else:
        operands = {node: arguments["input"]}
    waits = list(dict.fromkeys(user for started in operands for user in started.users))
    is_handed_on = "inputs" in arguments and len(operands) < len(node.users)
    if is_handed_on or not waits or not all(_waits_only_for(wait, operands) for wait in waits):
        raise UnsupportedError("the graph does not wait for it")
    for wait in waits:
        started: Any = wait.args[0]
        if isinstance(started, fx.Node):
            replace(wait, op, (operands[started], *attributes), ranks, node)
            continue
        for item in list(wait.users):
            replace(item, op, (operands[started[item.args[1]]], *attributes), ranks, node)
        node.graph.erase_node(wait)
    for unused in dict.fromkeys([*operands, node]):
        node.graph.erase_node(unused)


def _waits_only_for(node: fx.Node, started: Collection[fx.Node]) -> bool:
    if str(node.target) == "_c10d_functional.wait_tensors.default":
        return all(x in started for x in node.all_input_nodes) and all(map(_is_item, node.users))
    return node.target is ops.functional.wait_tensor.default


def _op_for(node: fx.Node, arguments: dict[str, Any], size: int) -> tuple[Any, tuple[Any, ...]]:
    """The op, and its arguments between the tensor and the group."""
    if arguments.get("config") or arguments.get("reduce_op", "sum") not in ops.REDUCTIONS:
        raise UnsupportedError(f"it has a config, or reduces by none of {', '.join(ops.REDUCTIONS)}")
    tensors = [x.meta["val"] for x in arguments.get("inputs") or node.all_input_nodes[:1]]
    match kind_of(node):
        case "all_reduce":
            return ops.ALL_REDUCE, (arguments["reduce_op"],)
        case "reduce_scatter_tensor":
            return ops.REDUCE_SCATTER, (arguments["reduce_op"], 0)
        case "all_gather_into_tensor":
            if any(x.ndim == 0 for x in tensors):
                raise UnsupportedError("it gathers a tensor without dims")
            return ops.ALL_GATHER, (0,)
        case "all_to_all_single":
            splits = [*arguments["output_split_sizes"], *arguments["input_split_sizes"]]
            joined_dim = cut_dim = 0
            is_even = all(_equal(_size(rows) * size, tensors[0].shape[0]) for rows in splits)
        case _:
            joined_dim, cut_dim = (arguments[dim] % tensors[0].ndim for dim in ("gather_dim", "shard_dim"))
            is_even = _equal(tensors[0].shape[cut_dim] % size, 0)
    if not is_even:
        raise UnsupportedError("its parts are uneven")
    return ops.ALL_TO_ALL, (joined_dim, cut_dim)


def _take_in_shuffle(node: fx.Node, ranks: Ranks) -> None:
    if node.target is ops.REDUCE_SCATTER:
        match _shuffle_of(node.all_input_nodes[0], ranks.size):
            case (whole, cut_dim, 0):
                node.args = (whole, node.args[1], cut_dim, *node.args[3:])
        return
    match _shuffle_of(node, ranks.size):
        case (whole, 0, joined_dim) if whole.target is ops.ALL_GATHER and whole.args[1] == 0:
            chunks = set(node.all_input_nodes)
            views = chunks | {x.all_input_nodes[0] for x in chunks}
            # Another reader would keep the first gather, and the same elements would cross twice.
            if all(user in views or user is node for x in views | {whole} for user in x.users):
                replace(node, ops.ALL_GATHER, (whole.args[0], joined_dim), ranks, whole)


def _shuffle_of(node: fx.Node, count: int) -> tuple[fx.Node, int, int] | None:
    """If the node is `cat(whole.chunk(count, cut_dim), joined_dim)`, those three."""
    if node.target is not aten.cat.default:
        return None
    arguments = arguments_of(node)
    chunks = [chunk_of(x, count) for x in arguments["tensors"]]
    first = chunks[0]
    if first is None or chunks != [Chunk(first.whole, first.dim, i) for i in range(count)]:
        return None
    return first.whole, first.dim, arguments.get("dim", 0) % node.meta["val"].ndim


def _is_item(node: fx.Node) -> bool:
    return node.target is operator.getitem


def _size(argument: Any) -> Any:
    return argument.meta["val"] if isinstance(argument, fx.Node) else argument


def _equal(a: Any, b: Any) -> bool:
    return statically_known_true(a == b)
