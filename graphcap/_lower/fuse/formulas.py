"""Spells each pointwise op with the bits of torch's CUDA kernel. No spelling is used before a probe has confirmed it.

A formula takes the arguments of the op's schema, in order. Tensors and numbers arrive as expressions of the dtype in
which torch computes, so float32 for a half, and the result is converted to the output's dtype. Where torch's kernel
rounds to a half on the way, the formula asks for ``rounded``.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from graphcap._lower.fuse.expressions import (
    FLOATS,
    Expression,
    Term,
    equal,
    fma,
    number,
    require,
    step,
    where,
)

Formula = Callable[..., Expression]
Rounding = Callable[[Expression], Expression]


def library(name: str, *terms: Term) -> Expression:
    """Call a function of CUDA's library. It may end in a product that the compiler would join to a later sum.

    So the result is multiplied by a one that the compiler cannot see.
    """
    result = step(name, *terms)
    return result * number(1.0, result.dtype)


exp, expm1, log1p, tanh, erf = (functools.partial(library, name) for name in "exp expm1 log1p tanh erf".split())


def is_nan(x: Expression) -> Expression:
    return ~equal(x, x)


def _is_one(x: Term) -> bool:
    return x == 1 if not isinstance(x, Expression) else x.is_a_number and x.data == 1


def _add(a: Expression, b: Expression, alpha: Term = 1) -> Expression:
    return a + b if _is_one(alpha) else fma(alpha, b, a)


def _sub(a: Expression, b: Expression, alpha: Term = 1) -> Expression:
    return a - b if _is_one(alpha) else fma(-alpha, b, a)


def times_reciprocal(a: Expression, b: Expression) -> Expression:
    require(b.data)
    return a * number(1 / b.data, b.dtype)


def _div(a: Expression, b: Expression, rounding: str | None = None) -> Expression:
    require(rounding is None)
    return times_reciprocal(a, b) if b.is_a_number else a / b


def _extreme(name: str, a: Expression, b: Expression) -> Expression:
    if a.dtype not in FLOATS:
        return where(a < b if name == "fmax" else b < a, b, a)
    result = step(name, a, b)
    return where(is_nan(a), a, result if b.kind in ("number", "literal") else where(is_nan(b), b, result))


maximum, minimum = functools.partial(_extreme, "fmax"), functools.partial(_extreme, "fmin")


def _clamp(x: Expression, low: Expression | None, high: Expression | None = None) -> Expression:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _sign(x: Expression) -> Expression:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _pow(base: Expression, power: Expression, *, rounded: Rounding) -> Expression:
    forms: dict[float, Callable[[], Expression]] = {
        0: lambda: number(1, base.dtype),
        1: lambda: base,
        2: lambda: base * base,
        3: lambda: rounded(base * base) * base,
    }
    if base.dtype in FLOATS:
        forms |= {0.5: lambda: step("sqrt", base), -0.5: lambda: library("rsqrt", base), -1: lambda: 1 / base}
        forms[-2] = lambda: 1 / rounded(base * base)
    if power.is_a_number and power.data in forms:
        return forms[power.data]()
    require(base.dtype in FLOATS)
    return library("pow", rounded(base), rounded(power))


def _remainder(a: Expression, b: Expression, *, rounded: Rounding) -> Expression:
    require(a.dtype in FLOATS or (b.is_a_number and b.data > 0))
    rest = step("fmod" if a.dtype in FLOATS else "rest", rounded(a), b := rounded(b))
    return where(~equal(rest, 0) & ((b < 0) ^ (rest < 0)), rest + b, rest)


def _lerp(a: Expression, b: Expression, weight: Expression) -> Expression:
    return where(step("fabs", weight) < 0.5, fma(weight, b - a, a), fma(-(b - a), 1 - weight, b))


def _addcmul(a: Expression, b: Expression, c: Expression, value: Expression) -> Expression:
    return where(equal(value, 1), fma(b, c, a), fma(value, b * c, a))


def _sigmoid(x: Expression) -> Expression:
    return 1 / (1 + exp(-x))


def _elu_backward(grad: Expression, alpha: Any, scale: Any, inner: Any, is_result: Any, x: Expression) -> Expression:
    slope = grad * inner * (x + alpha * scale) if is_result.data else grad * inner * (alpha * scale) * exp(x * inner)
    return where(x <= 0, slope, grad * scale)


_ROOT_OF_HALF, _BETA, _KAPPA = math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715


def _gelu(x: Expression, approximate: str) -> Expression:
    inner = erf(x * _ROOT_OF_HALF) if approximate == "none" else tanh(_BETA * fma(_KAPPA, x * x * x, x))
    return x * 0.5 * (1 + inner)


def _gelu_backward(grad: Expression, x: Expression, approximate: str) -> Expression:
    if approximate == "none":
        return grad * (0.5 * (1 + erf(x * _ROOT_OF_HALF)) + x * (exp(-0.5 * x * x) * (_BETA / 2)))
    curve = tanh(_BETA * fma(_KAPPA, x * x * x, x))
    steepness = _BETA * fma(3 * number(_KAPPA, x.dtype), x * x, 1)
    return grad * (0.5 * (1 + curve) + 0.5 * x * fma(-curve, curve, 1) * steepness)


def _silu_backward(grad: Expression, x: Expression) -> Expression:
    gate = _sigmoid(x)
    return grad * gate * fma(x, 1 - gate, 1)


def _softplus_backward(grad: Expression, x: Expression, beta: Expression, threshold: Expression) -> Expression:
    power = exp(x * beta)
    return where(x * beta > threshold, grad, grad * power / (power + 1))


def _tanh_backward(grad: Expression, y: Expression, *, rounded: Rounding) -> Expression:
    return grad * (fma(-y, y, 1) if rounded(y) is y else rounded(1 - rounded(y * y)))


def _nan_to_num(x: Expression, nan: Any, high: Any, low: Any, *, rounded: Rounding) -> Expression:
    require((high is not None and low is not None) or (rounded(x) is x and x.dtype == "float32"))
    high, low = 3.4028234663852886e38 if high is None else high, -3.4028234663852886e38 if low is None else low
    finite = where(equal(x, math.inf), high, where(equal(x, -math.inf), low, x))
    return where(is_nan(x), 0 if nan is None else nan, finite)


def _squared_error(a: Expression, b: Expression, reduction: Expression, *, rounded: Rounding) -> Expression:
    require(not reduction.data)
    return (error := rounded(a - b)) * error


OF_ANY_DTYPE: dict[str, Formula] = {
    "add": _add,
    "sub": _sub,
    "rsub": lambda a, b, alpha: _sub(b, a, alpha),
    "mul": lambda a, b: a * b,
    "neg": lambda x: x * number(-1, x.dtype) if x.dtype in FLOATS else -x,  # two of these must not cancel on a NaN
    "abs": lambda x: library("fabs", x) if x.dtype in FLOATS else where(x < 0, -x, x),
    "sign": _sign,
    "sgn": _sign,
    "pow": _pow,
    "remainder": _remainder,
    "maximum": maximum,
    "minimum": minimum,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "hardtanh": _clamp,
    "relu": lambda x: maximum(x, number(0, x.dtype)),
    "threshold_backward": lambda grad, x, threshold, *, rounded: where(x <= rounded(threshold), 0, grad),
    "bitwise_and": lambda a, b: a & b,
    "bitwise_or": lambda a, b: a | b,
    "bitwise_xor": lambda a, b: a ^ b,
    "bitwise_not": lambda x: ~x,
}

_OF_THE_LIBRARY = """exp exp2 expm1 log log2 log10 log1p rsqrt sin cos tan asin acos atan atan2 sinh cosh tanh erf
    erfc""".split()

OF_FLOATS: dict[str, Formula] = {
    **{name: functools.partial(library, name) for name in _OF_THE_LIBRARY},
    **{name: functools.partial(step, name) for name in ("sqrt", "floor", "ceil", "trunc")},
    "round": lambda x, *decimals: require(not decimals) or step("rint", x),  # type: ignore[func-returns-value]
    "div": _div,
    "reciprocal": lambda x: 1 / x,
    "lerp": _lerp,
    "addcmul": _addcmul,
    "addcdiv": lambda a, b, c, value: fma(value, b / c, a),
    "nan_to_num": _nan_to_num,
    "mse_loss": _squared_error,
    "sigmoid": _sigmoid,
    "silu": lambda x: x / (1 + exp(-x)),
    "gelu": _gelu,
    "elu": lambda x, alpha, scale, inner: where(x > 0, x * scale, expm1(x * inner) * (alpha * scale)),
    "leaky_relu": lambda x, slope: where(x > 0, x, x * slope),
    "softplus": lambda x, beta, threshold: where(x * beta > threshold, x, log1p(exp(x * beta)) / beta),
    "tanh_backward": _tanh_backward,
    "sigmoid_backward": lambda grad, y, *, rounded: rounded(grad * rounded(1 - y)) * y,
    "silu_backward": _silu_backward,
    "gelu_backward": _gelu_backward,
    "elu_backward": _elu_backward,
    "leaky_relu_backward": lambda grad, x, slope, _: where(x > 0, grad, grad * slope),
    "softplus_backward": _softplus_backward,
    "hardtanh_backward": lambda grad, x, low, high: where((x <= low) | (x >= high), 0, grad),
}

SELECTIONS = frozenset("maximum minimum clamp clamp_min clamp_max hardtanh relu threshold_backward pow".split())
"""These pass on an operand as it is wherever they pick it."""

TESTS: dict[str, Formula] = {
    "eq": lambda a, b, *, rounded: equal(rounded(a), rounded(b)),
    "ne": lambda a, b, *, rounded: ~equal(rounded(a), rounded(b)),
    "lt": lambda a, b, *, rounded: rounded(a) < rounded(b),
    "le": lambda a, b, *, rounded: rounded(a) <= rounded(b),
    "gt": lambda a, b, *, rounded: rounded(a) > rounded(b),
    "ge": lambda a, b, *, rounded: rounded(a) >= rounded(b),
    "isnan": is_nan,
    "logical_not": lambda x: equal(x, 0),
    "logical_and": lambda a, b: a.to("bool") & b.to("bool"),
    "logical_or": lambda a, b: a.to("bool") | b.to("bool"),
    "logical_xor": lambda a, b: a.to("bool") ^ b.to("bool"),
}
"""These give bool, and compute in the dtype to which their operands are promoted."""

ON_LISTS: dict[str, Formula] = {
    **{name: OF_ANY_DTYPE[name] for name in "add sub mul neg abs sign".split()},
    **{name: OF_FLOATS[name] for name in "sqrt rsqrt reciprocal exp log lerp addcmul addcdiv".split()},
    "copy": lambda _, source, __: source,
    "div": lambda a, b: a / b,
    "pow": lambda base, power: library("pow", base, power),
}
"""The ``_foreach`` ops apply these to the items of their lists, which must be floats."""
