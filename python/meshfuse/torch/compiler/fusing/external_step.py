"""One of PyTorch's ops as a step in the middle of a fusion.

The op must see the strides that it was traced with: some kernels refuse others, and its results' strides
follow from them. So operands cross as flat memory, and the step views them again. For

    q = qkv.view(2, 5, 3, 8)[:, :, 0]        # qkv is [10, 24]

the operand is the 240 elements of `qkv`, and the op gets `as_strided([2, 5, 8], [120, 24, 1])` of those.
"""

import functools
import itertools
import string
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import fx
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx.experimental.symbolic_shapes import statically_known_true

import meshfuse as mf
from meshfuse.torch.compiler.graph.effects import is_attention_without_dropout
from meshfuse.torch.compiler.graph.nodes import arguments_of, used_results
from meshfuse.torch.compiler.passes.attention import SEED_NAMES
from meshfuse.torch.compiler.rules import UnsupportedError
from meshfuse.torch.compiler.rules.registry import element_count
from meshfuse.torch.external import pytorch_op
from meshfuse.torch.tensors import dtype_of, reinterpret

if TYPE_CHECKING:
    from meshfuse.torch.compiler.fusing.translation import Translation


# In a step's arguments, each of these stands for something that is made of its operands at each call.


@dataclass(frozen=True)
class _Operand:
    position: int

    def __call__(self, operands: Sequence[Any]) -> Any:
        return operands[self.position]


@dataclass(frozen=True)
class _View:
    memory: _Operand
    layout: tuple[int | _Operand, ...]  # the offset, the shape and the strides

    def __call__(self, operands: Sequence[Any]) -> Any:
        layout = self._fixed_layout or _split([_fill(n, operands) for n in self.layout])
        return reinterpret(operands[self.memory.position].contiguous(), *layout)

    @functools.cached_property
    def _fixed_layout(self) -> tuple[Any, ...] | None:
        return None if _varies(self.layout) else _split(self.layout)


@dataclass(frozen=True)
class _Unread:
    """A tensor that the op must be given, and does not read."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def __call__(self, operands: Sequence[Any]) -> Any:
        return torch.empty(self.shape, dtype=self.dtype, device=self.device)


class ExternalStep:
    """Adds the step for `node` to a translation's fusion."""

    def __init__(self, node: fx.Node, translation: "Translation") -> None:
        op: Any = node.target
        self._translation = translation
        self._operands: list[mf.Tensor | mf.Size] = []
        unread = SEED_NAMES if is_attention_without_dropout(node) else ()
        given = arguments_of(node)
        # Numbers are declared last, since a step's first operand must be a tensor.
        first = next((x for x in node.all_input_nodes if isinstance(x.meta.get("val"), torch.Tensor)), None)
        if first is None:
            raise UnsupportedError("it reads no tensor")
        self._arguments: dict[fx.Node, Any] = {}
        self._argument(first)
        arguments = [
            fx.map_arg(x, _unread if name in unread else self._argument) for name, x in given.items()
        ]
        results = used_results(node)
        self._function = _Function(op, arguments, list(node.kwargs), list(results))

        types = [(dtype_of(x.dtype), translation.sizes(x.shape)) for x in results.values()]
        ranks = [x.rank if isinstance(x, mf.Tensor) else 0 for x in self._operands]
        rule, letters = _rule(ranks, [x.ndim for x in results.values()])
        step = pytorch_op(str(op), rule, self._function, types, whole=letters, strides=mf.ExternalStrides.Any)
        values = dict(zip(results, step(*self._operands), strict=True))
        for i, like in results.items():
            if like.ndim > 1:
                values[i].reorder(_memory_order(like)).set_allocation()
        self.results = values.get(None, values)

    def key(self) -> Hashable:
        """Equal for steps that do the same with the same operands."""
        return repr(self._function)

    def _argument(self, node: fx.Node) -> Any:
        if node not in self._arguments:
            self._arguments[node] = self._declare(node)
        return self._arguments[node]

    def _declare(self, node: fx.Node) -> _Operand | _View:
        translation = self._translation
        like = node.meta.get("val")
        if not isinstance(like, torch.Tensor):
            return self._add(translation.value(node))
        if like.device != translation.device:
            raise UnsupportedError("an operand is on another device")
        base = translation.base_of(node)
        if base.meta["val"].dtype != like.dtype:
            base = node
        whole = base.meta["val"]
        # Only a tensor from outside the fusion has gaps, so it already lies as it was traced.
        if not _is_dense(whole):
            return self._add(translation.value(node))
        flat = mf.permute(translation.value(base), _memory_order(whole))
        memory = self._add(mf.reshape(flat, [element_count(flat.shape)]))
        offset = like.storage_offset() - whole.storage_offset()
        layout = translation.sizes([offset, *like.shape, *like.stride()])
        return _View(memory, tuple(self._add(n) if n.constant is None else n.constant for n in layout))

    def _add(self, operand: mf.Tensor | mf.Size) -> _Operand:
        self._operands.append(operand)
        return _Operand(len(self._operands) - 1)


