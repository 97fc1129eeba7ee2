"""From the user's function to a program, with errors that name the cause and the fix."""

import contextlib
import dataclasses
import math
import traceback
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var
from jax.sharding import NamedSharding, PartitionSpec

from jaxkern import errors, jaxprs
from jaxkern.errors import Unsupported
from jaxkern.frontend import axes, closures, steps
from jaxkern.frontend.program import Flags, Origin, Program
from jaxkern.ir.builder import TooLarge
from jaxkern.ir.graph import Shape
from jaxkern.jaxprs import compat, type_of

# How many calls deep a Python scalar is followed, to find the type that it is cast to.
_FOLLOWED_CALLS = 4


@dataclasses.dataclass(frozen=True)
class Trace:
    """A function's jaxpr, as it was traced.

    Attributes:
      is_tied: its types name the axes of a mesh.
      error: why it must run where it was traced, as plain JAX.
    """

    jaxpr: ClosedJaxpr
    result_tree: Any
    is_tied: bool
    error: Unsupported | None

    def retrace(self, function: Callable[..., Any], avals: Sequence[Any]) -> ClosedJaxpr:
        if self.error and self.is_tied:
            return jaxprs.trace_in_place(function, avals)[0]
        return jaxprs.trace(function, avals)

    def opened(self, passed: Flags) -> ClosedJaxpr:
        """The jaxpr that takes some closed-over values as its last inputs."""
        jaxpr, own = self.jaxpr, len(self.jaxpr.in_avals)
        # The user may change an array of NumPy's before a derivative is traced.
        kept = [np.array(x) if isinstance(x, np.ndarray) else x for x in jaxpr.consts]
        unties = self.is_tied and not self.error

        def function(*args: Any) -> list[Any]:
            given = iter(args[own:])
            consts = [next(given) if flag else x for flag, x in zip(passed, kept, strict=True)]
            return jaxprs.run(jaxpr, args[:own], closures.untied if unties else jaxprs.bind, consts)

        extra = compress(map(type_of, jaxpr.jaxpr.constvars), passed)
        return (
            self.retrace(function, [*jaxpr.in_avals, *extra]) if jaxpr.consts or unties else jaxpr
        )


def item_type(x: Any, shape: Sequence[Any]) -> ShapedArray:
    """That of a piece of an array, on the mesh that the caller is on."""
    aval = x if isinstance(x, ShapedArray) else jax.typeof(x)
    mesh, place = jax.sharding.get_abstract_mesh(), {}
    if not mesh.empty and aval.manual_axis_type.varying:
        sharding = NamedSharding(mesh, PartitionSpec())
        place = {"sharding": sharding, "manual_axis_type": aval.manual_axis_type}
    return ShapedArray(tuple(shape), aval.dtype, aval.weak_type, **place)


def trace(function: Callable[..., Any], avals: Sequence[ShapedArray]) -> Trace:
    """A program knows of no mesh, so that it serves every shard. It is traced so, if it can be."""
    is_on_mesh = not jax.sharding.get_abstract_mesh().empty
    if is_on_mesh and (found := _without_mesh(function, avals)):
        return found
    jaxpr, tree = jaxprs.trace_in_place(function, avals)
    is_tied = is_on_mesh or closures.is_tied(jaxpr)
    if _is_bound_to_its_place(jaxpr):
        error = Unsupported(
            "it has side effects or collectives, such as jax.debug.print or lax.psum",
            "move them outside it",
        )
        effectful = list(filter(jaxprs.is_bound_to_its_place, jaxprs.equations(jaxpr.jaxpr)))
        if any(map(compat.has_only_vjp, effectful)):
            error = Unsupported("it maps a rule of jax_custom_vjp3", "use JAX 0.12 or later")
        error.line = errors.user_line(x for eqn in effectful[::-1] for x in jaxprs.frames_of(eqn))
        return Trace(jaxpr, tree, is_tied, error)
    if is_tied and not closures.can_untie(jaxpr):
        error = Unsupported(
            "it has a jax.custom_vjp, and closes over an array that is split over devices",
            "pass that array as an argument",
        )
        return Trace(jaxpr, tree, True, error)
    return Trace(jaxpr, tree, is_tied, None)


def _without_mesh(function: Callable[..., Any], avals: Sequence[ShapedArray]) -> Trace | None:
    try:
        with jax.sharding.use_abstract_mesh(jaxprs.NO_MESH):
            jaxpr, tree = jaxprs.trace_in_place(function, list(map(jaxprs.bare, avals)))
    except Exception:
        # It names the mesh's axes. Any fault of its own is raised again when it is traced there.
        return None
    is_free = not (_is_bound_to_its_place(jaxpr) or closures.is_tied(jaxpr))
    return Trace(jaxpr, tree, False, None) if is_free else None


def _is_bound_to_its_place(jaxpr: ClosedJaxpr) -> bool:
    # A Ref that is made and used inside leaves the jaxpr as a whole without an effect.
    pure = (x for x in jaxpr.jaxpr.eqns if not x.effects)
    return bool(jaxpr.effects) or any(map(jaxprs.is_bound_to_its_place, pure))


