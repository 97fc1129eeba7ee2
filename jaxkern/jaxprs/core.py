"""Making, walking and re-running jaxprs."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var, jaxprs_in_params
from jax.interpreters import partial_eval
from jax.sharding import AbstractMesh

from jaxkern import errors
from jaxkern.errors import Line
from jaxkern.jaxprs import compat

Apply = Callable[[JaxprEqn, list[Any]], Sequence[Any]]

NO_MESH = AbstractMesh((), ())
# Where each control-flow primitive keeps its bodies.
_BODIES = {"scan": ("jaxpr",), "while": ("cond_jaxpr", "body_jaxpr"), "cond": ("branches",)}
_SETUP = ("reshape", "broadcast_in_dim", "squeeze")
_SPREADS = ("broadcast_in_dim", "convert_element_type", "pvary", "reshard")
_HAS_COLLECTIVES: weakref.WeakKeyDictionary[Jaxpr, bool] = weakref.WeakKeyDictionary()
# For each primitive of ours, from its parameters to the `Program` that it holds.
PROGRAMS: dict[Primitive, Callable[[Mapping[str, Any]], Any]] = {}


def bare(x: Any, shape: Sequence[Any] | None = None, dtype: Any = None) -> ShapedArray:
    """An array's type, without a word of any mesh."""
    shape, is_weak = x.shape if shape is None else tuple(shape), getattr(x, "weak_type", False)
    with jax.sharding.use_abstract_mesh(NO_MESH):
        return ShapedArray(shape, x.dtype if dtype is None else dtype, is_weak)


def trace(function: Callable[..., Any], avals: Sequence[Any]) -> ClosedJaxpr:
    """The jaxpr, free of the caller's mesh."""
    with jax.sharding.use_abstract_mesh(NO_MESH):
        return trace_in_place(function, list(map(bare, avals)))[0]


def trace_in_place(function: Callable[..., Any], avals: Sequence[Any]) -> tuple[ClosedJaxpr, Any]:
    """The jaxpr and the tree of its results. It is traced anew: a closure may have changed."""
    with jax.disable_jit(False):
        jaxpr, results = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*avals)
    return jaxpr, jax.tree.structure(results)