@dataclass(frozen=True)
class _Function:
    """What the step runs."""

    op: Any
    arguments: list[Any]
    keywords: list[str]  # of the last arguments
    used: list[int | None]  # the positions of the results

    def __call__(self, *operands: Any) -> list[torch.Tensor]:
        values = self.arguments.copy()
        for i, make in self._makers:
            values[i] = make(operands)
        positional = len(values) - len(self.keywords)
        results = self.op(*values[:positional], **dict(zip(self.keywords, values[positional:], strict=True)))
        return [results if i is None else results[i] for i in self.used]

    @functools.cached_property
    def _makers(self) -> list[tuple[int, Any]]:
        """Of the arguments that are not constants."""
        varying = [(i, x) for i, x in enumerate(self.arguments) if _varies(x)]
        return [(i, x if isinstance(x, _Made) else functools.partial(_fill, x)) for i, x in varying]


_Made = _Operand | _View | _Unread


def _varies(argument: Any) -> bool:
    return any(map(_varies, argument)) if isinstance(argument, list | tuple) else isinstance(argument, _Made)


def _fill(argument: Any, operands: Sequence[Any]) -> Any:
    if isinstance(argument, list | tuple):
        return [_fill(x, operands) for x in argument]
    return argument(operands) if isinstance(argument, _Made) else argument


def _split(layout: Sequence[Any]) -> tuple[Any, ...]:
    """Into the shape, the strides and the offset."""
    rank = len(layout) // 2
    return tuple(layout[1 : 1 + rank]), tuple(layout[1 + rank :]), layout[0]


def _unread(node: fx.Node) -> Any:
    like = node.meta["val"]
    return _Unread(tuple(like.shape), like.dtype, like.device)


def _is_dense(x: torch.Tensor) -> bool:
    return bool(is_non_overlapping_and_dense_or_false(x))


def _memory_order(x: torch.Tensor) -> list[int]:
    """The dims of a tensor without gaps, from the outermost to the innermost."""
    order = [dim for dim in range(x.ndim) if statically_known_true(x.shape[dim] == 1)]
    if statically_known_true(x.numel() == 0):
        return list(range(x.ndim))
    inner: list[int] = []
    # Where a dim may be empty, PyTorch's strides mostly count it as 1.
    stride: int | torch.SymInt = 1
    padded = stride
    while len(order) + len(inner) < x.ndim:
        left = [dim for dim in range(x.ndim) if dim not in order + inner]
        fits = (dim for dim in left for n in (stride, padded) if statically_known_true(x.stride(dim) == n))
        dim = next(fits, None)
        if dim is None:
            raise UnsupportedError("a tensor has gaps")
        inner.insert(0, dim)
        stride, padded = stride * x.shape[dim], padded * torch.sym_max(x.shape[dim], 1)
    return order + inner


def _rule(operand_ranks: list[int], result_ranks: list[int]) -> tuple[str, str]:
    """An einsum in which no two dims have the same letter, and its letters."""
    dims = sum(operand_ranks) + sum(result_ranks)
    if dims > len(string.ascii_letters):
        raise UnsupportedError("it has too many operands")
    unused = iter(string.ascii_letters)
    operands, results = (
        ",".join("".join(itertools.islice(unused, rank)) for rank in ranks)
        for ranks in (operand_ranks, result_ranks)
    )
    return f"{operands}->{results}", string.ascii_letters[:dims]