def program_of(
    origin: Origin, jaxpr: ClosedJaxpr, inputs: Flags = (), outputs: Flags = ()
) -> Program:
    """`inputs` and `outputs` say which are rows."""
    made = (x for eqn in jaxprs.equations(jaxpr.jaxpr) for x in eqn.outvars)
    dtypes = [getattr(x.aval, "dtype", None) for x in (*jaxpr.jaxpr.invars, *made)]
    return Program(
        origin,
        jaxpr,
        inputs or (False,) * len(jaxpr.in_avals),
        outputs or (False,) * len(jaxpr.out_avals),
        x64=jax.enable_x64.value or jaxprs.has_64_bits(dtypes),
    )


@dataclasses.dataclass(frozen=True)
class Traced:
    """The program of an element-wise or row kernel. Its last inputs are closed-over values.

    Attributes:
      closed_over: each is a row, a table, or an array that broadcasts with the operands.
      result_types: as the function gave them.
      least_shape: the shape that closed-over arrays give the results, whatever the operands'.
    """

    program: Program
    closed_over: Sequence[Any]
    result_types: Sequence[ShapedArray]
    result_tree: Any
    error: Unsupported | None
    least_shape: Shape


def trace_kernel(
    origin: Origin, function: Callable[..., Any], avals: Sequence[ShapedArray], row: Shape | None
) -> Traced:
    """`row` has the sizes of the row's axes. It is None for an element-wise kernel."""
    row_length = None if row is None else math.prod(row)
    found = _explained(origin.name, function, avals)
    jaxpr, results = found.jaxpr, found.jaxpr.out_avals
    wrong = [x.shape for x in results if x.ndim > (row_length is not None)]
    # An element-wise function that is given a closed-over array, as in x * w, returns an array.
    broadcasts = bool(wrong) and row_length is None and any(x.ndim for x in jaxpr.consts)
    if not results or (wrong and not broadcasts):
        raise _bad_result(origin.name, wrong, row_length)

    def is_row(aval: Any) -> bool:
        return row_length not in (None, 1) and aval.shape == (row_length,)

    rows = tuple(map(is_row, avals)), tuple(map(is_row, results))
    # With one axis, a row and a vector of its length are laid out alike.
    if len(row or ()) > 1 and any(rows[1]):
        rows = rows[0], _follow_the_row(function, jaxpr, *rows)
    closed_rows = _closed_over_rows(jaxpr, *rows) if any(map(is_row, jaxpr.consts)) else None
    closed_rows = closed_rows or (False,) * len(jaxpr.consts)
    passed = tuple(
        broadcasts or flag or not x.ndim or isinstance(x, jax.core.Tracer) or _is_split(x)
        for x, flag in zip(jaxpr.consts, closed_rows, strict=True)
    )
    values, opened = list(compress(jaxpr.consts, passed)), found.opened(passed)
    least: Shape = ()
    if broadcasts:
        opened, least = _on_one_element(origin.name, found, opened)
    if row_length is not None:
        opened = _with_scalars(found, opened, len(avals))
    inputs = rows[0] + tuple(compress(closed_rows, passed))
    program = program_of(origin, _cast_outside(found, opened), inputs, rows[1])
    types = opened.out_avals if broadcasts else results
    values = [np.array(x) if isinstance(x, np.ndarray) else x for x in values]
    return Traced(program, values, types, found.result_tree, found.error, least)


def _follow_the_row(
    function: Callable[..., Any], jaxpr: ClosedJaxpr, inputs: Flags, outputs: Flags
) -> Flags:
    """Which of the results that are as long as the row would be so at another length too.

    Four statistics of a row of four are no row.
    """
    (length,) = next(compress(jaxpr.out_avals, outputs)).shape
    given = zip(jaxpr.in_avals, inputs, strict=True)
    # A multiple, because the function may cut the row into equal pieces.
    longer = [item_type(x, (2 * length,)) if is_row else x for x, is_row in given]
    with contextlib.suppress(Exception):
        pairs = zip(trace(function, longer).jaxpr.out_avals, outputs, strict=True)
        return tuple(flag and x.shape == (2 * length,) for x, flag in pairs)
    # It takes only this length, as when it closes over a weight for each entry.
    block = steps.flatten(jaxpr)
    kept = axes.keeping_extent(block, compress(block.inputs, inputs))
    return tuple(flag and x in kept for x, flag in zip(block.outputs, outputs, strict=True))


def _is_split(x: Any) -> bool:
    return any(jax.typeof(x).sharding.spec.partitions)


def _closed_over_rows(jaxpr: ClosedJaxpr, inputs: Flags, outputs: Flags) -> Flags | None:
    """Which closed-over vectors the function combines with its row."""
    consts = [steps.var_of(x.aval) for x in jaxpr.jaxpr.constvars]
    try:
        block = steps.flatten(jaxpr, consts)
    except TooLarge:
        return None
    rows = axes.row_axes(block, compress((*block.inputs, *block.outputs), inputs + outputs))
    return tuple(x.ndim == 1 and (x, 0) in rows for x in consts)


