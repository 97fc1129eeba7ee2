"""Tridiagonal systems, by elimination with row swaps as in LAPACK's gtsv."""

import jax.numpy as jnp
from jax import Array, lax

from jaxkern.maths.fma import fma
from jaxkern.maths.linalg.steps import unrolls

# An equation: the coefficients of three consecutive unknowns, and the right-hand sides.
_Equation = tuple[Array, ...]


def refusal(*, perturb_singular: bool) -> str | None:
    return "tridiagonal_solve has no form with perturb_singular=True" if perturb_singular else None


def tridiagonal_solve(dl: Array, d: Array, du: Array, b: Array, *, perturb_singular: bool) -> Array:
    """`dl[0]` and `du[-1]` are ignored. A zero pivot makes the whole result NaN."""
    if cause := refusal(perturb_singular=perturb_singular):
        raise NotImplementedError(cause)
    if b.size == 0:
        return b
    zero = jnp.zeros((), d.dtype)

    def eliminate(
        state: tuple[_Equation, Array], below: _Equation
    ) -> tuple[tuple[_Equation, Array], _Equation]:
        above, singular = state
        keep = abs(above[0]) >= abs(below[0])
        pivot = [jnp.where(keep, x, y) for x, y in zip(above, below, strict=True)]
        other = [jnp.where(keep, y, x) for x, y in zip(above, below, strict=True)]
        # A quotient, unlike a product with the reciprocal, cancels two equal rows exactly.
        ratio = -other[0] / pivot[0]
        first, second, sides = (fma(x, ratio, y) for x, y in zip(pivot[1:], other[1:], strict=True))
        return ((first, second, zero, sides), singular | (pivot[0] == 0)), tuple(pivot)

    def substitute(
        later: tuple[Array, Array], equation: _Equation
    ) -> tuple[tuple[Array, Array], Array]:
        pivot, first, second, sides = equation
        x = fma(later[0], -first, fma(later[1], -second, sides)) * (1 / pivot)
        return (x, later[0]), x

    # The selects make a step cost about four times its entries.
    unroll = unrolls(len(d), 4 * (3 + b.shape[1]))
    du = jnp.where(lax.iota("int32", len(d)) < len(d) - 1, du, 0)
    top: _Equation = d[0], du[0], zero, b[0]
    lower: _Equation = dl[1:], d[1:], du[1:], b[1:]
    ((pivot, _, _, sides), singular), upper = lax.scan(
        eliminate, (top, jnp.bool(False)), lower, unroll=unroll
    )
    # Every other unknown is computed from the last, so its NaN reaches them all.
    last = jnp.where(singular | (pivot == 0), jnp.nan, sides * (1 / pivot))
    _, rest = lax.scan(substitute, (last, jnp.zeros_like(last)), upper, reverse=True, unroll=unroll)
    return jnp.concatenate([rest, last[None]])
