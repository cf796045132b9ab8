"""PyTorch's symbolic sizes, as arithmetic on numbers that a graph is called with."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod

import meshfuse as mf
from meshfuse.torch.compiler.rules import UnsupportedError


@dataclass(frozen=True)
class Source:
    placeholder: fx.Node
    dim: int | None  # None where the placeholder is the size itself


def expression_of(size: int | torch.SymInt) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def check_64_bits(*numbers: object) -> None:
    """Python's integers have no limit. The lowest of 64 bits is refused too, since it has no negative."""
    for x in numbers:
        if isinstance(x, int) and abs(x) >= 2**63:
            raise UnsupportedError("a number is past 64 bits")


class Symbols:
    """Where a graph's arguments hold each of its symbols."""

    def __init__(self, graph: fx.Graph) -> None:
        self.sources: dict[sympy.Symbol, Source] = {}
        self.examples: dict[sympy.Symbol, int] = {}  # the values while tracing
        for node in graph.find_nodes(op="placeholder"):
            value = node.meta.get("val")
            is_dense = isinstance(value, torch.Tensor) and not value.is_nested
            for dim, size in enumerate(value.shape) if is_dense else [(None, value)]:
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and size.node.hint is not None:
                    self.sources.setdefault(size.node.expr, Source(node, dim))
                    self.examples[size.node.expr] = int(size.node.hint)

    def can_compute(self, expression: sympy.Expr) -> bool:
        """False for a size that depends on data, or needs more than integer arithmetic."""
        if expression.is_Atom:
            return abs(int(expression)) < 2**63 if expression.is_Integer else expression in self.sources
        if expression.is_Pow:
            return bool(
                expression.exp.is_Integer and expression.exp > 0 and self.can_compute(expression.base)
            )
        return all(map(self.can_compute, expression.args)) and isinstance(expression, tuple(_OPERATORS))


def _extremum(
    of_sizes: Callable[[Any, Any], Any], of_numbers: Callable[[Any, Any], Any]
) -> Callable[[Any, Any], Any]:
    def apply(a: Any, b: Any) -> Any:
        proxies = [x for x in (a, b) if isinstance(x, fx.Proxy)]
        if proxies:
            return proxies[0].tracer.create_proxy("call_function", of_numbers, (a, b), {})
        return of_numbers(a, b) if isinstance(a, int) and isinstance(b, int) else of_sizes(a, b)

    return apply


_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    FloorDiv: operator.floordiv,
    Mod: operator.mod,
    PythonMod: operator.mod,
    Max: _extremum(mf.larger, max),
    Min: _extremum(mf.smaller, min),
}


def compute(expression: sympy.Expr, value_of: Callable[[sympy.Symbol], Any]) -> Any:
    """A constant, or what `value_of` gives: an int, a meshfuse Size or a proxy of a graph's node."""
    if expression.is_Atom:
        return int(expression) if expression.is_Integer else value_of(expression)
    if expression.is_Pow:
        return functools.reduce(operator.mul, [compute(expression.base, value_of)] * int(expression.exp))
    combine = next(function for kind, function in _OPERATORS.items() if isinstance(expression, kind))
    return functools.reduce(combine, (compute(term, value_of) for term in expression.args))
