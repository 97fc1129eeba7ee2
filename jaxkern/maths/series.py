"""Sums of series and continued fractions, each lane to its own convergence."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

State = tuple[Array, ...]

# Terms between two tests for convergence, which cost about as much as a term.
_UNROLL = 4


class Series(NamedTuple):
    """Terms that depend on a parameter `a`. A state is a term and whatever the next one needs.

    Attributes:
      start: from `a` to state 0.
      step: from `a`, `k` and state `k - 1` to state `k`.
      max_terms: where to stop if the terms do not.
    """

    start: Callable[[Array], State]
    step: Callable[[Array, Array, State], State]
    max_terms: int


def fraction_step(numerator: Array, denominator: Array, state: State) -> State:
    """Steed's step: the terms are the differences between convergents of a continued fraction.

    For 1 / (b0 + a1 / (b1 + ...)), both parts of state 0 are 1 / b0. A sum gathers less rounding
    error than the product in Lentz's method, and takes one division a step in place of two.
    """
    term, ratio = state
    pull = numerator * ratio
    ratio = 1 / (denominator + pull)
    return -pull * term * ratio, ratio


def _accumulate(
    step: Callable[[Array, State], State], first: State, count: int, max_terms: int
) -> State:
    """Sums each of the first `count` parts of the state."""
    negligible = float(jnp.finfo(first[0].dtype).eps) / 4

    def unfinished(carry: tuple[Array, State, State]) -> Array:
        k, state, totals = carry
        live = (abs(x) > negligible * abs(y) for x, y in zip(state, totals, strict=False))
        return functools.reduce(jnp.logical_or, live) & (k < max_terms)

    def advance(carry: tuple[Array, State, State]) -> tuple[Array, State, State]:
        k, state, totals = carry
        state = step(k + 1, state)
        # Small terms meet each other before they meet the total, which rounds less.
        block = state[:count]
        for i in range(2, _UNROLL + 1):
            state = step(k + i, state)
            block = tuple(map(lax.add, block, state))
        return k + _UNROLL, state, tuple(map(lax.add, totals, block))

    return lax.while_loop(unfinished, advance, (jnp.zeros_like(first[0]), first, first[:count]))[2]


def total(series: Series, a: Array) -> Array:
    return _accumulate(functools.partial(series.step, a), series.start(a), 1, series.max_terms)[0]


def total_and_slope(series: Series, a: Array) -> State:
    """The sum and its derivative in `a`, which can need more terms: a fraction may end early."""
    one = jnp.ones_like(a)

    def interleave(values: State, slopes: State) -> State:
        return tuple(x for pair in zip(values, slopes, strict=True) for x in pair)

    def step(k: Array, state: State) -> State:
        primals, tangents = (a, state[::2]), (one, state[1::2])
        return interleave(*jax.jvp(lambda a, s: series.step(a, k, s), primals, tangents))

    return _accumulate(step, interleave(*jax.jvp(series.start, (a,), (one,))), 2, series.max_terms)
