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
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils._pytree import tree_leaves

from meshfuse.torch.compiler.graph.effects import base_of, is_view, plain_writes, readers_of, views_to

aten = torch.ops.aten

# Each has the view of its first operand that it replaces, which takes the same further arguments.
_VIEW_OF_SCATTER: dict[Any, Any] = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
}
_RESHAPES = (aten.view.default, aten.permute.default, aten.squeeze.dims, aten.unsqueeze.default)
_IN_PLACE = {
    getattr(getattr(aten, name), overload): getattr(getattr(aten, f"{name}_"), overload)
    for name in """
        addmm baddbmm copy index_add index_copy index_fill index_put index_reduce scatter scatter_add
        scatter_reduce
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
            _call_in_place(path[0])
            path[-1].replace_all_uses_with(target)
            for node in reversed(path):
                graph.erase_node(node)


def _paths_between(target: fx.Node, version: fx.Node | None) -> list[list[fx.Node]]:
    """Of the updates that make `version` of the input, from the oldest. Empty if it is made otherwise."""
    paths = []
    while version is not target:
        update = _update_of(version) if version and _are_one_place(_fake(version), _fake(target)) else None
        if update is None or not _are_one_place(update.place, _fake(target)):
            return []
        if update.path[0].target is aten.copy.default and not any(map(_is_scatter, update.path)):
            return []  # it replaces every element
        paths.append(update.path)
        version = next((x for x in views_to(update.old) if _are_one_place(_fake(x), _fake(target))), None)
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
    replaced = _apply(_VIEW_OF_SCATTER[node.target], old, *node.args[2:])
    if inner and base_of(inner.old) is base_of(old) and _are_one_place(inner.place, replaced):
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
    return all(map(_keeps_slices_whole, nodes)) and all(
        is_view(x) or x in nodes or x.target is aten.full_like.default
        for path in paths[:-1]
        for x in readers_of(path[-1])
    )


def _keeps_slices_whole(node: fx.Node) -> bool:
    if node.target is aten.slice_scatter.default:
        return node.args[5:] in ((), (1,))
    return node.target in (aten.unsqueeze.default, aten.copy.default)


def _can_overwrite(target: fx.Node, paths: list[list[fx.Node]], write: fx.Node) -> bool:
    """Whether each version is read for the last time before the next is made, and none is returned."""
    for old, path in zip([target, *(x[-1] for x in paths)], paths, strict=False):
        first = path[0]
        sources = [x for x in tree_leaves(first.args[1:]) if isinstance(x, fx.Node)]
        if (
            any(len(x.users) > 1 for x in path[:-1])
            or any(base_of(x) is base_of(old) for x in sources)
            or any(x > first and not is_view(x) for x in readers_of(old) - {*path, write})
        ):
            return False
    return not any(x.op == "output" for x in readers_of(paths[-1][-1]))


def _call_in_place(node: fx.Node) -> None:
    graph = node.graph
    with graph.inserting_before(node):
        if node.target in _IN_PLACE:
            graph.call_function(_IN_PLACE[node.target], node.args, node.kwargs).meta = dict(node.meta)
            return
        op, args = _VIEW_OF_SCATTER[node.target], (node.args[0], *node.args[2:])
        view = graph.call_function(op, args)
        view.meta = node.meta | {"val": _apply(op, *args)}
        graph.call_function(aten.copy_.default, (view, node.args[1])).meta = dict(view.meta)


def _fake(node: fx.Node) -> Any:
    return node.meta.get("val")


def _apply(op: Any, *args: Any) -> Any:
    values: Any = fx.map_arg(args, _fake)
    mode = values[0].fake_mode
    # A slice at an index from data gets a symbol for its offset, which nothing here reads.
    with mode, mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else contextlib.nullcontext():
        return op(*values)


def _are_one_place(x: Any, y: torch.Tensor) -> bool:
    """Whether the two have their elements at the same offsets."""
    if not isinstance(x, torch.Tensor) or (x.dtype, x.device, x.ndim) != (y.dtype, y.device, y.ndim):
        return False
    dims = [dim for dim in range(x.ndim) if not statically_known_true(x.shape[dim] == 1)]
    first, second = ((*z.shape, *map(z.stride, dims), z.storage_offset()) for z in (x, y))
    return statically_known_true(sym_eq(first, second))
