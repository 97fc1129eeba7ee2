"""Eigenvalues and eigenvectors of a symmetric matrix, by two-sided Jacobi rotations."""

import jax.numpy as jnp
from jax import Array, lax

from jaxkern.maths.fma import fma
from jaxkern.maths.linalg import jacobi, scaling
from jaxkern.maths.linalg.steps import columns, diagonal, identity, rows

# The diagonal, a matrix that holds the rest below its own diagonal, and the vectors as rows.
_State = tuple[Array, Array, Array]
# The largest entry is scaled to this many binades under overflow, which leaves the rest of the
# range to small entries. The gap between two eigenvalues of a 64 x 64 matrix still fits.
_HEADROOM = 11


def eigh(
    a: Array,
    *,
    lower: bool,
    sort_eigenvalues: bool,
    subset_by_index: tuple[int, int] | None,
    algorithm: object,
) -> tuple[Array, Array]:
    """The eigenvectors as columns, and the eigenvalues in ascending order.

    A vector's sign may differ from LAPACK's, and so may the basis for a repeated eigenvalue.
    An infinity or NaN makes both results all NaN, where LAPACK may leave some entries finite.
    As in LAPACK, a 1 x 1 matrix is its own eigenvalue, whatever it holds.
    """
    del sort_eigenvalues, algorithm  # JAX too always sorts on CPU. No algorithm promises a basis.
    values, vectors = diagonal(a), identity((len(a), len(a)), a.dtype)
    if len(a) > 1:
        a = _mirror(a if lower else a.T)
        largest = jnp.max(abs(a))
        scale, unscale = scaling.factors(largest, jnp.finfo(a.dtype).maxexp - _HEADROOM)
        a, finite = a * scale, largest < jnp.inf
        values, _, vectors = jacobi.converge(
            lambda state: finite & _unfinished(state),
            lambda state: jacobi.sweep(_play_round, state, a.shape),
            (diagonal(a), a, vectors),
        )
        # Each rotation stretches a vector by a rounding or so. A Newton step restores its length.
        shrink = fma(jacobi.row_products(vectors, vectors), -0.5, 1.5)
        unscale, shrink = (jnp.where(finite, x, jnp.nan) for x in (unscale, shrink))
        values, vectors = jacobi.sort_rows(values, values * unscale, vectors * shrink[:, None])
    kept = slice(*subset_by_index or (None,))
    return vectors[kept].T, values[kept]


def _mirror(a: Array) -> Array:
    """The symmetric matrix with the lower triangle of `a`, whose upper one need not be computed."""
    return jnp.where(rows(a) >= columns(a), a, a.T)


def _matters(off: Array, first: Array, second: Array) -> Array:
    """Whether an entry is more than rounding beside the diagonal entries in its row and column.

    It is compared with their geometric mean. Comparing it with the whole matrix, or with the larger
    of the two, would lose a small eigenvalue beside a large one.
    """
    digits = scaling.binades(jnp.finfo(off.dtype).nmant + 1, off)
    # The mean of two sizes is that of their geometric mean, to within 7%.
    x, y = ((scaling.size(x) - digits) >> 1 for x in (first, second))
    return scaling.size(off) > jnp.maximum(x + y, 0)


def _unfinished(state: _State) -> Array:
    values, off, _ = state
    large = _matters(off, values[:, None], values[None, :])
    return jnp.any(jnp.where(rows(off) > columns(off), large, False))


def _play_round(state: _State) -> _State:
    values, off, vectors = state
    half = len(values) // 2
    first, second, _ = jacobi.pairs(values)
    between = diagonal(off[half : 2 * half, :half])
    # Each pair has its own scale, as the squares of a small block would underflow in any other.
    x, y, z = map(scaling.size, (first, second, between))
    unit, scale = scaling.leading_power(lax.max(lax.max(x, y), z))
    rise, wanted = (between + between) * scale, _matters(between, first, second)
    cos, slope, gap = jacobi.angle((second - first) * scale, rise, wanted)
    sin = rise * slope
    rotation = jacobi.Rotation(cos, sin, sin)

    off = jacobi.rotate(jacobi.rotate(_mirror(off), rotation).T, rotation)
    # Exact zeros keep the diagonal's rounding errors out of the rest, which can then vanish.
    i, j = rows(off), columns(off)
    cleared = (i == j) | ((abs(i - j) == half) & (lax.min(i, j) < half))
    off = jnp.where(cleared, 0, off)
    return (
        jacobi.move_on(jacobi.shifted(values, sin * (sin * (gap * unit)))),
        jacobi.move_on(jacobi.move_on(off).T),
        jacobi.move_on(jacobi.rotate(vectors, rotation)),
    )
