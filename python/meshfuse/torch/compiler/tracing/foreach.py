"""`_foreach_` ops, as one op for each tensor of their lists. Independent kernels share a launch later."""

import functools
from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten


def _norm(x: torch.Tensor, ord: float = 2, dtype: torch.dtype | None = None) -> torch.Tensor:
    norm: torch.Tensor = torch.linalg.vector_norm(x, ord, dtype=dtype)
    return norm


def _add_scaled(combine: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> Callable[..., torch.Tensor]:
    def apply(x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, value: Any = 1) -> torch.Tensor:
        dtype = functools.reduce(torch.promote_types, [x.dtype, a.dtype, b.dtype])
        wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        total: torch.Tensor = x.to(wide) + value * combine(a.to(wide), b.to(wide))
        return total.to(dtype)

    return apply


# Where the op for one tensor has another name, or takes fewer kinds of arguments.
_FOR_ONE: dict[str, Callable[..., torch.Tensor]] = {
    "addcdiv": _add_scaled(torch.div),
    "addcmul": _add_scaled(torch.mul),
    "copy": aten.copy,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": _norm,
    "zero": torch.zeros_like,
}
_SAME_NAME = """
    abs acos add asin atan ceil clamp_max clamp_min clone cos cosh div erf erfc exp expm1 floor frac lerp
    lgamma log log10 log1p log2 max mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh
    trunc
""".split()  # noqa: SIM905


def _for_each(op: Any, function: Callable[..., torch.Tensor]) -> Callable[..., list[torch.Tensor]]:
    # `addcmul` and `addcdiv` may be given their list of factors as one tensor.
    listed = [isinstance(x.type, torch.ListType) or x.name == "scalars" for x in op._schema.arguments]

    def decomposition(*args: Any, **kwargs: Any) -> list[torch.Tensor]:
        count = len(args[listed.index(True)])
        return [
            function(*(x[i] if is_list else x for x, is_list in zip(args, listed, strict=False)), **kwargs)
            for i in range(count)
        ]

    return decomposition


def foreach_decompositions() -> dict[Any, Callable[..., Any]]:
    table = {}
    for name, function in (_FOR_ONE | {name: getattr(torch, name) for name in _SAME_NAME}).items():
        packet = getattr(aten, f"_foreach_{name}", None)  # releases of PyTorch differ in which they have
        for overload in packet.overloads() if packet else []:
            op = getattr(packet, overload)
            if not op._schema.is_mutable:
                table[op] = _for_each(op, function)
    return table
