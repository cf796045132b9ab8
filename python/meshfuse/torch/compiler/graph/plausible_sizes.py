"""Example values for sizes that depend on data.

A fusion is built for example sizes, and then serves others too. Tracing gives no example of a size that
depends on data, only conditions on it. `a, b = x.split(counts.tolist())`, for 6 rows, gives

    0 <= u0 <= 6,  0 <= u1 <= 6,  u0 + u1 == 6

All such symbols start at one value, and each equation then settles one of them. A start of 6 or more leads to
u0, u1 = 0, 6. The start 4 leads to 2, 4, which is better: it has no empty dim, so it is the usual case.
"""

from collections.abc import Iterable, Mapping

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv

# Most divide by many numbers, for conditions such as that of `x.view(-1, 8)`.
_STARTS = (96, 1024, 48, 24, 16, 12, 8, 6, 4, 3, 2, 1, 0)


def plausible_values(
    symbols: Iterable[sympy.Symbol], known: Mapping[sympy.Symbol, int], shape_env: ShapeEnv
) -> dict[sympy.Symbol, int] | None:
    """Values that meet all the conditions beside the `known` ones of other symbols, if any are found."""
    asserted = [x.expr for group in shape_env.deferred_runtime_asserts.values() for x in group]
    given = {symbol: sympy.Integer(value) for symbol, value in known.items()}
    conditions = [shape_env.replace(x).xreplace(given) for x in asserted]
    unknown = set(symbols).union(*(x.free_symbols for x in conditions))
    ranges = {symbol: shape_env.var_to_range[symbol] for symbol in unknown}
    valid = []
    for start in _STARTS:
        values = {
            x: min(max(sympy.Integer(start), bounds.lower), bounds.upper) for x, bounds in ranges.items()
        }
        _settle_equations(conditions, values)
        in_range = all(x.is_Integer and x in ranges[symbol] for symbol, x in values.items())
        if in_range and all(x.xreplace(values) == sympy.true for x in conditions):
            valid.append({symbol: int(x) for symbol, x in values.items()})
            if min(values.values()) >= 2:
                break
    return max(valid, key=lambda values: sum(n >= 2 for n in values.values()), default=None)


def _settle_equations(conditions: list[sympy.Basic], values: dict[sympy.Symbol, sympy.Expr]) -> None:
    """Solves each for a symbol that it is linear in, and that no earlier one has."""
    taken: set[sympy.Symbol] = set()
    for equation in (x for x in conditions if isinstance(x, sympy.Eq)):
        difference = sympy.expand(equation.lhs - equation.rhs)
        for symbol in sorted(difference.free_symbols - taken, key=str):
            slope = difference.coeff(symbol)
            if slope.is_Integer and slope != 0:
                values[symbol] -= difference.xreplace(values) / slope
                break
        taken |= difference.free_symbols