def _on_one_element(name: str, found: Trace, jaxpr: ClosedJaxpr) -> tuple[ClosedJaxpr, Shape]:
    """The jaxpr for one element of the closed-over arrays, and the shape of its results."""
    scalars = [item_type(x, ()) for x in jaxpr.in_avals]
    try:
        shape = jnp.broadcast_shapes(*(x.shape for x in (*jaxpr.in_avals, *jaxpr.out_avals)))
        return found.retrace(
            lambda *xs: jaxprs.run(jaxpr, xs, closures.on_one_element), scalars
        ), shape
    except (closures.NotElementwise, ValueError):
        raise TypeError(
            f"{name}() returned an array of shape {max(x.shape for x in jaxpr.out_avals)}. An "
            "element-wise kernel returns scalars. Pass the closed-over arrays that should "
            "broadcast as arguments, or use jaxkern.vmap for items that are arrays."
        ) from None


def _with_scalars(found: Trace, jaxpr: ClosedJaxpr, operands: int) -> ClosedJaxpr:
    """A row kernel sees one value for the row as an array of length 1. Its program has a scalar."""
    avals = [
        item_type(x, ()) if x.shape == (1,) and i < operands else x
        for i, x in enumerate(jaxpr.in_avals)
    ]

    def function(*args: Any) -> list[Any]:
        given = [
            jax.lax.reshape(x, aval.shape) for x, aval in zip(args, jaxpr.in_avals, strict=True)
        ]
        results = zip(jaxprs.run(jaxpr, given), jaxpr.out_avals, strict=True)
        return [jax.lax.reshape(y, ()) if aval.shape == (1,) else y for y, aval in results]

    has_ones = any(x.shape == (1,) for x in (*jaxpr.in_avals[:operands], *jaxpr.out_avals))
    return found.retrace(function, avals) if has_ones else jaxpr


def _cast_outside(found: Trace, jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """Gives each Python scalar the one dtype that the program casts it to.

    `x - 2` and `x - 2.0` then share a library with `x - y`, and an int64 does not halve the lanes.
    """
    avals = list(jaxpr.in_avals)
    for i, var in enumerate(jaxpr.jaxpr.invars if not found.error else ()):
        if avals[i].weak_type and not avals[i].shape and len(types := _uses(jaxpr, var)) == 1:
            avals[i] = types.pop()
    if avals == list(jaxpr.in_avals):
        return jaxpr

    def apply(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        pairs = zip(args, eqn.invars, strict=True)
        if _is_jit(eqn) and any(isinstance(v, Var) and jax.typeof(x) != v.aval for x, v in pairs):
            return jaxprs.rebind(eqn, args, apply)
        return jaxprs.bind(eqn, args)

    return jaxprs.trace(lambda *args: jaxprs.run(jaxpr, args, apply), avals)


def _is_jit(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "jit"


def _uses(jaxpr: ClosedJaxpr, var: Var, depth: int = 0) -> set[Any]:
    """The types that a variable is used as."""
    types = {var.aval for x in jaxpr.jaxpr.outvars if x is var}
    for eqn in jaxpr.jaxpr.eqns:
        for i in (i for i, x in enumerate(eqn.invars) if x is var):
            if _is_jit(eqn) and depth < _FOLLOWED_CALLS:
                body = jaxprs.callee(eqn)
                types |= _uses(body, body.jaxpr.invars[i], depth + 1)
            else:
                is_cast = eqn.primitive.name == "convert_element_type"
                types.add((eqn.outvars[0] if is_cast else var).aval)
    return types


def _explained(name: str, function: Callable[..., Any], avals: Sequence[ShapedArray]) -> Trace:
    try:
        return trace(function, avals)
    except jax.errors.TracerBoolConversionError as error:
        raise TypeError(
            f"{name}() branches on a traced value{_where(error)}. A kernel runs on many elements "
            "at once: use jnp.where(condition, a, b), or pass a Python number or bool as a keyword "
            "argument to make it static."
        ) from error
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            f"{name}() needs the concrete value of a traced one{_where(error)}. Use jax.numpy in "
            "place of NumPy and math, or pass a Python number as a keyword argument to make it "
            "static."
        ) from error
    except (TypeError, ValueError) as error:
        dtypes = ", ".join(str(aval.dtype) for aval in avals)
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(
            f"{name}() does not take these operands, of dtypes ({dtypes}){_where(error)}: "
            f"{str(error).rstrip('.')}. Check the call, or cast the operands with astype()."
        ) from error


def _where(error: Exception) -> str:
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    line = errors.user_line(errors.Line(frame.f_code.co_filename, n) for frame, n in frames)
    return f" ({line})" if line else ""


def _bad_result(name: str, shapes: list[Any], row_length: Any) -> TypeError:
    got = f"an array of shape {shapes[0]}" if shapes else "no array"
    if row_length is None:
        rule = "An element-wise kernel returns scalars: use jaxkern.vmap for items that are arrays."
    else:
        rule = "A row kernel returns scalars or vectors: flatten it, or use jaxkern.vmap."
    return TypeError(f"{name}() returned {got}. {rule} Return a tuple for several results.")
