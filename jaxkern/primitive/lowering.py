"""The primitive's lowering rule, for every platform."""

import contextlib
import functools
import logging
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxkern import jaxprs
from jaxkern.frontend import inline
from jaxkern.frontend.program import Call, Origin
from jaxkern.jaxprs import compat
from jaxkern.primitive import foreign, route, sharding
from jaxkern.primitive.core import kernel_p
from jaxkern.schedule.launch import Launch

# In seconds.
PATIENCE = 10
_LONG_COMPILE = "jaxkern has been compiling %s() for %g s. The time grows with the program's size."


def _devices(axis_context: Any) -> int:
    if isinstance(axis_context, mlir.SPMDAxisContext):
        sizes = axis_context.mesh.shape
        return math.prod(n for name, n in sizes.items() if name not in axis_context.manual_axes)
    return getattr(axis_context, "num_devices", 1)


def site_of(platform: str, ctx: mlir.LoweringRuleContext) -> route.Site:
    module = ctx.module_context
    devices = module.backend.devices() if module.backend and platform == "cuda" else ()
    return route.Site(
        platform,
        _devices(module.axis_context),
        module.lowering_parameters.for_export,
        [x for x in devices if x.platform == "gpu"],
        platform == "cpu" and jaxprs.is_one_step(compat.being_lowered()),
    )


@contextlib.contextmanager
def _announced(origin: Origin) -> Iterator[None]:
    """Says that a compile is long, while it lasts."""

    def announce() -> None:
        if _LONG_COMPILE not in origin.warned:
            origin.warned.add(_LONG_COMPILE)
            logging.getLogger("jaxkern").warning(_LONG_COMPILE, origin.name, PATIENCE)

    timer = threading.Timer(PATIENCE, announce)
    # No thread can start once the interpreter is shutting down, as in an atexit handler.
    with contextlib.suppress(RuntimeError):
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _lower(platform: str, ctx: mlir.LoweringRuleContext, *args: Any, call: Call) -> Any:
    with _announced(call.program.origin):
        return _lowered(platform, ctx, *args, call=call)


def _lowered(platform: str, ctx: mlir.LoweringRuleContext, *args: Any, call: Call) -> Any:
    launch, error = route.choose(call, ctx.avals_in, site_of(platform, ctx))
    if not launch.plain:
        try:
            return _emit(ctx, args, call, launch)
        except Exception as fault:
            error = route.our_fault(fault)
            launch = route.plain(call, str(error))
    if error:
        route.fall_back(call.program.origin, call.backend, error)
    return _emit(ctx, args, call, launch)


def _emit(ctx: mlir.LoweringRuleContext, args: Sequence[Any], call: Call, launch: Launch) -> Any:
    run, mesh = launch.run, sharding.mesh_of(ctx.avals_in)
    if launch.plain and mesh.explicit_axes:
        run = sharding.partitioned_by_xla(run, mesh, ctx.avals_out)
    ctx = ctx.replace(avals_in=[sharding.invariant(aval) for aval in ctx.avals_in])
    with call.program.settings():
        return mlir.lower_fun(run, multiple_results=True)(ctx, *args)


def register(primitive: Primitive, rule: Callable[..., Any], cached: Sequence[str] = ()) -> None:
    """The rule is given the platform's name first.

    On a platform where it is `cached`, it is lowered in a function of its own, and sees no caller.
    """
    mlir.register_lowering(primitive, functools.partial(rule, "this platform"))
    for platform in ("cpu", "cuda"):
        own = functools.partial(rule, platform)
        mlir.register_lowering(primitive, own, platform, cacheable=platform in cached)


register(kernel_p, _lower, cached=["cuda"])
foreign.register(kernel_p, lambda *operands, call: inline.run(call, *operands))
