"""`vmap` and `vectorize`: JAX's own, but with the whole function as one kernel."""

import dataclasses
import functools
import types
from collections.abc import Callable, Hashable, Sequence
from collections.abc import Set as AbstractSet
from typing import Any, Generic, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.api import holdings, reports
from jaxkern.api.items import Item
from jaxkern.frontend.program import Origin
from jaxkern.jaxprs import compat

P = ParamSpec("P")
R = TypeVar("R")


class Mapped(Generic[P, R]):
    """What `vmap`, `vectorize` and `fuse` return."""

    def __init__(self, function: Callable[P, R], mapped: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._mapped = mapped

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._mapped(*args, **kwargs)

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        """It binds as the function that `jax.vmap` returns does."""
        return self if owner is None else types.MethodType(self, owner)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Which back end would run this call, why, and the generated source."""
        return reports.explain(self, *args, **kwargs)

    def __repr__(self) -> str:
        return f"<mapped kernel {name_of(self)}>"


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def _is_none(x: Any) -> bool:
    return x is None


def _axes_of(axes: Any, tree: Any) -> list[int | None]:
    """An axis for each leaf of a tree, from a prefix of that tree."""
    found: list[int | None] = []

    def repeat(axis: int | None, subtree: Any) -> None:
        found.extend([axis] * len(jax.tree.leaves(subtree)))

    jax.tree.map(repeat, axes, tree, is_leaf=_is_none)
    return found


def _count(axes: Any, arguments: Any, axis_size: Any) -> int | None:
    """How many items there are. A type of the user's own may have its mapped axis anywhere."""
    for x, d in zip(jax.tree.leaves(arguments), _axes_of(axes, arguments), strict=True):
        if isinstance(x, jax.Array | np.ndarray) and isinstance(d, int) and -x.ndim <= d < x.ndim:
            return x.shape[d] if isinstance(x.shape[d], int) else None
    return axis_size if isinstance(axis_size, int) else None


def floats_in(arguments: Any) -> list[float]:
    """The Python floats among a call's arguments, if it is outside `jit`."""
    args, kwargs = arguments
    found = () if compat.is_staged() else holdings.reachable([*args, *kwargs.values()])
    return [y for x, held in found for y in (x, *held.values()) if isinstance(y, float)]


def _call_on_item(
    item: Item, function: Callable[..., Any], arguments: Any, is_mapped: Sequence[bool]
) -> Any:
    """`arguments` is (args, kwargs), and `is_mapped` is for its leaves."""
    leaves, tree = jax.tree.flatten(arguments)

    def on_mapped(*mapped: Any) -> Any:
        given = iter(mapped)
        pairs = zip(leaves, is_mapped, strict=True)
        args, kwargs = jax.tree.unflatten(tree, [next(given) if m else x for x, m in pairs])
        return function(*args, **kwargs)

    return item.call(on_mapped, [x for x, m in zip(leaves, is_mapped, strict=True) if m])


def vmap(
    fun: Callable[P, R],
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
) -> Mapped[P, R]:
    """`jax.vmap`, with an item's whole program compiled into one kernel.

    The arguments and the result mean what they do in `jax.vmap`. Where XLA is as fast, XLA runs
    it. So it does if the function has no native form, after one `FallbackWarning`.
    """
    by_jax = functools.partial(
        jax.vmap, in_axes=in_axes, out_axes=out_axes, axis_name=axis_name, axis_size=axis_size
    )
    plain = by_jax(fun)
    if type(fun) is Mapped:
        return Mapped(fun, plain)
    origin = Origin(name_of(fun), rounds_every_step=True)
    prefix = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    def result_axes(tree: Any) -> Sequence[int | None]:
        try:
            axes = _axes_of(out_axes, tree.unflatten([0] * tree.num_leaves))
        except ValueError:
            # jax.vmap is about to say what is wrong with them.
            return [0] * tree.num_leaves
        return [d if isinstance(d, int | None) else 0 for d in axes]

    def mapped(*args: Any, **kwargs: Any) -> Any:
        outside = Item(origin, None, result_axes, compat.is_eager(), floats_in((args, kwargs)))

        @functools.wraps(fun, updated=())
        def on_item(*item_args: Any, **item_kwargs: Any) -> Any:
            arguments = item_args, item_kwargs
            count = _count((prefix, 0), (args, kwargs), axis_size)
            item = dataclasses.replace(outside, count=count)
            is_mapped = [d is not None for d in _axes_of((prefix, 0), arguments)]
            return _call_on_item(item, fun, arguments, is_mapped)

        return by_jax(on_item)(*args, **kwargs)

    return Mapped(fun, mapped)


def vectorize(
    pyfunc: Callable[P, R],
    *,
    excluded: AbstractSet[int | str] = frozenset(),
    signature: str | None = None,
) -> Mapped[P, R]:
    """`jnp.vectorize`, with the function compiled into one kernel as by `vmap`."""
    origin = Origin(name_of(pyfunc), rounds_every_step=True)

    def over(item: Item) -> Callable[..., Any]:
        @functools.wraps(pyfunc, updated=())
        def on_item(*args: Any, **kwargs: Any) -> Any:
            flags = tuple(i not in excluded for i in range(len(args))), False
            is_mapped = list(map(bool, _axes_of(flags, (args, kwargs))))
            return _call_on_item(item, pyfunc, (args, kwargs), is_mapped)

        return jnp.vectorize(on_item, excluded=excluded, signature=signature)

    def mapped(*args: Any, **kwargs: Any) -> Any:
        item = Item(origin, is_eager=compat.is_eager(), floats=floats_in((args, kwargs)))
        return over(item)(*args, **kwargs)

    # This checks the arguments.
    jnp.vectorize(pyfunc, excluded=excluded, signature=signature)
    return Mapped(pyfunc, mapped)
