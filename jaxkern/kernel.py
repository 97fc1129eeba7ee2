"""The decorators."""

import collections
import functools
import inspect
import math
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, overload

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern import config, primitive
from jaxkern.api import methods, reports
from jaxkern.api import operands as checks
from jaxkern.api.jitted import Jitted
from jaxkern.frontend.program import Axes, Call, Origin
from jaxkern.frontend.structure import spelled
from jaxkern.frontend.trace import Traced, item_type, trace_kernel
from jaxkern.ir.graph import Shape

# How many sets of keyword values one kernel keeps compiled, and how many objects it is bound to.
_KEPT_VARIANTS, _KEPT_OWNERS = 256, 16

P = ParamSpec("P")
R = TypeVar("R")


class Kernel(Generic[P, R]):
    """A function of scalars or rows, called on arrays. See `elementwise` and `rowwise`."""

    def __init__(self, function: Callable[P, R], rowwise: bool) -> None:
        if not callable(function):
            raise TypeError(f"A kernel is made from a function; got {type(function).__name__}.")
        functools.update_wrapper(self, function, updated=())
        self._function: Callable[..., Any] = function
        self._rowwise = rowwise
        self._is_method = methods.is_method(function)
        self._classes: tuple[type, ...] = ()
        self._origin = Origin(getattr(function, "__name__", "kernel"))
        self._variant = functools.lru_cache(_KEPT_VARIANTS)(self._make_variant)
        self._plain = self._variant(())
        self._bound: collections.OrderedDict[Hashable, tuple[Kernel, Any]] = (
            collections.OrderedDict()
        )

    @overload
    def __call__(self, /, *operands: P.args, **keywords: P.kwargs) -> R: ...

    # No type can say "the function's parameters, and these keywords too".
    @overload
    def __call__(self, /, *operands: Any, axis: checks.Axis, **keywords: Any) -> R: ...

    @overload
    def __call__(self, /, *operands: Any, donate: bool, **keywords: Any) -> R: ...

    def __call__(self, /, *operands: Any, **keywords: Any) -> Any:
        if self._is_method and operands and isinstance(operands[0], self._classes):
            return self.__get__(operands[0])(*operands[1:], **keywords)
        variant = self._plain
        if keywords:
            statics, keywords = checks.split_keywords(self._origin.name, keywords)
            variant = self._variant(tuple(map(spelled, statics.values())), **statics)
        # The checks run only after a failure, which keeps an eager call as cheap as jit's.
        try:
            return variant.current(*operands, **keywords)
        except (TypeError, ValueError) as error:
            if not checks.has_array_likes((operands, keywords)):
                checks.check_arrays(self._origin.name, operands, keywords)
                checks.check_no_lists(error, operands)
                raise
        operands, keywords = checks.with_arrays((operands, keywords))
        return variant.current(*operands, **keywords)

    def __get__(self, owner: Any, kind: type | None = None) -> "Kernel[..., R]":
        """A method's kernel closes over its `self`. Any other kernel stays as it is in a class."""
        if owner is None or not self._is_method:
            return self
        # It is traced again once an attribute holds another value.
        state = list(methods.state_of(owner))
        key = tuple(map(id, state))
        if (entry := self._bound.pop(key, None)) is None:
            entry = Kernel(self._function.__get__(owner), self._rowwise), state
            entry[0]._origin = self._origin
        if not any(isinstance(x, jax.core.Tracer) for x in state):
            self._bound[key] = entry
            if len(self._bound) > _KEPT_OWNERS:
                self._bound.popitem(last=False)
        return entry[0]

    def __set_name__(self, owner: type, name: str) -> None:
        """So that `Class.method(instance, x)` binds too."""
        self._classes += (owner,)

    def explain(self, /, *operands: Any, **keywords: Any) -> str:
        """Which back end would run this call, why, and the generated source."""
        return reports.explain(self, *operands, **keywords)

    def __repr__(self) -> str:
        return f"<{'row' if self._rowwise else 'element-wise'} kernel {self._origin.name}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        if inspect.ismethod(self._function):
            owner, name = self._function.__self__, self._function.__name__
            if isinstance(inspect.getattr_static(owner, name, None), Kernel):
                return getattr, (owner, name)
        # A decorated function cannot be pickled by name, as its name now means this object.
        name = getattr(self, "__qualname__", "")
        found = functools.reduce(
            lambda scope, part: getattr(scope, part, None),
            name.split("."),
            sys.modules.get(self.__module__),
        )
        return name if found is self else (Kernel, (self._function, self._rowwise))

    def _make_variant(
        self, spelling: Hashable, /, *, donate: bool = False, **statics: Any
    ) -> Jitted:
        """`spelling` is only for the cache, to which 0.0 and -0.0 would be one value."""
        axis = statics.pop("axis", -1) if self._rowwise else ()

        def call(*operands: Any, **keywords: Any) -> tuple[Any, Sequence[Any]]:
            operands, keywords = checks.with_arrays((operands, keywords))
            checks.check_arrays(self._origin.name, operands, keywords)
            arrays, tree = jax.tree.flatten((operands, keywords))

            def function(*leaves: Any) -> Any:
                args, kwargs = jax.tree.unflatten(tree, leaves)
                return self._function(*args, **kwargs, **statics)

            return self._call(function, list(map(primitive.whole, arrays)), axis, bool(donate))

        return Jitted(call, self._origin.name)

    def _call(
        self, function: Callable[..., Any], arrays: list[Any], axis: checks.Axis, donate: bool
    ) -> tuple[Any, Sequence[Any]]:
        """The results, and the values that the function closes over."""
        name = self._origin.name
        shape = checks.broadcast_shape(name, [jnp.shape(x) for x in arrays])
        axes = checks.row_axes(name, axis, shape)
        length = math.prod(shape[d] for d in axes)

        def seen(x: Any) -> Shape:
            sizes = (1,) * (len(shape) - jnp.ndim(x)) + jnp.shape(x)
            row = (length if any(sizes[d] != 1 for d in axes) else 1,)
            return row if self._rowwise and (jnp.ndim(x) or not shape) else ()

        avals = [item_type(x, seen(x)) for x in arrays]
        row = tuple(shape[d] for d in axes) if self._rowwise else None
        traced = trace_kernel(self._origin, function, avals, row)
        program = traced.program
        arrays += _closed_over(traced, [n if d in axes else 1 for d, n in enumerate(shape)])
        owns = program.input_shapes
        domains = [
            jnp.shape(x)[: jnp.ndim(x) - len(own)] for x, own in zip(arrays, owns, strict=True)
        ]
        shape = checks.broadcast_shape(name, [*domains, traced.least_shape])
        with program.settings():
            operands = [
                lax.expand_dims(_cast(x, aval.dtype), range(len(shape) - len(domain)))
                for x, aval, domain in zip(arrays, program.jaxpr.in_avals, domains, strict=True)
            ]
        call = Call.of(program, shape, axes if length != 1 else (), config.current_backend())
        call = call.replace(donated=tuple(range(len(operands))) if donate else ())
        # A result of another length has its own axis, which goes first if the row does.
        leads = tuple(len(own) * (0 in axes) for own in program.output_shapes)
        results = primitive.run(call.replace(result_leads=leads), operands, traced.error)
        results = [
            _in_place_of_row(y, axes, lead) if own else y if aval.ndim else lax.squeeze(y, axes)
            for y, aval, own, lead in zip(
                results, traced.result_types, program.output_shapes, leads, strict=True
            )
        ]
        return jax.tree.unflatten(traced.result_tree, results), traced.closed_over


