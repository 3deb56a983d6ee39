"""The methods of `rng` that choose, order or share out items, for compiled code.

NumPy has no C functions for them, so each makes the draws that NumPy's method makes, in its order.
"""

from typing import Any

import numpy as np
from numba.core import types
from numba.extending import overload, register_jitable

from fastrl._envs.compiled.jit.draws import DISTRIBUTIONS, c_bounded, c_interval, c_unit, is_none
from fastrl._envs.compiled.jit.memory import Refusal


def _population(a: Any) -> Any: ...


@overload(_population, strict=False)
def _population_of(a: Any) -> Any:
    if isinstance(a, types.Integer):
        return lambda a: np.arange(a)
    if isinstance(a, types.RangeType):
        return lambda a: np.arange(a.start, a.stop, a.step)
    if isinstance(a, types.BaseTuple):
        return lambda a: np.array(a)
    return lambda a: np.asarray(a)


@register_jitable
def _cumulative(p: Any, count: int) -> Any:
    """The distribution function of `count` probabilities."""
    cumulative, total = np.empty(count), 0.0
    if len(p) != count:
        raise ValueError("choice needs a probability for each item")
    for index in range(count):
        if not p[index] >= 0:
            raise ValueError("a probability is negative or NaN")
        total += p[index]
        cumulative[index] = total
    for index in range(count):
        cumulative[index] /= total
    return cumulative, total


@register_jitable
def _weighted_index(rng: Any, cumulative: Any) -> Any:
    unit, low, high = c_unit(rng), 0, len(cumulative)
    while low < high:
        middle = (low + high) // 2
        if cumulative[middle] <= unit:
            low = middle + 1
        else:
            high = middle
    return low


@register_jitable
def _weighted_indices(rng: Any, count: int, wanted: int, replace: bool, p: Any) -> Any:
    indices, found = np.empty(wanted, np.int64), 0
    cumulative, total = _cumulative(p, count)
    if not abs(total - 1) <= (1.5e-8 if p.itemsize == 8 else 3.5e-4):
        raise ValueError("the probabilities do not sum to 1")
    if replace:
        for index in range(wanted):
            indices[index] = _weighted_index(rng, cumulative)
        return indices
    left = np.empty(count)
    possible = 0
    for index in range(count):
        left[index] = p[index]
        possible += p[index] > 0
    if possible < wanted:
        raise ValueError("there are too few items with a probability above zero")
    while found < wanted:  # Each round draws what is missing, and keeps the new items.
        cumulative = _cumulative(left, count)[0]
        for _ in range(wanted - found):
            index = _weighted_index(rng, cumulative)
            if left[index] > 0:
                indices[found], left[index] = index, 0
                found += 1
    return indices


@register_jitable
def _shuffle_tail(rng: Any, indices: Any, first: int) -> None:
    for i in range(len(indices) - 1, first - 1, -1):
        j = c_bounded(rng, 0, i, 0, 0)
        indices[i], indices[j] = indices[j], indices[i]


@register_jitable
def _uniform_indices(rng: Any, count: int, wanted: int, replace: bool) -> Any:
    if (count <= 0 and wanted > 0) or (wanted > count and not replace):
        raise ValueError("there are too few items to choose from")
    indices = np.empty(wanted, np.int64)
    if replace:
        for index in range(wanted):
            indices[index] = c_bounded(rng, 0, count - 1, 0, 0)
        return indices
    if count > 10_000 and wanted > count // 50:  # NumPy changes its algorithm here.
        everything = np.empty(count, np.int64)
        for index in range(count):
            everything[index] = index
        _shuffle_tail(rng, everything, max(count - wanted, 1))
        return everything[count - wanted :]
    for index in range(wanted):  # This is Floyd's algorithm.
        last = count - wanted + index
        indices[index] = c_bounded(rng, 0, last, 0, 0)
        for earlier in range(index):
            if indices[earlier] == indices[index]:
                indices[index] = last
                break
    _shuffle_tail(rng, indices, 1)
    return indices


def _indices(rng: Any, count: Any, wanted: Any, replace: Any, p: Any) -> Any: ...


