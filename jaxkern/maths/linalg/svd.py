"""The singular value decomposition, by one-sided Jacobi rotations.

Rotations make the columns of a tall matrix orthogonal. Their product is V, and the lengths of the
columns are the singular values. Dividing each column by its length would give U only at full rank,
so U comes from a QR factorisation of the columns, longest first, which also completes the basis.

No one scale keeps the squares of both 1e20 and 1e-20 in range. So each column is held in a unit of
its own, a power of two, which follows it as it shrinks.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxkern.maths.floats import to_signed, to_unsigned
from jaxkern.maths.linalg import jacobi, qr, scaling
from jaxkern.maths.linalg.steps import diagonal, identity

# The columns as rows, their units, the transpose of V, and whether there is more to do.
_State = tuple[Array, Array, Array, Array]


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
    sizes, one, least = scaling.size(a), _one(a), scaling.binades(1, a)
    finite = sizes.max() < scaling.size(jnp.array(jnp.inf, a.dtype))
    # No unit is less than a rounding of the smallest entry. Otherwise, at less than full rank, a
    # column would shrink again and again until it underflowed. The sizes of zeros wrap around.
    smallest = to_signed(jnp.min(to_unsigned(sizes) - 1))
    floor = jnp.maximum(smallest - scaling.binades(jnp.finfo(a.dtype).nmant, a), least) & -least

    def in_new_units(state: _State) -> _State:
        """Most matrices need this once."""
        b, units, vt = *_rescaled(*state[:2], floor), state[2]
        if n > 1:
            b, units, vt, _ = jacobi.converge(
                lambda state: state[3],
                lambda state: jacobi.sweep(_play_round, (*state[:3], jnp.bool(False)), (n, m)),
                (b, units, vt, finite),
            )
        waits = ~_is_long(jacobi.row_products(b, b) * one**-2) & (to_signed(units) > floor)
        return b, units, vt, finite & jnp.any(waits)

    start = a.T, jnp.full(n, one, a.dtype), vt, jnp.bool(True)
    b, units, vt, _ = jacobi.converge(lambda state: state[3], in_new_units, start)
    lengths = lax.sqrt(jacobi.row_products(b, b)) * (1 / one) * units
    lengths, b, vt = jacobi.sort_rows(-lengths, lengths, b, vt)
    packed, taus = qr.geqrf(b.T)
    # R is the singular values, up to signs and rounding.
    signs = jnp.where(diagonal(packed[:n]) < 0, -1, jnp.ones_like(lengths))
    # Every entry of the results depends on one of these, which saves a select for each.
    lengths, taus, signs = (jnp.where(finite, x, jnp.nan) for x in (lengths, taus, signs))
    return lengths, qr.form_q(packed, taus, width), vt * signs[:, None]


def _one(x: Array) -> float:
    """How a column holds its unit.

    It is far above 1, which leaves more of the range to the column's small entries. The sum of
    thousands of its squares still fits.
    """
    return 2.0 ** (jnp.finfo(x.dtype).maxexp * 3 // 8)


def _rescaled(b: Array, units: Array, floor: Array) -> tuple[Array, Array]:
    """The columns in units near their largest entries, as far as the range allows."""
    bits, top = to_signed(units), jnp.finfo(b.dtype).maxexp - 1
    largest = scaling.size(b).max(1) & -scaling.binades(1, b)
    gain = jnp.clip(
        scaling.size(jnp.array(_one(b), b.dtype)) - largest,
        bits - scaling.binades(2 * top - 1, b),
        jnp.minimum(bits - floor, scaling.binades(top, b)),
    )
    factors = lax.bitcast_convert_type(scaling.binades(top, b) + gain, b.dtype)
    return b * factors[:, None], lax.bitcast_convert_type(bits - gain, b.dtype)


def _is_long(square: Array) -> Array:
    """Whether a column has kept half the digits of its unit. Any other waits for a new unit.

    Its rounding errors would swamp a smaller column, and the squares in a rotation could underflow.
    """
    return square > jnp.finfo(square.dtype).eps


def _play_round(state: _State) -> _State:
    b, units, vt, rotated = state
    x, y, _ = jacobi.pairs(b)
    xx, yy, xy = (jacobi.row_products(*pair) * _one(b) ** -2 for pair in ((x, x), (y, y), (x, y)))
    # The cosine of a pair is known to about sqrt(length) roundings.
    eps = float(jnp.finfo(b.dtype).eps)
    wanted = (xy * xy > b.shape[1] * eps**2 * (xx * yy)) & _is_long(xx) & _is_long(yy)
    # The two units, as shares of the larger.
    p, q, _ = jacobi.pairs(units)
    _, scale = scaling.leading_power(lax.max(to_signed(p), to_signed(q)))
    p, q = p * scale, q * scale
    pp, qq, pq, twice = p * p, q * q, p * q, xy + xy
    cos, slope, _ = jacobi.angle(yy * qq - xx * pp, twice * pq, wanted)
    slope *= twice
    b = jacobi.rotate(b, jacobi.Rotation(cos, slope * pp, slope * qq))
    vt = jacobi.rotate(vt, jacobi.Rotation(cos, slope * pq, slope * pq))
    return jacobi.move_on(b), jacobi.move_on(units), jacobi.move_on(vt), rotated | jnp.any(wanted)