@contextlib.contextmanager
def standard_settings(x64: bool) -> Iterator[None]:
    """What our own functions are traced under. The flags at lowering need not be the caller's."""
    with (
        jax.enable_x64(x64),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def generator_of(eqn: JaxprEqn) -> contextlib.AbstractContextManager[None]:
    """The setting that an equation's random bits depend on, as it was when that was traced."""
    with eqn.ctx.manager:
        return jax.threefry_partitionable(jax.threefry_partitionable.value)


def has_64_bits(dtypes: Sequence[Any]) -> bool:
    return any(str(x) in ("int64", "uint64", "float64", "complex128") for x in set(dtypes))


def type_of(atom: Any) -> ShapedArray:
    """The type of a variable or a literal. In a kernel it is always an array."""
    return atom.aval


@functools.cache
def no_debug_info() -> Any:
    return jax.make_jaxpr(lambda: ())().jaxpr.debug_info.with_unknown_names()


def from_equations(
    inputs: Sequence[Any], outputs: Sequence[Any], eqns: Sequence[JaxprEqn]
) -> Jaxpr:
    effects = frozenset[Any]().union(*(x.effects for x in eqns))
    return Jaxpr((), inputs, outputs, eqns, effects, no_debug_info())


def prune(
    jaxpr: ClosedJaxpr, used: Sequence[bool], keep_inputs: bool = False
) -> tuple[ClosedJaxpr, list[bool]]:
    """The jaxpr of the used outputs alone, and which inputs it still takes."""
    pruned, needed = partial_eval.dce_jaxpr(jaxpr.jaxpr, used, instantiate=keep_inputs)
    return ClosedJaxpr(pruned, jaxpr.consts), needed


def callee(eqn: JaxprEqn) -> ClosedJaxpr:
    """The jaxpr of one of `compat.CALLS`."""
    return compat.closed(eqn.params["call_jaxpr" if "call_jaxpr" in eqn.params else "jaxpr"])


def bodies(name: str, params: Mapping[str, Any]) -> Sequence[ClosedJaxpr]:
    """Those of a loop or a branch; none for any other primitive."""
    found = [params[key] for key in _BODIES.get(name, ())]
    return found[0] if name == "cond" else found


def steady_inputs(eqn: JaxprEqn) -> list[int]:
    """For each of its `bodies`, how many of the first inputs are the same in every step."""
    name, params = eqn.primitive.name, eqn.params
    if name == "while":
        return [params["cond_nconsts"], params["body_nconsts"]]
    return [compat.scan_counts(params)[0] if name == "scan" else 0] * len(bodies(name, params))


def with_bodies(name: str, params: Mapping[str, Any], new: Sequence[Any]) -> dict[str, Any]:
    values = [tuple(new)] if name == "cond" else new
    return {**params, **dict(zip(_BODIES[name], values, strict=True))}


def program_in(eqn: JaxprEqn) -> Any:
    """The `Program` of a kernel or of a fused function. None for any other equation."""
    return PROGRAMS[eqn.primitive](eqn.params) if eqn.primitive in PROGRAMS else None


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every equation, at any depth. A body that is called many times is walked once."""
    return within(*jaxpr.eqns)


def has_loops(jaxpr: ClosedJaxpr) -> bool:
    return any(x.primitive.name in ("scan", "while") for x in equations(jaxpr.jaxpr))


def inner_jaxprs(eqn: JaxprEqn) -> Iterable[Jaxpr]:
    program = program_in(eqn)
    return [program.jaxpr.jaxpr] if program else jaxprs_in_params(eqn.params)


def within(*eqns: JaxprEqn) -> Iterator[JaxprEqn]:
    """These equations, and those inside them."""
    seen: set[int] = set()

    def walk(eqns: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
        for eqn in eqns:
            yield eqn
            for inner in inner_jaxprs(eqn):
                if id(inner) not in seen:
                    seen.add(id(inner))
                    yield from walk(inner.eqns)

    return walk(eqns)


def is_bound_to_its_place(eqn: JaxprEqn) -> bool:
    """Whether it has an effect or a collective, or a rule that cannot wait for a derivative."""
    if eqn.effects or compat.is_collective(eqn) or has_bound_rule(eqn):
        return True
    # A shard_map binds the names that are used inside it.
    inner = () if eqn.primitive.name == "shard_map" else jaxprs_in_params(eqn.params)
    return any(map(_has_collectives, inner))


def _has_collectives(jaxpr: Jaxpr) -> bool:
    if jaxpr not in _HAS_COLLECTIVES:
        _HAS_COLLECTIVES[jaxpr] = any(map(is_bound_to_its_place, jaxpr.eqns))
    return _HAS_COLLECTIVES[jaxpr]


def has_bound_rule(eqn: JaxprEqn) -> bool:
    """Whether JAX must see its custom derivative itself.

    A kernel traces that later, when the axis of a `lax.psum` in it may no longer be in scope.
    """
    if compat.has_only_vjp(eqn):
        return True
    if eqn.primitive.name not in compat.CUSTOM_RULES or not compat.has_named_axes():
        return False

    def pulled_back(*args: Any) -> Any:
        varying = [type_of(x).manual_axis_type.varying for x in eqn.invars]
        # JAX itself sums the cotangent of an operand that shards share. That is not the rule's sum.
        moving = {
            i: args[i]
            for i in range(eqn.params.get("num_consts", 0), len(args))
            if all(varying[i] >= other for other in varying)
        }
        results, back = jax.vjp(
            lambda moved: bind(eqn, [moved.get(i, x) for i, x in enumerate(args)]), moving
        )
        return back(results)

    try:
        derived, _ = trace_in_place(pulled_back, [x.aval for x in eqn.invars])
    except Exception:
        # A fault of the rule's own is raised if a derivative is ever taken.
        return False
    return any(map(compat.is_collective, equations(derived.jaxpr)))


def zero_outputs(jaxpr: ClosedJaxpr) -> tuple[bool, ...]:
    """Which outputs are plain zeros, as JAX makes of a tangent that is symbolically zero."""
    zeros = set[Var]()

    def is_zero(atom: Any) -> bool:
        if isinstance(atom, Literal):
            return type_of(atom).dtype == jax.dtypes.float0 or not np.any(atom.val)
        return atom in zeros

    for eqn in jaxpr.jaxpr.eqns:
        if eqn.primitive.name in _SPREADS and is_zero(eqn.invars[0]):
            zeros.update(eqn.outvars)
    return tuple(map(is_zero, jaxpr.jaxpr.outvars))


def is_one_step(nest: Sequence[Jaxpr]) -> bool:
    """Whether each of these only calls the next, and the last has one equation that computes."""
    work = [[x.primitive.name for x in own.eqns if x.primitive.name not in _SETUP] for own in nest]
    return set(map(len, work)) == {1} and all(name in compat.CALLS for (name,) in work[:-1])


def frames_of(eqn: JaxprEqn) -> list[Line]:
    """Where an equation was traced, innermost first."""
    traceback = eqn.source_info.traceback
    frames: Any = traceback.frames if traceback else ()
    return [Line(frame.file_name, frame.line_num) for frame in frames]


def user_line(eqn: JaxprEqn) -> Line | None:
    return errors.user_line(frames_of(eqn))


def blamed(eqn: JaxprEqn, call: JaxprEqn) -> JaxprEqn:
    """An equation, or the call that it is in, whichever has the user's line for it.

    JAX shares the trace of a library's function, so that may hold another caller's line.
    """
    paths = (x.debug_info.func_filename for x in jaxprs_in_params(call.params))
    is_users = any(path and not errors.is_library(path) for path in paths)
    return eqn if is_users or user_line(call) in frames_of(eqn) else call


def bind(eqn: JaxprEqn, args: Sequence[Any], params: Mapping[str, Any] | None = None) -> list[Any]:
    """Applies an equation's primitive to other arguments."""
    params = eqn.primitive.get_bind_params(dict(eqn.params if params is None else params))
    is_random = eqn.primitive.name.startswith("random_")
    generator = generator_of(eqn) if is_random else contextlib.nullcontext()
    with source_info_util.user_context(eqn.source_info.traceback), generator:
        results = eqn.primitive.bind(*args, **params)
    return list(results) if eqn.primitive.multiple_results else [results]


def rebind(eqn: JaxprEqn, args: Sequence[Any], apply: Apply) -> list[Any]:
    """Like `bind`, but `apply` runs the equations in a jit, a checkpoint, a loop or a branch."""
    name = eqn.primitive.name

    def retraced(body: ClosedJaxpr) -> ClosedJaxpr:
        return trace(lambda *xs: run(body, xs, apply), body.in_avals)

    if old := bodies(name, eqn.params):
        return bind(eqn, args, with_bodies(name, eqn.params, list(map(retraced, old))))
    if name not in compat.CALLS or name in compat.CUSTOM_RULES:
        return bind(eqn, args)
    if name == "remat2":
        options = {key: eqn.params[key] for key in ("policy", "prevent_cse")}
        return jax.checkpoint(lambda *xs: run(callee(eqn), xs, apply), **options)(*args)
    return run(callee(eqn), args, apply)


def can_restage(eqn: JaxprEqn) -> bool:
    """`lax` has no public form of a loop with a batched test, or of a branch for each platform."""
    name, params = eqn.primitive.name, eqn.params
    if name == "while":
        return not params["cond_jaxpr"].out_avals[0].shape
    return name == "scan" or (name == "cond" and not params.get("branches_platforms"))


def restaged(
    eqn: JaxprEqn, args: Sequence[Any], run_body: Callable[[ClosedJaxpr, list[Any]], list[Any]]
) -> list[Any]:
    """Makes a loop or a branch again, with `run_body` for its bodies, closures and all."""
    name, params, args = eqn.primitive.name, eqn.params, list(args)
    if name == "cond":
        branches = [functools.partial(run_body, x) for x in params["branches"]]
        return lax.switch(args[0], branches, args[1:])
    if name == "while":
        split, first = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return lax.while_loop(
            lambda carry: run_body(params["cond_jaxpr"], args[:split] + carry)[0],
            lambda carry: run_body(params["body_jaxpr"], args[split:first] + carry),
            args[first:],
        )
    first, count = compat.scan_counts(params)

    def step(carry: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
        results = run_body(params["jaxpr"], args[:first] + carry + inputs)
        return results[:count], results[count:]

    options = {key: params[key] for key in ("length", "reverse", "unroll")}
    carry, outputs = lax.scan(step, args[first : first + count], args[first + count :], **options)
    return [*carry, *outputs]


def run(
    jaxpr: ClosedJaxpr,
    args: Sequence[Any],
    apply: Apply = bind,
    consts: Sequence[Any] | None = None,
) -> list[Any]:
    """Evaluates a jaxpr, with `apply` for each equation."""
    inner = jaxpr.jaxpr
    values = dict(zip(inner.invars, args, strict=True))
    values.update(zip(inner.constvars, jaxpr.consts if consts is None else consts, strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for eqn in inner.eqns:
        values.update(zip(eqn.outvars, apply(eqn, [read(x) for x in eqn.invars]), strict=True))
    return [read(x) for x in inner.outvars]
