"""Writes to a graph's inputs.

AOTAutograd turns `cache[:, i] = rows` into a new tensor, which a `copy_` at the graph's end writes back. A
fusion takes that `copy_` as an output that overwrites the input, and then stores only what changes.
"""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2, auto_functionalized_v2_dense
from torch.utils._pytree import tree_leaves

from meshfuse.torch.compiler.graph.effects import (
    base_of,
    is_write,
    plain_writes,
    readers_of,
    views_to,
)
from meshfuse.torch.compiler.graph.nodes import are_one_place

aten = torch.ops.aten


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
        if value is None or not _can_be_read_for(writes[value], value):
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
        if not _can_be_read_for(target, value) or base_of(value) in targets:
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


def _can_be_read_for(written: fx.Node, value: fx.Node) -> bool:
    return are_one_place(written.meta["val"], value.meta["val"], every_stride=True)
