"""Primitives written in simpler ones, once for every back end.

A composite is a JAX function of scalars with the signature of its primitive. The front end traces
it and expands the result in turn, so a composite may use any other.
"""

from jaxkern.maths import (  # noqa: F401
    arithmetic,
    bessel,
    bits,
    complex_arithmetic,
    complex_maths,
    erf,
    gamma,
    half_turns,
    incomplete_beta,
    incomplete_gamma,
    threefry,
    zeta,
)
from jaxkern.maths.registry import Bound, Composite, registered

__all__ = ["Bound", "Composite", "registered"]
