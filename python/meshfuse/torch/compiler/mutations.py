"""Writes to a graph's inputs.

AOTAutograd turns `cache[:, i] = rows` into a new tensor, which a `copy_` at the graph's end writes back. A
fusion takes that `copy_` as an output that overwrites the input, and then stores only what changes.
"""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2, auto_functionalized_v2_dense
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


def is_write(node: fx.Node) -> bool:
    return node.target is aten.copy_.default


def mutates(node: fx.Node) -> bool:
    if node.target is auto_functionalized_v2_dense:
        return True
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def plain_writes(graph: fx.Graph) -> list[fx.Node]:
    """Empty if there are also effects that no edge of the graph shows, such as a storage being resized."""
    writes = [node for node in graph.nodes if mutates(node)]
    return writes if all(is_write(x) and x.all_input_nodes[0].op == "placeholder" for x in writes) else []


def return_views_of_inputs(graph: fx.Graph, positions: Iterable[int]) -> None:
    """The outputs at `positions` alias an input, and AOTAutograd makes them again from that input.

    One that is traced as a view of the input's new value would have that value stored a second time.
    """
    (output,) = graph.find_nodes(op="output")
    returned = list(output.args[0])
    writes = {x.args[1]: x for x in graph.find_nodes(op="call_function", target=aten.copy_.default)}
    for i in positions:
        chain = views_to(returned[i])
        value = next((x for x in chain if x in writes), None)
        if value is None or not _lie_alike(writes[value], value):
            continue
        returned[i] = writes[value]
        with graph.inserting_before(output):
            for operand, view in itertools.pairwise(chain[chain.index(value) :]):
                copy = graph.node_copy(view)
                copy.replace_input_with(operand, returned[i])
                returned[i] = copy
        output.args = (tuple(returned),)
        for view in reversed(chain):
            if not view.users:
                graph.erase_node(view)


def write_inputs_early(graph: fx.Graph) -> None:
    """Moves each write up to where its value is known and the old one has been read for the last time.

    Later readers of the value then read the input. Were they in another fusion than the one that computes it,
    the value would else be stored once for them, and once more into the input.
    """
    writes = plain_writes(graph)
    position = {node: i for i, node in enumerate(graph.nodes)}
    targets = {node.all_input_nodes[0] for node in writes}
    for write in writes:
        target, value = write.all_input_nodes[0], write.all_input_nodes[-1]
        old_readers = readers_of(target) - {write}
        new_readers = readers_of(value) - {write}
        # Another write may store this input's old value, or the graph may return memory of its own.
        if value.op == "placeholder" or any(
            x.op == "output" or is_write(x) for x in old_readers | new_readers
        ):
            continue
        if not _lie_alike(target, value) or base_of(value) in targets:
            continue
        last = max([value, *old_readers], key=position.__getitem__)
        last.append(write)
        position[write] = position[last]
        for reader in list(value.users):
            if position[reader] > position[last]:
                reader.replace_input_with(value, write)


def let_custom_ops_write_inputs(graph: fx.Graph) -> None:
    """A custom op that writes to its arguments is traced as working on copies. An input can do without one.

    That takes an input that the graph overwrites anyway, whose old value is not read again, and whose new one
    is neither returned nor stored in another.
    """
    writes = {
        x.all_input_nodes[0]: x for x in graph.find_nodes(op="call_function", target=aten.copy_.default)
    }
    for node in graph.find_nodes(op="call_function", target=auto_functionalized_v2):
        bases: Any = node.kwargs.get("_all_bases", [])
        first = len(node.meta["val"]) - len(bases)  # the copies follow the op's own results
        items: list[Any] = list(node.users)
        copies = {x: bases[x.args[1] - first] for x in items if x.args[1] >= first}
        others = fx.node.map_arg([x for name, x in node.kwargs.items() if name != "_all_bases"], base_of)
        if not bases or any(x not in writes or x in tree_leaves(others) for x in bases):
            continue
        if any(x > node and x is not writes[base] for base in bases for x in readers_of(base)):
            continue
        late = [x for copy, base in copies.items() for x in readers_of(copy) if x is not writes[base]]
        if any(x.op == "output" or is_write(x) for x in late):
            continue
        node.target, node.args = auto_functionalized_v2_dense, (node.args[0], ())
        for copy, base in copies.items():
            copy.replace_all_uses_with(base)
            graph.erase_node(copy)
    for target, write in writes.items():
        if write.args[1] is target:
            write.replace_all_uses_with(target)
            graph.erase_node(write)


def _may_alias(node: fx.Node) -> bool:
    """Whether the node's result may share memory with one of its operands."""
    if node.target in (auto_functionalized_v2, auto_functionalized_v2_dense):
        return False
    if not isinstance(node.target, torch._ops.OpOverload):
        return node.op == "call_function"
    return node.target.is_view or node.target.namespace not in ("aten", "prims")


def readers_of(node: fx.Node) -> set[fx.Node]:
    """All that use the node's memory, through any views."""
    found: set[fx.Node] = set()
    pending = [node]
    while pending:
        users = pending.pop().users.keys() - found
        found |= users
        pending += filter(_may_alias, users)
    return found


def is_view(node: fx.Node) -> bool:
    """One of several results counts as a view of the node that has them all."""
    return node.target is operator.getitem or getattr(node.target, "is_view", False)


def views_to(node: fx.Node) -> list[fx.Node]:
    """The node that holds its memory, and then each view on the way to it."""
    chain = [node]
    while is_view(chain[-1]):
        chain.append(chain[-1].all_input_nodes[0])
    return chain[::-1]


def base_of(node: fx.Node) -> fx.Node:
    return views_to(node)[0]


def _lie_alike(a: fx.Node, b: fx.Node) -> bool:
    x, y = a.meta["val"], b.meta["val"]
    return (x.dtype, x.device, x.ndim) == (y.dtype, y.device, y.ndim) and statically_known_true(
        sym_eq((*x.shape, *x.stride(), x.storage_offset()), (*y.shape, *y.stride(), y.storage_offset()))
    )
