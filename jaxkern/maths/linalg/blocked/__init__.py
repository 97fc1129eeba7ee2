"""Forms for a matrix that runs alone, with vectors along its rows.

They take a few rows at a time. Those rows' share of all earlier ones is a product, whose tiles stay
in registers. Each is called as the form of the same name for a lane is, and means the same.
"""

from collections.abc import Callable
from typing import Any

from jaxkern.maths.linalg.blocked import cholesky, lu, qr, triangular

FORMS: dict[str, Callable[..., Any]] = {
    "cholesky": cholesky.cholesky,
    "geqrf": qr.geqrf,
    "householder_product": qr.householder_product,
    "lu": lu.lu,
    "lu_pivots_to_permutation": lu.lu_pivots_to_permutation,
    "ormqr": qr.ormqr,
    "qr": qr.qr,
    "triangular_solve": triangular.triangular_solve,
}
