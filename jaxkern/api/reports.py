"""Says how a function's kernels would run."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxprs_in_params

from jaxkern import fusion, jaxprs
from jaxkern.primitive import route, sharding
from jaxkern.primitive.core import kernel_p
from jaxkern.schedule.launch import Launch

_SETUP = ("reshape", "broadcast_in_dim", "squeeze")


def explain(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Describes a call of `fun` without running it.

    First comes each kernel, with your line and its schedule. Then comes what stays with XLA, and
    why. The kernels' source is last.
    """
    with route.noting() as fallbacks:
        jaxpr = _trace(fun, args, kwargs)
    jaxpr, _ = jaxprs.prune(jaxpr, [True] * len(jaxpr.out_avals))
    report = _Report(
        [], fallbacks, sum(x.primitive.name not in _SETUP for x in jaxpr.jaxpr.eqns) == 1
    )
    report.add(jaxpr.jaxpr.eqns, ())
    return str(report)


@dataclasses.dataclass
class _Report:
    """Attributes:
    kernels: what each computes, and how.
    left: a line for each thing that stays with XLA.
    is_whole: as in `Site`.
    """

    kernels: list[tuple[str, Launch]]
    left: list[str]
    is_whole: bool = False
    _seen: set[int] = dataclasses.field(default_factory=set)

    def __str__(self) -> str:
        count, numbered = len(self.kernels), list(enumerate(self.kernels, 1))
        lines = [f"It calls {count or 'no'} kernel{'s' * (count > 1)}."]
        lines += [f"{i}. {title}\n   It runs as {x.summary}." for i, (title, x) in numbered]
        lines += ["With XLA:"] * bool(self.left) + [f"- {x}" for x in dict.fromkeys(self.left)]
        lines += [f"\nThe source of kernel {i}:\n{x.source()}" for i, (_, x) in numbered]
        return "\n".join(lines)

    def add(self, eqns: Iterable[JaxprEqn], callers: Sequence[JaxprEqn]) -> None:
        """A body that is called many times is described once."""
        for eqn in eqns:
            if eqn.primitive is kernel_p:
                self._add_kernel(eqn, callers)
            elif eqn.primitive is fusion.fused_p:
                self._add_fused(eqn, callers)
            else:
                for body in (x for x in jaxprs_in_params(eqn.params) if id(x) not in self._seen):
                    self._seen.add(id(body))
                    self.add(body.eqns, (*callers, eqn))

    def _add_kernel(self, eqn: JaxprEqn, callers: Sequence[JaxprEqn]) -> None:
        call, operands = eqn.params["call"], [x.aval for x in eqn.invars]
        launch, error = route.choose(call, operands, _site(eqn, self.is_whole and not callers))
        line = jaxprs.user_line(functools.reduce(jaxprs.blamed, reversed(callers), eqn))
        title = f"{call.program.name}({_types(operands)}) -> {_types(call.results())}"
        title += f" ({line})" if line else ""
        if launch.plain:
            fix = f" To run it natively, {error.fix}." if error else ""
            self.left.append(f"{title} runs as {launch.summary}.{fix}")
        else:
            self.kernels.append((title, launch))

    def _add_fused(self, eqn: JaxprEqn, callers: Sequence[JaxprEqn]) -> None:
        program = eqn.params["program"]
        with eqn.ctx.manager:
            plan = fusion.Plan(
                program, eqn.params["backend"], _site(eqn, self.is_whole and not callers)
            )
        self.kernels += fusion.kernels_of(program.name, plan)
        self.left += fusion.refusals_of(program.name, plan)
        for step in (x for x in plan.steps if x in plan.refusals):
            # A loop that stays with XLA as a whole has one line, and not one for each of its steps.
            inner = _Report([], [])
            inner.add([plan.equation(step)], step.callers)
            self.kernels += inner.kernels
            self.left += inner.left if inner.kernels or not step.is_control else ()


def _site(eqn: JaxprEqn, is_whole: bool) -> route.Site:
    mesh = sharding.mesh_of([x.aval for x in eqn.invars])
    devices = math.prod(n for name, n in mesh.shape.items() if name not in mesh.manual_axes)
    gpus = [x for x in jax.local_devices() if x.platform == "gpu"]
    return route.Site(jax.default_backend(), devices, gpus=gpus, is_whole=is_whole)


def _trace(function: Callable[..., Any], args: Any, kwargs: Any) -> ClosedJaxpr:
    """Only JAX arrays and their stand-ins are traced: anything else may be static."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array | jax.ShapeDtypeStruct)}

    def call(traced: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(tree, [traced.get(i, x) for i, x in enumerate(leaves)])
        return function(*args, **kwargs)

    return jax.make_jaxpr(call)(arrays)


def _types(arrays: Any) -> str:
    return ", ".join(f"{x.dtype}{list(x.shape)}" for x in arrays)
