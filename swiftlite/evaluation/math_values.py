"""A second opinion on answers that math-verify calls equal, from their values. Only the judge's process imports it.

math-verify rounds to a fixed number of places, so all small numbers are equal to it, and so are some equations.
"""

from typing import Any

import sympy
from sympy.core.relational import Relational

_DIGITS = 50
_EXACT, _ROUNDED = 1e-40, 1e-4  # relative gaps: between exact values, and where one is written as a decimal


def differ(one: Any, other: Any) -> bool:
    """False where the values do not tell."""
    try:
        return _differ(one, other)
    except Exception:  # SymPy has no one error for what it cannot evaluate
        return False


def _differ(one: Any, other: Any) -> bool:
    if isinstance(one, Relational) and isinstance(other, Relational):
        return _roots_differ(one.lhs - one.rhs, other.lhs - other.rhs)
    one, other = (each.rhs if isinstance(each, sympy.Eq) else each for each in (one, other))
    if (ones := _members(one)) and (others := _members(other)):
        return _sets_differ(ones, others)
    if one.free_symbols != other.free_symbols or one.has(sympy.UnevaluatedExpr) != other.has(sympy.UnevaluatedExpr):
        return False  # words in another case, or a percentage, which may stand for its number
    point = _point(one.free_symbols)
    first, second = (each.doit().subs(point).evalf(_DIGITS) for each in (one, other))
    tolerance = _ROUNDED if one.has(sympy.Float) or other.has(sympy.Float) else _EXACT
    if not all(value.is_zero or all(part.is_comparable for part in value.as_real_imag()) for value in (first, second)):
        return False
    if _is_zero(one, first) and _is_zero(other, second):
        return False
    return bool(abs(first - second) > tolerance * max(abs(first), abs(second)))


def _is_zero(expression: Any, value: Any) -> bool:
    """Terms that cancel leave noise, which changes with the precision."""
    finer = expression.doit().subs(_point(expression.free_symbols)).evalf(4 * _DIGITS, maxn=8 * _DIGITS)
    return bool(abs(finer) <= abs(value) / 2)


def _members(value: Any) -> list[Any]:
    if isinstance(value, sympy.Interval):
        return [value.start, value.end]
    if isinstance(value, sympy.MatrixBase):
        return list(value)
    return list(value.args) if isinstance(value, sympy.FiniteSet | sympy.Tuple | sympy.Union | sympy.And) else []


def _sets_differ(ones: list[Any], others: list[Any]) -> bool:
    pairs = ((ones, others), (others, ones))
    return any(all(differ(member, rival) for rival in rivals) for members, rivals in pairs for member in members)


def _roots_differ(one: Any, other: Any) -> bool:
    """In one unknown, with the others fixed."""
    unknown, *rest = sorted(one.free_symbols | other.free_symbols, key=str)
    free = sympy.Dummy()  # unlike a real one, it has roots wherever the others are fixed
    ones, others = (sympy.solve(each.doit().subs(_point(rest) | {unknown: free}), free) for each in (one, other))
    return _sets_differ(ones, others)


def _point(symbols: Any) -> dict[Any, Any]:
    return {symbol: sympy.Rational(13 + 6 * index, 17) for index, symbol in enumerate(sorted(symbols, key=str))}
