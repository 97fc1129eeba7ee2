"""JAX's linear algebra primitives in simpler operations, for one small matrix in each lane.

A form is called as `FORMS[name](*operands, **eqn.params)` on operands with no batch dimensions, and
returns a tuple where the primitive has multiple results. They are float32 or float64, or for one of
`COMPLEX`, complex too. If `REFUSALS[name](**eqn.params)` exists and gives a cause, the form must
not be called. If `SIGNS[name]` exists, the results then go through it.

The forms are not meant to be differentiated: they replace primitives after JAX's own rules ran.
"""

from collections.abc import Callable
from typing import Any

from jaxkern.maths.linalg import blocked, cholesky, eigh, lu, qr, svd, triangular, tridiagonal
from jaxkern.maths.linalg.signs import SIGNS

FORMS: dict[str, Callable[..., Any]] = {
    "cholesky": cholesky.cholesky,
    "eigh": eigh.eigh,
    "geqrf": qr.geqrf,
    "householder_product": qr.householder_product,
    "lu": lu.lu,
    "lu_pivots_to_permutation": lu.lu_pivots_to_permutation,
    "ormqr": qr.ormqr,
    "qr": qr.qr,
    "svd": svd.svd,
    "triangular_solve": triangular.triangular_solve,
    "tridiagonal_solve": tridiagonal.tridiagonal_solve,
}

REFUSALS: dict[str, Callable[..., str | None]] = {
    "qr": qr.refusal,
    "tridiagonal_solve": tridiagonal.refusal,
}

COMPLEX = ("lu", "triangular_solve")

__all__ = ["COMPLEX", "FORMS", "REFUSALS", "SIGNS", "blocked"]
