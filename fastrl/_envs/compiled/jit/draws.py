"""The methods of `rng` that draw independent numbers, for compiled code.

They call NumPy's own C functions, which its `Generator` module exports for extensions, so they draw
exactly what NumPy draws. Numba's `Generator` has no `choice`, and wants both bounds of `integers`.
Each method checks its arguments as NumPy does, since the C functions may never return without that.
"""

import ctypes
import importlib
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite.binding
import numpy as np
from numba.core import types
from numba.extending import overload, register_jitable

from fastrl._envs.compiled.jit.memory import GENERATOR

_NUMPY = ctypes.CDLL(importlib.import_module("numpy.random._generator").__file__)
_REAL, _WHOLE = types.float64, types.int64
_LARGEST_POISSON_MEAN = 9.2e18
_BINOMIAL_CACHE_WORDS = 32  # NumPy's `binomial_t` has 17.


def _external(name: str, result: Any, *parameters: Any) -> Any:
    address = ctypes.cast(getattr(_NUMPY, f"random_{name}"), ctypes.c_void_p).value
    llvmlite.binding.add_symbol(f"fastrl_random_{name}", address)
    return types.ExternalFunction(f"fastrl_random_{name}", result(GENERATOR, *parameters))


c_unit = _external("standard_uniform", _REAL)
_c_unit32 = _external("standard_uniform_f", types.float32)
_c_gaussian = _external("standard_normal", _REAL)
_c_gaussian32 = _external("standard_normal_f", types.float32)
_c_uniform = _external("uniform", _REAL, _REAL, _REAL)
c_bounded = _external("bounded_uint64", _WHOLE, _WHOLE, _WHOLE, _WHOLE, types.intc)
c_interval = _external("interval", _WHOLE, _WHOLE)
_c_binomial = _external("binomial", _WHOLE, _REAL, _WHOLE, types.voidptr)


class Distribution:
    """A method that draws each number by itself: `draw(rng, *parameters)` gives one."""

    def __init__(
        self, name: str, draw: Callable[..., Any], dtype: type, signature: Callable[..., Any]
    ) -> None:
        # Numba tells functions apart by their names, also those that it loads from a cache.
        draw.__qualname__ = f"draw_{name}_{dtype.__name__}"
        self.name, self.draw, self.dtype = name, register_jitable(draw), dtype
        self.signature = inspect.signature(signature)


def _plain(
    name: str, signature: Callable[..., Any], dtype: type = np.float64, *kinds: Any
) -> Distribution:
    """`signature` takes the method's arguments, and returns whether they are valid."""
    count = len(inspect.signature(signature).parameters) - 1
    draw = _external(name, _REAL if dtype is np.float64 else _WHOLE, *(kinds or [_REAL] * count))
    signature.__qualname__ = f"is_valid_{name}"
    is_valid = register_jitable(signature)

    def checked(rng: Any, *parameters: Any) -> Any:
        if not is_valid(*parameters):
            raise ValueError("a parameter of a distribution is out of range")
        return draw(rng, *parameters)

    return Distribution(name, checked, dtype, signature)


def _draw_uniform(rng: Any, low: Any, high: Any) -> Any:
    if not 0 <= high - low < np.inf:
        raise ValueError("the bounds of uniform must be finite and in order")
    return _c_uniform(rng, low, high - low)


def _draw_integer(rng: Any, low: Any, high: Any, endpoint: Any) -> Any:
    first, last = int(low), int(high) - (0 if endpoint else 1)
    if first > last:
        raise ValueError("the range of integers is empty")
    return c_bounded(rng, first, last - first, 0, 0)


def _draw_binomial(rng: Any, n: Any, p: Any) -> Any:
    if not (n >= 0 and 0 <= p <= 1):
        raise ValueError("a parameter of binomial is out of range")
    setup = np.zeros(_BINOMIAL_CACHE_WORDS, np.int64)
    # Reading the array afterwards keeps Numba from freeing it before the call.
    return _c_binomial(rng, p, int(n), setup.ctypes) + setup[-1]


def _no_parameters(size: Any = None, dtype: Any = None) -> None: ...


def _by_name(*distributions: Distribution) -> dict[str, Distribution]:
    return {distribution.name: distribution for distribution in distributions}


