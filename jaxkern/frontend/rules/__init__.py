"""The native forms of JAX's primitives. Each module registers its own."""

from jaxkern.frontend.rules import (  # noqa: F401
    calls,
    checks,
    composites,
    control,
    elementwise,
    indexing,
    linalg,
    moves,
    random,
    reductions,
    sorting,
    totals,
    windows,
)
