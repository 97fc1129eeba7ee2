"""`fuse`: traces a function at each call, for the primitive that finds its kernels."""

from collections.abc import Callable
from typing import Any

from jaxkern import config, fusion, jaxprs, primitive
from jaxkern.api.changes import Changes
from jaxkern.api.twins import Mapped, P, R, floats_in, name_of
from jaxkern.errors import ByDesign
from jaxkern.frontend.program import Origin
from jaxkern.jaxprs import compat


class Fused(Mapped[P, R]):
    def __repr__(self) -> str:
        return f"<fused function {name_of(self)}>"


def fuse(fun: Callable[P, R]) -> Fused[P, R]:
    """Returns `fun` with its profitable parts compiled to kernels. XLA runs the rest.

    It never refuses or warns, and `explain` says what it found. Outside `jax.jit` the function is
    traced at each call, and compiled only if it computes something new.
    """
    if not callable(fun):
        raise TypeError(f"fuse() takes a function; got {type(fun).__name__}.")
    origin = Origin(name_of(fun), rounds_every_step=True)

    def fused(*args: Any, **kwargs: Any) -> Any:
        backend = config.current_backend()
        if backend == "xla":
            primitive.fall_back(origin, backend, ByDesign('backend("xla") is set', "unset it"))
            return fun(*args, **kwargs)
        changes = Changes(fun, (args, kwargs))
        try:
            jaxpr, _ = jaxprs.trace_in_place(compat.run_at_once(changes.traced), [])
        except Exception as error:
            changes.undo()
            if isinstance(error, Warning):
                raise
            cause = f"it cannot be traced ({type(error).__name__})"
        else:
            return changes.settled(
                fusion.run(origin, backend, jaxpr, (), floats_in((args, kwargs)))
            )
        # It may need concrete values. Any fault of its own is raised here.
        primitive.fall_back(origin, "auto", ByDesign(cause, "make it work under jax.jit"))
        return fun(*args, **kwargs)

    return Fused(fun, fused)