@overload(_indices, strict=False)
def _indices_of(rng: Any, count: Any, wanted: Any, replace: Any, p: Any) -> Any:
    if is_none(p):
        return lambda rng, count, wanted, replace, p: _uniform_indices(rng, count, wanted, replace)
    return lambda rng, count, wanted, replace, p: _weighted_indices(
        rng, count, wanted, replace, _population(p)
    )


def choice(rng: Any, a: Any, size: Any = None, replace: Any = True, p: Any = None) -> Any: ...


@overload(choice, strict=False)
def _choice(rng: Any, a: Any, size: Any, replace: Any, p: Any) -> Any:
    is_count = isinstance(a, types.Integer)
    if is_none(size) and is_count:
        return lambda rng, a, size, replace, p: _indices(rng, a, 1, replace, p)[0]

    def one_item(rng: Any, a: Any, size: Any, replace: Any, p: Any) -> Any:
        items = _population(a)
        return items[_indices(rng, len(items), 1, replace, p)[0]]

    def some_numbers(rng: Any, a: Any, size: Any, replace: Any, p: Any) -> Any:
        return _indices(rng, a, np.empty(size, np.bool_).size, replace, p).reshape(size)

    def some_items(rng: Any, a: Any, size: Any, replace: Any, p: Any) -> Any:
        items, shape = _population(a), np.empty(size, np.bool_)
        chosen = items[_indices(rng, len(items), shape.size, replace, p)]
        return chosen.reshape(shape.shape + items.shape[1:])

    return one_item if is_none(size) else some_numbers if is_count else some_items


def shuffle(rng: Any, x: Any) -> Any: ...


@overload(shuffle, strict=False)
def _shuffle(rng: Any, x: Any) -> Any:
    def shuffle_items(rng: Any, x: Any) -> None:
        for i in range(len(x) - 1, 0, -1):
            j = c_interval(rng, i)
            x[i], x[j] = x[j], x[i]

    def shuffle_rows(rng: Any, x: Any) -> None:
        for i in range(len(x) - 1, 0, -1):
            mine, other = x[i], x[c_interval(rng, i)]
            for index in np.ndindex(mine.shape):
                mine[index], other[index] = other[index], mine[index]

    if not isinstance(x, types.Array | types.List):
        raise Refusal(f"shuffle needs an array or a list, not {x}")
    return shuffle_rows if isinstance(x, types.Array) and x.ndim > 1 else shuffle_items


@register_jitable
def permutation(rng: Any, x: Any) -> Any:
    items = _population(x).copy()
    shuffle(rng, items)
    return items


_one_binomial = DISTRIBUTIONS["binomial"].draw


@register_jitable
def multinomial(rng: Any, n: Any, pvals: Any) -> Any:
    p, left, mass = _population(pvals), int(n), 1.0
    counts = np.zeros(len(p), np.int64)
    if left < 0 or len(p) == 0 or not (p.min() >= 0 and p[:-1].sum() <= 1 + 1e-12):
        raise ValueError("a parameter of multinomial is out of range")
    for index in range(len(p) - 1):
        counts[index] = _one_binomial(rng, left, min(p[index] / mass, 1.0))
        left -= counts[index]
        if left <= 0:
            return counts
        mass -= p[index]
    counts[-1] = left
    return counts


_one_gamma, _one_beta = DISTRIBUTIONS["standard_gamma"].draw, DISTRIBUTIONS["beta"].draw


@register_jitable
def dirichlet(rng: Any, alpha: Any) -> Any:
    weights, total = _population(alpha), 0.0
    shares = np.zeros(len(weights))
    if weights.max() < 0.1:  # Gammas could all be zero, so NumPy breaks a stick.
        later, left = np.cumsum(weights[::-1])[::-1], 1.0
        for index in range(len(weights) - 1):
            piece = _one_beta(rng, weights[index], later[index + 1])
            shares[index], left = left * piece, left * (1 - piece)
        shares[-1] = left
        return shares
    for index in range(len(weights)):
        shares[index] = _one_gamma(rng, weights[index])
        total += shares[index]
    return shares * (1 / total)


CHOICES = {f.__name__: f for f in (choice, shuffle, permutation, multinomial, dirichlet)}
"""Each takes `rng`, and then the method's arguments."""
