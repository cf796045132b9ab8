"""Runs an ATen graph op by op, and follows each NaN from where it began.

The first NaN to appear is often harmless. With `x = [-1, 4]`,

    a = log(x)                    # [nan, 1.4]
    b = sqrt(-x)                  # [1, nan]
    y = where(x > 0, a + b, 0)    # [0, nan]

it is `sqrt` that spoils `y`, though `log` came first and both reach the sum. So each tensor has a mask for
each *cause*, an op or an input, of the NaNs in it. No op needs a rule for those: it is tried with only one
cause's NaNs left in its operands, and whichever NaNs it then gives are that cause's. What it gives with none
left is its own.
"""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeGuard, TypeVar

import torch
import torch.distributed as dist
from torch import fx
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from meshfuse.torch.compiler.collectives.ranks import group_name_of, group_named
from meshfuse.torch.compiler.graph.origin import name_of, origin_of

T = TypeVar("T")


@dataclass(frozen=True, order=True)
class Cause:
    position: int  # in the graph
    text: str


def can_hold_nans(x: object) -> TypeGuard[torch.Tensor]:
    is_dense = isinstance(x, torch.Tensor) and x.layout == torch.strided
    return is_dense and isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())


def from_all_ranks(items: list[T], group_names: Iterable[str]) -> list[T]:
    """One group after another, so that on a mesh each rank hears from all."""
    for group in map(group_named, group_names):
        lists: list[Any] = [[]] * group.size()
        dist.all_gather_object(lists, items, group)
        items = list(dict.fromkeys(item for listed in lists for item in listed))
    return items


class NanTrace(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self._positions = {node: i for i, node in enumerate(module.graph.nodes)}
        self._masks = WeakIdKeyDictionary()  # by tensor, then by cause

    def causes_of(self, x: torch.Tensor, elements: torch.Tensor) -> list[Cause]:
        return [cause for cause, mask in self._masks.get(x, {}).items() if (mask & elements).any()]

    def run_node(self, n: fx.Node) -> Any:
        if n.op == "output" or n.target is operator.getitem:
            return super().run_node(n)
        operands = self.fetch_args_kwargs_from_env(n)
        given = sorted({cause for x in _tensors_in(operands) for cause in self._masks.get(x, ())})
        trials = {}
        if given and _can_try(n.target):
            trials = {cause: self._try(n.target, operands, cause) for cause in [None, *given]}
        result = super().run_node(n)
        if group := group_name_of(n):
            pytree.tree_map_only(torch.Tensor, torch.ops._c10d_functional.wait_tensor, result)
            given = from_all_ranks(given, [group])

        for i, x in enumerate(_tensors_in(result)):
            nans = x.isnan()
            if trials:
                own = nans & trials[None][i]
                masks = {cause: nans & trials[cause][i] & ~own for cause in given}
                # A NaN may need several causes at once, as one of `fmax` does.
                masks[given[0]] |= nans & ~own & ~torch.stack(list(masks.values())).any(0)
            else:
                own = torch.zeros_like(nans) if given else nans
                masks = dict.fromkeys(given, nans)
            if own.any():
                masks[Cause(self._positions[n], _blame(n, operands))] = own
            self._masks[x] = {cause: mask for cause, mask in masks.items() if mask.any()}
        return result

    def _try(self, op: Any, operands: Any, kept: Cause | None) -> list[torch.Tensor]:
        """Where the op's results are NaN, if its operands have ones in place of the NaNs of other causes."""

        def cleaned(x: torch.Tensor) -> torch.Tensor:
            # A view that suits the tensor's own strides also suits row-major ones.
            copy = x.clone(memory_format=torch.contiguous_format if op.is_view else torch.preserve_format)
            if masks := self._masks.get(x):
                copy[x.isnan() & ~masks[kept] if kept in masks else x.isnan()] = 1
            return copy

        args, kwargs = pytree.tree_map_only(torch.Tensor, cleaned, operands)
        return [x.isnan() for x in _tensors_in(op(*args, **kwargs))]


def _tensors_in(values: Any) -> list[torch.Tensor]:
    return list(filter(can_hold_nans, pytree.tree_leaves(values)))


def _can_try(op: Any) -> bool:
    """Whether it gives the same again for copies of its operands. If not, it passes on all their causes."""
    return (
        isinstance(op, torch._ops.OpOverload)
        and op.namespace in ("aten", "prims")
        and torch.Tag.nondeterministic_seeded not in op.tags
        and torch.Tag.dynamic_output_shape not in op.tags
        and "as_strided" not in op.name()
    )


def _blame(node: fx.Node, operands: Any) -> str:
    rank = f" on rank {dist.get_rank()}" if dist.is_available() and dist.is_initialized() else ""
    origin = origin_of(node)
    if node.op == "placeholder":
        return f"{origin} already held a NaN{rank}"
    if node.op == "get_attr":
        return f"a constant tensor holds a NaN: {origin}"
    op = name_of(node.target)
    lines = [f"{origin} made a NaN{rank}" + ("" if origin.startswith(f"{op} ") else f", in its {op}")]
    lines += [f"  operand {i}: {_summary(x)}" for i, x in enumerate(operands[0]) if can_hold_nans(x)]
    return "\n".join(lines)


def _summary(x: torch.Tensor) -> str:
    text = f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
    if x.is_complex() or x.isnan().all():
        return text
    numbers = x.double() if x.dtype == torch.float64 else x.float()
    low, high = numbers[~numbers.isnan()].aminmax()
    return f"{text} from {low:g} to {high:g}"
