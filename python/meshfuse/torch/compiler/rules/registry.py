"""A rule takes the Result that PyTorch expects, then the op's own arguments as meshfuse values."""

import enum
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

import meshfuse as mf
from meshfuse.torch.compiler.rules.rounding import FP8, cast_as_pytorch

Extent = mf.Size | int
Operand = mf.Tensor | float
Build = Callable[..., mf.Tensor | Sequence[mf.Tensor]]
AnyBuild = TypeVar("AnyBuild", bound=Build)


class UnsupportedError(Exception):
    """Leaves an op to PyTorch. The message is the reason that reports give."""


class Kind(enum.Enum):
    COMPUTE = enum.auto()
    VIEW = enum.auto()  # in PyTorch, the result aliases the operand
    FACTORY = enum.auto()  # no tensor is read, so tensor arguments are None


@dataclass(frozen=True)
class Result:
    """Of the op's first result. What a rule returns is cast to the expected dtype."""

    fusion: mf.Fusion
    device: torch.device
    dtype: mf.DType
    shape: list[mf.Size]
    ranks: mf.MeshAxis | None = None  # of a collective's process group

    def tensor(self, x: Operand) -> mf.Tensor:
        return x if isinstance(x, mf.Tensor) else self.fusion.number(x)

    def cast(self, x: mf.Tensor) -> mf.Tensor:
        return cast_as_pytorch(x, self.dtype, self.device)

    def element(self, value: Operand) -> Operand:
        """A number to fill elements of this result with."""
        return self.cast(self.tensor(value)) if self.dtype in FP8 else value

    def refuse_fp8(self) -> None:
        if self.dtype in FP8:
            raise UnsupportedError("PyTorch rounds a sum in fp8 at each step")

    def wide(self, x: Operand) -> mf.Tensor:
        """`x` in the type that PyTorch computes this result in, for a rule of several steps."""
        narrow = mf.is_floating(self.dtype) and mf.size_of(self.dtype) < 4
        return mf.cast(self.tensor(x), mf.DType.F32 if narrow else self.dtype)


@dataclass(frozen=True)
class Rule:
    build: Build
    kind: Kind


RULES: dict[Any, Rule] = {}


def rule(*ops: Any, kind: Kind = Kind.COMPUTE) -> Callable[[AnyBuild], AnyBuild]:
    def register(build: AnyBuild) -> AnyBuild:
        RULES.update(dict.fromkeys(ops, Rule(build, kind)))
        return build

    return register


def is_float(x: object) -> bool:
    return mf.is_floating(x.dtype) if isinstance(x, mf.Tensor) else isinstance(x, float)


def element_count(shape: Sequence[Extent]) -> mf.Size:
    return functools.reduce(operator.mul, shape, mf.Size(1))


def constant(extent: Extent, what: str) -> int:
    value = extent.constant if isinstance(extent, mf.Size) else extent
    if value is None:
        raise UnsupportedError(f"the {what} is symbolic")
    return value
