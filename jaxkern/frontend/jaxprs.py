"""Making, walking and re-running jaxprs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from jax.interpreters import partial_eval
from jax.sharding import AbstractMesh

from jaxkern import compat, errors
from jaxkern.errors import Line

Apply = Callable[[JaxprEqn, list[Any]], Sequence[Any]]

NO_MESH = AbstractMesh((), ())
# Where each control-flow primitive keeps its bodies.
_BODIES = {"scan": ("jaxpr",), "while": ("cond_jaxpr", "body_jaxpr"), "cond": ("branches",)}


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


def from_equations(
    inputs: Sequence[Any], outputs: Sequence[Any], eqns: Sequence[JaxprEqn]
) -> Jaxpr:
    info = jax.make_jaxpr(lambda: ())().jaxpr.debug_info.with_unknown_names()
    effects = frozenset[Any]().union(*(x.effects for x in eqns))
    return Jaxpr((), inputs, outputs, eqns, effects, info)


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


def with_bodies(name: str, params: Mapping[str, Any], new: Sequence[ClosedJaxpr]) -> dict[str, Any]:
    values = [tuple(new)] if name == "cond" else new
    return {**params, **dict(zip(_BODIES[name], values, strict=True))}


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every equation, at any depth. A body that is called many times is walked once."""
    seen: set[int] = set()

    def walk(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
        for eqn in jaxpr.eqns:
            yield eqn
            for inner in jaxprs_in_params(eqn.params):
                if id(inner) not in seen:
                    seen.add(id(inner))
                    yield from walk(inner)

    return walk(jaxpr)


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
