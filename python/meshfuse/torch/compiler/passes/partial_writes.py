"""Writes to part of an input that a fusion would not do in place.

A fusion overwrites an input once, and as a whole. It stores only what changes if the new value is the old one
with other slices, or with one write by index. For anything else it would make a copy, so PyTorch's in-place
op is put back. `cache[1][:, i] = rows` is traced as on the left:

    layer = cache[1]
    new_layer = index_put(layer, [None, i], rows)               layer = cache[1]
    new = slice_scatter(cache, new_layer[None], 0, 1, 2)   ->   index_put_(layer, [None, i], rows)
    copy_(cache, new)

`cache` and `new` are *versions* of the input, and what leads from one to the next is an *update*.
"""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from meshfuse.torch.compiler.graph.effects import base_of, is_view, plain_writes, readers_of, views_to
from meshfuse.torch.compiler.graph.nodes import add_call, are_one_place
from meshfuse.torch.compiler.graph.traversal import after_operands

aten = torch.ops.aten

# Each has the view of its first operand that it replaces, which takes the same further arguments.
_VIEW_OF_SCATTER: dict[Any, Any] = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
    aten.as_strided_scatter.default: aten.as_strided.default,  # as for arguments that may overlap
}
_RESHAPES = (aten.view.default, aten.permute.default, aten.squeeze.dims, aten.unsqueeze.default)
_IN_PLACE = {
    getattr(getattr(aten, name), overload): getattr(getattr(aten, f"{name}_"), overload)
    for name in """
        addmm baddbmm copy index_add index_copy index_fill index_put index_reduce masked_scatter put
        scatter scatter_add scatter_reduce
    """.split()  # noqa: SIM905
    for overload in set(getattr(aten, name).overloads()) & set(getattr(aten, f"{name}_").overloads())
}


@dataclass(frozen=True)
class _Update:
    """Its first node changes the elements, and the others put them back where they were taken from."""

    path: list[fx.Node]
    old: fx.Node  # a view of the previous version
    place: torch.Tensor  # the view of that version that the last node stands for


def write_parts_in_place(graph: fx.Graph, is_fused: Callable[[fx.Node], bool]) -> None:
    for write in plain_writes(graph):
        target, value = write.all_input_nodes[0], write.all_input_nodes[-1]
        paths = _paths_between(target, value)
        if not paths or _is_in_place_when_fused(paths, is_fused) or not _can_overwrite(target, paths, write):
            continue
        write.replace_all_uses_with(target)
        graph.erase_node(write)
        for path in paths:
            _call_in_place(path[0], target)
            path[-1].replace_all_uses_with(target)
            for node in reversed(path):
                graph.erase_node(node)


def _paths_between(target: fx.Node, version: fx.Node | None) -> list[list[fx.Node]]:
    """Of the updates that make `version` of the input, from the oldest. Empty if it is made otherwise."""
    paths = []
    while version is not target:
        update = _update_of(version) if version and are_one_place(_fake(version), _fake(target)) else None
        if update is None or not are_one_place(update.place, _fake(target)):
            return []
        if update.path[0].target is aten.copy.default and not any(map(_is_scatter, update.path)):
            return []  # it replaces every element
        paths.append(update.path)
        version = next((x for x in views_to(update.old) if are_one_place(_fake(x), _fake(target))), None)
    return paths[::-1]


def _is_scatter(node: fx.Node) -> bool:
    return node.target in _VIEW_OF_SCATTER


def _update_of(last: fx.Node) -> _Update | None:
    """Follows the new elements back to the op that made them, and then out again."""
    nodes: list[Any] = [last]
    while nodes[-1].target in _RESHAPES or _is_scatter(nodes[-1]):
        nodes.append(nodes[-1].args[1 if _is_scatter(nodes[-1]) else 0])
    first = nodes.pop()
    update = _Update([first], first.args[0], _fake(first.args[0])) if first.target in _IN_PLACE else None
    for node in reversed(nodes):
        update = _scattered(update, node) if _is_scatter(node) else update and _reshaped(update, node)
    return update


def _reshaped(inner: _Update, node: fx.Node) -> _Update | None:
    try:
        return _Update([*inner.path, node], inner.old, _apply(node.target, inner.place, *node.args[1:]))
    except (RuntimeError, ValueError):  # no view of the input has this shape
        return None


