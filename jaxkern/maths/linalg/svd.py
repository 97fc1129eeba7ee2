"""The singular value decomposition, by one-sided Jacobi rotations.

Rotations make the columns of a tall matrix orthogonal. Their product is V, and the lengths of the
columns are the singular values. Dividing each column by its length would give U only at full rank,
so U comes from a QR factorisation of the columns, longest first, which also completes the basis.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxkern.maths.fma import fma
from jaxkern.maths.linalg import jacobi, qr, scaling
from jaxkern.maths.linalg.steps import diagonal, identity

# The columns as rows, the transpose of V, and whether this sweep has rotated anything.
_State = tuple[Array, Array, Array]


def svd(
    a: Array,
    *,
    full_matrices: bool,
    compute_uv: bool,
    subset_by_index: tuple[int, int] | None,
    algorithm: object,
) -> tuple[Array, ...]:
    """The singular values in descending order, then U and the transpose of V if `compute_uv`.

    The sign of a pair of vectors may differ from LAPACK's. So may the basis for a repeated or zero
    singular value, and the vectors that `full_matrices` adds. An infinity or NaN makes every result
    all NaN, where LAPACK may leave some vectors finite.
    """
    del algorithm  # No algorithm promises a basis.
    wide = a.shape[0] < a.shape[1]
    tall = a.T if wide else a
    values, u, vt = _of_tall(tall, tall.shape[0 if full_matrices else 1])
    if wide:
        u, vt = vt.T, u.T
    if subset_by_index is not None and not full_matrices:
        kept = slice(*subset_by_index)
        values, u, vt = values[kept], u[:, kept], vt[kept]
    return (values, u, vt) if compute_uv else (values,)


def _of_tall(a: Array, width: int) -> tuple[Array, ...]:
    """The singular values, `width` columns of U, and the transpose of V."""
    m, n = a.shape
    vt = identity((n, n), a.dtype)
    if n == 0:
        return jnp.zeros(0, a.dtype), identity((m, width), a.dtype), vt
    b, unscale, finite = scaling.scaled(a.T)
    if n > 1:
        b, vt, _ = jacobi.converge(
            lambda state: state[2],
            lambda state: jacobi.sweep(_play_round, (*state[:2], jnp.bool(False)), (n, m)),
            (b, vt, finite),
        )
    lengths = lax.sqrt(jacobi.row_products(b, b))
    lengths, b, vt = jacobi.sort_rows(-lengths, lengths, b, vt)
    packed, taus = qr.geqrf(b.T)
    # R is the singular values, up to signs and rounding.
    signs = jnp.where(diagonal(packed[:n]) < 0, -1, jnp.ones_like(lengths))
    # Every entry of the results depends on one of these, which saves a select for each.
    unscale, taus, signs = (jnp.where(finite, x, jnp.nan) for x in (unscale, taus, signs))
    return lengths * unscale, qr.form_q(packed, taus, width), vt * signs[:, None]


def _play_round(state: _State) -> _State:
    b, vt, rotated = state
    x, y, _ = jacobi.pairs(b)
    xx, yy, xy = (jacobi.row_products(*pair) for pair in ((x, x), (y, y), (x, y)))
    # These are squares already, and are about to be squared again.
    scale, _ = scaling.factors(lax.max(xx, yy))
    xx, yy, xy = xx * scale, yy * scale, xy * scale
    # The cosine of a pair is known to about sqrt(length) roundings. A column that is only rounding
    # beside the other counts as that long, or it would shrink in every sweep until it underflowed.
    eps = float(jnp.finfo(b.dtype).eps)
    wanted = xy * xy > b.shape[1] * eps**2 * fma(xx, yy, eps**2)
    rotation = jacobi.rotation(xx, yy, xy, wanted)
    b, vt = (jacobi.move_on(jacobi.rotate(rows, rotation)) for rows in (b, vt))
    return b, vt, rotated | jnp.any(wanted)
