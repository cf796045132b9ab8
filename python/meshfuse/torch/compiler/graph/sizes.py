"""PyTorch's symbolic sizes, as arithmetic on numbers that a graph is called with or finds in its data."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod

import meshfuse as mf
from meshfuse.torch.compiler.graph.nodes import is_strided
from meshfuse.torch.compiler.graph.plausible_sizes import plausible_values
from meshfuse.torch.compiler.rules import UnsupportedError

UNKNOWN_SIZE = "a size depends on data, or on more than integer arithmetic"


@dataclass(frozen=True)
class Source:
    node: fx.Node
    dim: int | None  # None where the node is the size itself


def expression_of(size: int | torch.SymInt) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def check_64_bits(*numbers: object) -> None:
    """Python's integers have no limit. The lowest of 64 bits is refused too, since it has no negative."""
    for x in numbers:
        if isinstance(x, int) and abs(x) >= 2**63:
            raise UnsupportedError("a number is past 64 bits")


class Symbols:
    """Where a graph holds each symbol: in an argument, or in the result of an op such as `nonzero`."""

    def __init__(self, graph: fx.Graph) -> None:
        self.sources: dict[sympy.Symbol, Source] = {}
        self.examples: dict[sympy.Symbol, int] = {}  # the values while tracing, or ones that data could give
        self.makers: set[fx.Node] = set()  # the ops that find a symbol in data
        from_data: dict[sympy.Symbol, Source] = {}
        seen: set[sympy.Symbol] = set()
        shape_env = None
        for node in graph.nodes:
            value = node.meta.get("val")
            new = _symbols_from_data(value) - seen
            seen |= new
            if new and node.op != "placeholder":
                self.makers.add(node)
            for dim, size in _bare_symbols(value):
                symbol, shape_env = size.node.expr, size.node.shape_env
                if node.op == "placeholder" and symbol not in seen and size.node.hint is not None:
                    self.sources.setdefault(symbol, Source(node, dim))
                    self.examples[symbol] = int(size.node.hint)
                elif symbol in new or (symbol in seen and self._is_known_at_once(node)):
                    from_data.setdefault(symbol, Source(node, dim))
        if shape_env and from_data and (examples := plausible_values(from_data, self.examples, shape_env)):
            self.sources |= from_data
            self.examples |= examples

    @property
    def finds_sizes_in_data(self) -> bool:
        """Whether some symbol is known only once an op of the graph has run."""
        return any(source.node.op != "placeholder" for source in self.sources.values())

    def _is_known_at_once(self, node: fx.Node) -> bool:
        """Whether it is an argument or one of a maker's results, which no reader of its symbols precedes."""
        is_item = node.target is operator.getitem and node.args[0] in self.makers
        return is_item or node.op == "placeholder"

    def can_compute(self, expression: sympy.Expr) -> bool:
        """False for a size that no node holds, or that needs more than integer arithmetic."""
        if expression.is_Atom:
            return abs(int(expression)) < 2**63 if expression.is_Integer else expression in self.sources
        if expression.is_Pow:
            return bool(
                expression.exp.is_Integer and expression.exp > 0 and self.can_compute(expression.base)
            )
        return all(map(self.can_compute, expression.args)) and isinstance(expression, tuple(_OPERATORS))


def extents_from_data(node: fx.Node) -> set[sympy.Symbol]:
    """The symbols in the shapes of the node's results that depend on data."""
    value = node.meta.get("val")
    if _is_static(value):
        return set()
    return _symbols_from_data([list(x.shape) for x in tree_leaves(value) if is_strided(x)])


def _is_static(value: Any) -> bool:
    """Most nodes are, and to search them for symbols is a large part of making the fusions."""
    return isinstance(value, torch.Tensor) and not value._has_symbolic_sizes_strides


def _symbols_from_data(value: Any) -> set[sympy.Symbol]:
    if _is_static(value):
        return set()
    values = [x for x in tree_leaves(value) if isinstance(x, torch.SymInt) or is_strided(x)]
    return set(free_unbacked_symbols(values))


def _bare_symbols(value: Any) -> list[tuple[int | None, torch.SymInt]]:
    sizes = enumerate(value.shape) if is_strided(value) else [(None, value)]
    return [(dim, n) for dim, n in sizes if isinstance(n, torch.SymInt) and n.node.expr.is_Symbol]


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