DISTRIBUTIONS = _by_name(
    Distribution("random", lambda rng: c_unit(rng), np.float64, _no_parameters),
    Distribution("standard_normal", lambda rng: _c_gaussian(rng), np.float64, _no_parameters),
    Distribution("uniform", _draw_uniform, np.float64, lambda low=0.0, high=1.0, size=None: None),
    Distribution(
        "integers",
        _draw_integer,
        np.int64,
        lambda low, high=None, size=None, dtype=None, endpoint=False: None,
    ),
    Distribution("binomial", _draw_binomial, np.int64, lambda n, p, size=None: None),
    _plain("normal", lambda loc=0.0, scale=1.0, size=None: scale >= 0),
    _plain("lognormal", lambda mean=0.0, sigma=1.0, size=None: sigma >= 0),
    _plain("laplace", lambda loc=0.0, scale=1.0, size=None: scale >= 0),
    _plain("logistic", lambda loc=0.0, scale=1.0, size=None: scale >= 0),
    _plain("gumbel", lambda loc=0.0, scale=1.0, size=None: scale >= 0),
    _plain("exponential", lambda scale=1.0, size=None: scale >= 0),
    _plain("standard_exponential", lambda size=None: True),
    _plain("standard_cauchy", lambda size=None: True),
    _plain("standard_gamma", lambda shape, size=None: shape >= 0),
    _plain("standard_t", lambda df, size=None: df > 0),
    _plain("gamma", lambda shape, scale=1.0, size=None: shape >= 0 and scale >= 0),
    _plain("beta", lambda a, b, size=None: a > 0 and b > 0),
    _plain("chisquare", lambda df, size=None: df > 0),
    _plain("pareto", lambda a, size=None: a > 0),
    _plain("power", lambda a, size=None: a > 0),
    _plain("weibull", lambda a, size=None: a >= 0),
    _plain("rayleigh", lambda scale=1.0, size=None: scale >= 0),
    _plain("wald", lambda mean, scale, size=None: mean > 0 and scale > 0),
    _plain("vonmises", lambda mu, kappa, size=None: kappa >= 0),
    _plain(
        "triangular", lambda left, mode, right, size=None: left <= mode <= right and left < right
    ),
    _plain("poisson", lambda lam=1.0, size=None: 0 <= lam <= _LARGEST_POISSON_MEAN, np.int64),
    _plain("geometric", lambda p, size=None: 0 < p <= 1, np.int64),
    _plain("zipf", lambda a, size=None: a > 1, np.int64),
    _plain("negative_binomial", lambda n, p, size=None: n > 0 and 0 < p <= 1, np.int64),
    _plain(
        "hypergeometric",
        lambda ngood, nbad, nsample, size=None: (
            0 <= ngood < 10**9 and 0 <= nbad < 10**9 and 0 <= nsample <= ngood + nbad
        ),
        np.int64,
        *[_WHOLE] * 3,
    ),
)
IN_FLOAT32 = _by_name(
    Distribution("random", lambda rng: float(_c_unit32(rng)), np.float32, _no_parameters),
    Distribution(
        "standard_normal", lambda rng: float(_c_gaussian32(rng)), np.float32, _no_parameters
    ),
)


def is_none(kind: Any) -> bool:
    return kind is None or isinstance(kind, types.NoneType | types.Omitted)


def _is_number(kind: Any) -> bool:
    return isinstance(kind, types.Number | types.Boolean)


@cache
def sampler(distribution: Distribution) -> Any:
    """Returns `sample(rng, size, *parameters)`, where a parameter may be an array."""

    def sample(rng: Any, size: Any, *parameters: Any) -> Any: ...

    @overload(sample, strict=False)
    def _(rng: Any, size: Any, *parameters: Any) -> Any:
        arrays = [f"array_{i}" for i, kind in enumerate(parameters) if not _is_number(kind)]
        values = [
            f"parameters[{i}]" if _is_number(kind) else f"array_{i}.flat[index]"
            for i, kind in enumerate(parameters)
        ]
        call = f"draw({', '.join(['rng', *values])})"
        lines = [f"return {call}"]
        if arrays or not is_none(size):
            lines = [f"{name} = np.asarray(parameters[{name[-1]}])" for name in arrays]
            shapes = ", ".join(f"{name}.shape" for name in arrays)
            if not is_none(size):
                lines.append("drawn = np.empty(size, dtype)")
            else:
                shape = f"np.broadcast_shapes({shapes})" if arrays[1:] else shapes
                lines.append(f"drawn = np.empty({shape}, dtype)")
            lines += [f"{name} = np.broadcast_to({name}, drawn.shape)" for name in arrays]
            lines += [f"for index in range(drawn.size): drawn.flat[index] = {call}", "return drawn"]
        name = f"{distribution.draw.__qualname__}_of_any_shape"
        scope = {"np": np, "draw": distribution.draw, "dtype": distribution.dtype}
        exec("\n    ".join([f"def {name}(rng, size, *parameters):", *lines]), scope)
        return scope[name]

    return sample