def _scattered(inner: _Update | None, node: fx.Node) -> _Update:
    """If the part is no update of just what it replaces, it is copied there."""
    old = node.all_input_nodes[0]
    if inner and base_of(inner.old) is base_of(old) and are_one_place(inner.place, _changed_by(node)):
        return _Update([*inner.path, node], old, _fake(old))
    return _Update([node], old, _fake(old))


def _is_in_place_when_fused(paths: list[list[fx.Node]], is_fused: Callable[[fx.Node], bool]) -> bool:
    first, *later = paths[0]
    if first.target in _IN_PLACE and first.target is not aten.copy.default:
        # It may write through one reshape, and its rule needs that one if it has several indices.
        indices: Any = first.args[1] if first.target is aten.index_put.default else []
        reshapes = [[], [aten.view.default]] if sum(x is not None for x in indices) < 2 else [[]]
        return len(paths) == 1 and [x.target for x in later] in reshapes and is_fused(first)
    nodes = set(itertools.chain(*paths))
    between = [x for path in paths[:-1] for x in readers_of(path[-1]) - nodes]
    return (
        all(map(_keeps_slices_whole, nodes))
        and all(is_view(x) or x.target is aten.full_like.default for x in between)
        and not _reads_another_part(first)
    )


def _reads_another_part(first: fx.Node) -> bool:
    """As `x[3] = x[4]` does, where a fusion would keep all of the old `x` until it has read that row."""
    target, changed = base_of(first.all_input_nodes[0]), _changed_by(first)

    def starts_elsewhere(view: fx.Node) -> bool:
        is_part = view is not target and isinstance(_fake(view), torch.Tensor) and base_of(view) is target
        return is_part and not statically_known_true(_fake(view).storage_offset() == changed.storage_offset())

    readers = readers_of(target)
    if not any(map(starts_elsewhere, readers)):
        return False
    computed = after_operands(
        first.all_input_nodes[1:], lambda x: [] if is_view(x) and x in readers else x.all_input_nodes
    )
    return any(map(starts_elsewhere, computed))


def _keeps_slices_whole(node: fx.Node) -> bool:
    if node.target is aten.slice_scatter.default:
        return node.args[5:] in ((), (1,))
    return node.target in (aten.unsqueeze.default, aten.copy.default)


def _can_overwrite(target: fx.Node, paths: list[list[fx.Node]], write: fx.Node) -> bool:
    """Whether each version is read for the last time before the next is made, and none is returned."""
    for old, path in zip([target, *(x[-1] for x in paths)], paths, strict=False):
        is_read_later = any(x > path[0] and not is_view(x) for x in readers_of(old) - {*path, write})
        if is_read_later or any(len(x.users) > 1 for x in path[:-1]):
            return False
    return not any(x.op == "output" for x in readers_of(paths[-1][-1]))


def _call_in_place(node: fx.Node, target: fx.Node) -> None:
    def apart(source: fx.Node) -> fx.Node:
        """The traced op reads all of its sources before it writes."""
        return add_call(node, aten.clone.default, source) if base_of(source) is target else source

    graph, (old, *sources) = node.graph, node.args
    with graph.inserting_before(node):
        if _is_scatter(node):
            op, sources = aten.copy_.default, sources[:1]
            old = graph.call_function(_VIEW_OF_SCATTER[node.target], (old, *node.args[2:]))
            old.meta = node.meta | {"val": _changed_by(node)}
        else:
            op = _IN_PLACE[node.target]
        call = graph.call_function(op, (old, *fx.map_arg(sources, apart)), node.kwargs)
        call.meta = node.meta | {"val": _changed_by(node)}


def _changed_by(node: fx.Node) -> Any:
    """The view of the old version that the node replaces."""
    old = node.all_input_nodes[0]
    return _apply(_VIEW_OF_SCATTER[node.target], old, *node.args[2:]) if _is_scatter(node) else _fake(old)


def _fake(node: fx.Node) -> Any:
    return node.meta.get("val")


def _apply(op: Any, *args: Any) -> Any:
    values: Any = fx.map_arg(args, _fake)
    mode = values[0].fake_mode
    # A slice at an index from data gets a symbol for its offset, which nothing here reads.
    with mode, mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else contextlib.nullcontext():
        return op(*values)
