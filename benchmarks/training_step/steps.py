"""What is counted of a compiled graph, by the same rules for both compilers."""

import enum
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import sympy
import torch


class Kind(enum.StrEnum):
    KERNEL = "kernel"  # generated
    LIBRARY = "library"  # a matmul or attention
    EAGER = "eager"  # any other op of PyTorch's, or a copy
    COLLECTIVE = "collective"


@dataclass(frozen=True)
class Step:
    """One launch. It reads or writes each element of a tensor at most once, as if caches were perfect."""

    kind: Kind
    name: str
    read: int
    written: int


@dataclass(frozen=True)
class Sizes:
    """Gives every size that depends on data one value."""

    from_data: int

    def __call__(self, size: int | torch.SymInt | sympy.Expr) -> int:
        expression = sympy.sympify(size.node.expr if isinstance(size, torch.SymInt) else size)
        return int(expression.subs(dict.fromkeys(expression.free_symbols, self.from_data)))

    def bytes_of(self, shape: Iterable[Any], strides: Iterable[Any], dtype: torch.dtype) -> int:
        """A dim that is broadcast counts once."""
        stored = [self(n) for n, stride in zip(shape, strides, strict=True) if self(stride) != 0]
        return math.prod(stored) * dtype.itemsize


def kind_of_op(name: str) -> Kind | None:
    """Nothing for an op that launches nothing."""
    if any(word in name for word in ("wait_tensor", "empty", "_assert_scalar", "sym_")):
        return None
    if "c10d" in name:
        return Kind.COLLECTIVE
    return Kind.LIBRARY if "mm" in name or "attention" in name else Kind.EAGER