def _closed_over(traced: Traced, row_shape: Sequence[int]) -> list[Any]:
    rows = traced.program.row_inputs[len(traced.program.row_inputs) - len(traced.closed_over) :]
    values = map(primitive.whole, traced.closed_over)
    return [
        jnp.reshape(x, row_shape) if is_row else x for x, is_row in zip(values, rows, strict=True)
    ]


def _cast(x: Any, dtype: Any) -> Any:
    return x if jax.typeof(x).dtype == dtype else lax.convert_element_type(x, dtype)


def _in_place_of_row(y: Any, axes: Axes, lead: int) -> Any:
    y = lax.squeeze(y, [lead + d for d in axes])
    return y if lead else jnp.moveaxis(y, -1, min(axes, default=-1))


def elementwise(function: Callable[P, R]) -> Kernel[P, R]:
    """Makes a kernel from a function of scalars. A call broadcasts its operands as NumPy does.

    Positional arguments are operands: arrays, or pytrees of them. A keyword argument is an operand
    if it holds an array, and is static otherwise. The function may return a pytree. `donate=True`
    in a call writes the result over the first operand that fits it.
    """
    return Kernel(function, rowwise=False)


def rowwise(function: Callable[P, R]) -> Kernel[P, R]:
    """Makes a kernel from a function of one row of each operand, which returns vectors or scalars.

    `axis=` in a call picks the row: an int, or a tuple of axes that the function sees flattened. An
    operand whose row axis has length 1 gives one value for each row. The rest is as `elementwise`.
    """
    return Kernel(function, rowwise=True)
