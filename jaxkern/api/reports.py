"""Says how a function's kernels would run."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

from jaxkern import fusion, jaxprs
from jaxkern.errors import Line
from jaxkern.primitive import route, sharding
from jaxkern.primitive.core import kernel_p
from jaxkern.schedule.launch import Launch


def explain(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Describes a call of `fun` without running it.

    First comes each kernel, with your line and its schedule. Then comes what stays with XLA, and
    why. The kernels' source is last.
    """
    with route.noting() as fallbacks:
        jaxpr = _trace(fun, args, kwargs)
    jaxpr, _ = jaxprs.prune(jaxpr, [True] * len(jaxpr.out_avals))
    report = _Report(fallbacks)
    report.add(jaxpr.jaxpr.eqns, (), [jaxpr.jaxpr])
    return str(report)


class _Report:
    """`left` has a line for each thing that stays with XLA."""

    def __init__(self, left: list[str]) -> None:
        self.left = left
        # By the identity of an equation, which a body that is called many times repeats.
        self._places: dict[int, _Places] = {}
        self._fused: dict[int, list[tuple[str, Launch]]] = {}
        self._barren: set[int] = set()

    def kernels(self) -> list[tuple[str, Launch]]:
        """What each computes, and how."""
        own = [(x.title, x.launch) for x in self._places.values() if not x.launch.plain]
        return own + [x for found in self._fused.values() for x in found]

    def refusals(self) -> list[str]:
        own = (x for x in self._places.values() if x.launch.plain)
        return [*self.left, *(f"{x.title} {x.refusal}" for x in own)]

    def __str__(self) -> str:
        numbered, left = list(enumerate(self.kernels(), 1)), dict.fromkeys(self.refusals())
        lines = [f"It calls {len(numbered) or 'no'} kernel{'s' * (len(numbered) > 1)}."]
        lines += [f"{i}. {title}\n   It runs as {x.summary}." for i, (title, x) in numbered]
        lines += ["With XLA:"] * bool(left) + [f"- {x}" for x in left]
        lines += [f"\nThe source of kernel {i}:\n{x.source()}" for i, (_, x) in numbered]
        return "\n".join(lines)

    def add(
        self, eqns: Iterable[JaxprEqn], callers: Sequence[JaxprEqn], nest: Sequence[Jaxpr]
    ) -> bool:
        """`nest` has the jaxprs that the equations are in. Returns whether any is ours."""
        has_ours = False
        for eqn in eqns:
            if eqn.primitive is kernel_p:
                if id(eqn) not in self._places:
                    self._places[id(eqn)] = _Places(eqn, _site(eqn, nest))
                self._places[id(eqn)].add(callers)
            elif eqn.primitive is fusion.fused_p and id(eqn) not in self._fused:
                self._add_fused(eqn, nest)
            has_ours |= eqn.primitive in (kernel_p, fusion.fused_p)
            for body in (x for x in _bodies_here(eqn) if id(x) not in self._barren):
                if self.add(body.eqns, (*callers, eqn), (*nest, body)):
                    has_ours = True
                else:
                    self._barren.add(id(body))
        return has_ours

    def _add_fused(self, eqn: JaxprEqn, nest: Sequence[Jaxpr]) -> None:
        program = eqn.params["program"]
        with eqn.ctx.manager:
            plan = fusion.Plan(program, eqn.params["backend"], _site(eqn, nest))
        self._fused[id(eqn)] = found = list(fusion.kernels_of(program.name, plan))
        self.left += fusion.refusals_of(program.name, plan)
        for step in (x for x in plan.steps if x in plan.refusals):
            # A loop that stays with XLA as a whole has one line, and not one for each of its steps.
            inner = _Report([])
            inner.add([plan.equation(step)], step.callers, nest)
            found += inner.kernels()
            self.left += inner.refusals() if inner.kernels() or not step.is_control else ()


class _Places:
    """A kernel's equation, and the user's line for each time that it is reached."""

    def __init__(self, eqn: JaxprEqn, site: route.Site) -> None:
        self._eqn, self._call = eqn, eqn.params["call"]
        self._operands = [x.aval for x in eqn.invars]
        self._lines: list[Line | None] = []
        self.launch, error = route.choose(self._call, self._operands, site)
        self.refusal = f"runs as {self.launch.summary}."
        if error:
            self.refusal = route.refusal(self._call.backend, error)

    def add(self, callers: Sequence[JaxprEqn]) -> None:
        """If only JAX calls it, the line is that of a caller, or one of the kernel's own."""
        blamed = functools.reduce(jaxprs.blamed, reversed(callers), self._eqn)
        near = (blamed, *reversed(callers), *self._call.program.jaxpr.jaxpr.eqns)
        self._lines.append(next(filter(None, map(jaxprs.user_line, near)), None))

    @property
    def title(self) -> str:
        name, results = self._call.program.name, _types(self._call.results())
        lines, count = fusion.some(str(x) for x in self._lines if x), len(self._lines)
        title = f"{name}({_types(self._operands)}) -> {results}" + f" ({lines})" * bool(lines)
        return title + f", in {count:,} places" * (count > 1)


def _bodies_here(eqn: JaxprEqn) -> list[Jaxpr]:
    """Of `lax.platform_dependent`, only the branch for this platform."""
    bodies = list(jaxprs_in_params(eqn.params))
    if not (platforms := eqn.params.get("branches_platforms")):
        return bodies
    here = "cuda" if jax.default_backend() == "gpu" else jax.default_backend()
    return [x for x, own in zip(bodies, platforms, strict=True) if not own or here in own][:1]


def _site(eqn: JaxprEqn, nest: Sequence[Jaxpr]) -> route.Site:
    mesh = sharding.mesh_of([x.aval for x in eqn.invars])
    devices = math.prod(n for name, n in mesh.shape.items() if name not in mesh.manual_axes)
    gpus = [x for x in jax.local_devices() if x.platform == "gpu"]
    return route.Site(jax.default_backend(), devices, gpus=gpus, is_whole=jaxprs.is_one_step(nest))


def _trace(function: Callable[..., Any], args: Any, kwargs: Any) -> ClosedJaxpr:
    """Only JAX arrays and their stand-ins are traced: anything else may be static."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = [x if isinstance(x, jax.Array | jax.ShapeDtypeStruct) else None for x in leaves]

    # JAX's errors then name the user's function and its arguments.
    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        traced = iter(jax.tree.leaves((args, kwargs)))
        mixed = [x if own is None else next(traced) for x, own in zip(leaves, arrays, strict=True)]
        args, kwargs = jax.tree.unflatten(tree, mixed)
        return function(*args, **kwargs)

    args, kwargs = jax.tree.unflatten(tree, arrays)
    return jax.make_jaxpr(call)(*args, **kwargs)


def _types(arrays: Any) -> str:
    return ", ".join(f"{x.dtype}{list(x.shape)}" for x in arrays)
