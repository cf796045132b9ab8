"""Keeps attention fused where a model spells out what the fused step does itself.

While it is traced, a `transformers` model builds its causal mask from `arange`, and repeats each key head for
the query heads that share it. A mask that depends on no argument is computed here once, and looked at.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from meshfuse.torch.compiler.graph.origin import place_of
from meshfuse.torch.compiler.graph.traversal import after_operands
from meshfuse.torch.distribution import whole_ops

aten = torch.ops.aten


def _once(x: torch.Tensor) -> torch.Tensor:
    """Without the copies that a broadcast makes."""
    return x[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in x.stride())]


def _evaluate(nodes: list[fx.Node], constants: Mapping[fx.Node, torch.Tensor]) -> torch.Tensor:
    """The last node, on the host. Where all rows of a batch are equal, one is held and computed with."""
    values: dict[fx.Node, Any] = {}
    for node in nodes:
        if node in constants:
            values[node] = constants[node].cpu()
            continue
        op: Any = node.target
        args: Any = fx.map_arg(node.args, values.__getitem__)
        kwargs = {
            **fx.map_arg(node.kwargs, values.__getitem__),
            **({"device": "cpu"} if "device" in node.kwargs else {}),
        }
        if torch.Tag.pointwise in getattr(op, "tags", ()) or op is aten._to_copy.default:
            operands = (_once(x) if isinstance(x, torch.Tensor) else x for x in args)
            value = op(*operands, **kwargs).expand(node.meta["val"].shape)
        else:
            value = (aten.reshape if op is aten.view.default else op)(*args, **kwargs)
        if isinstance(value, torch.Tensor) and value.ndim > 1 and value.stride(0) != 0:
            first = value[:1].expand_as(value)
            value = first if torch.equal(value, first) else value
        values[node] = value
    return _once(values[nodes[-1]])


def _pattern(mask: torch.Tensor, queries: int, keys: int) -> str | None:
    """Either "full" or "causal", if it is one of them."""
    visible = mask
    if mask.is_floating_point():
        visible = mask == 0
        if not (visible | (mask <= torch.finfo(mask.dtype).min)).all():
            return None
    if visible.all():
        return "full"
    return (
        "causal"
        if (visible == torch.ones(queries, keys, dtype=torch.bool, device="cpu").tril()).all()
        else None
    )


def _shape(node: fx.Node) -> tuple[int, ...]:
    return tuple(node.meta["val"].shape)


def _before_repeat(heads: fx.Node) -> fx.Node:
    """`k` for `k[:, :, None].expand(b, h, r, n, d).reshape(b, h * r, n, d)`, and else the node itself."""
    copies = heads
    while copies.target in (aten.view.default, aten.clone.default):
        copies = copies.all_input_nodes[0]
    if copies.target is not aten.expand.default or len(_shape(copies)) != 5:
        return heads
    b, h, r, n, d = _shape(copies)
    source = copies.all_input_nodes[0]
    # None of these reorders, so each has the elements of `k` if it has as many.
    while source.target in (aten.slice.Tensor, aten.alias.default, aten.unsqueeze.default):
        source = source.all_input_nodes[0]
        if _shape(source) != (b, h, 1, n, d):
            break
    fits = _shape(copies.all_input_nodes[0]) == (b, h, 1, n, d) and _shape(heads) == (b, h * r, n, d)
    return source if fits and _shape(source) == (b, h, n, d) else heads


def simplify_attention(graph: fx.Graph, constants: Mapping[fx.Node, torch.Tensor]) -> set[fx.Node]:
    """`constants` has the inputs whose values may be relied on. Returns those that were."""
    relied_on: set[fx.Node] = set()
    patterns: dict[tuple[fx.Node, int, int], str | None] = {}  # the layers of a model share their mask
    spelled_out = []
    for node in graph.find_nodes(op="call_function", target=whole_ops.attention):
        q, k, v, mask, dropout, causal, scale, grouped = node.args
        if mask is not None:
            key = mask, q.meta["val"].shape[-2], k.meta["val"].shape[-2]
            if key not in patterns:
                needed = after_operands([mask], lambda x: x.all_input_nodes)
                inputs = {x for x in needed if x.op != "call_function"}
                is_known = inputs <= constants.keys() and not any(
                    getattr(x.target, "namespace", None) == whole_ops.rand.namespace for x in needed
                )
                patterns[key] = _pattern(_evaluate(needed, constants), *key[1:]) if is_known else None
                relied_on |= inputs if patterns[key] else set()
            if patterns[key]:
                mask, causal = None, causal or patterns[key] == "causal"
        if mask is None and dropout == 0:
            k, v = _before_repeat(k), _before_repeat(v)
        else:
            spelled_out.append(node)
        node.args = q, k, v, mask, dropout, causal, scale, grouped
    if spelled_out:
        warnings.warn(
            f"the attention{place_of(spelled_out[0])} has dropout, or a mask that is not known to be "
            "causal, so it runs as matmuls and a softmax that store their scores",
            stacklevel=1,
        )
    return relied_on
