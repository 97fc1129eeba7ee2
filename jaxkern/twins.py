"""`vmap` and `vectorize`: JAX's own, but with the whole function as one kernel."""

import functools
import types
from collections.abc import Callable, Hashable, Sequence
from collections.abc import Set as AbstractSet
from typing import Any, Generic, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from jaxkern import reports
from jaxkern.frontend.program import Origin
from jaxkern.items import Item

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

    One item runs in each SIMD lane or GPU thread. The arguments and the result mean what they do
    in `jax.vmap`. What has no native form runs as `jax.vmap`, after one `FallbackWarning`.
    """
    by_jax = functools.partial(
        jax.vmap, in_axes=in_axes, out_axes=out_axes, axis_name=axis_name, axis_size=axis_size
    )
    plain = by_jax(fun)
    if type(fun) is Mapped:
        return Mapped(fun, plain)
    origin = Origin(name_of(fun), rounds_every_cast=True)
    prefix = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    def result_axes(tree: Any) -> Sequence[int | None]:
        try:
            return _axes_of(out_axes, tree.unflatten([0] * tree.num_leaves))
        except ValueError:
            # jax.vmap is about to say what is wrong with them.
            return [0] * tree.num_leaves

    def mapped(*args: Any, **kwargs: Any) -> Any:
        @functools.wraps(fun, updated=())
        def on_item(*item_args: Any, **item_kwargs: Any) -> Any:
            axes = _axes_of((prefix, 0), (args, kwargs))
            pairs = zip(jax.tree.leaves((args, kwargs)), axes, strict=True)
            count = next((jnp.shape(x)[d] for x, d in pairs if d is not None), axis_size)
            item = Item(origin, count if isinstance(count, int) else None, result_axes)
            return _call_on_item(item, fun, (item_args, item_kwargs), [d is not None for d in axes])

        return by_jax(on_item)(*args, **kwargs)

    return Mapped(fun, mapped)


def vectorize(
    pyfunc: Callable[P, R],
    *,
    excluded: AbstractSet[int | str] = frozenset(),
    signature: str | None = None,
) -> Mapped[P, R]:
    """`jnp.vectorize`, with the function compiled into one kernel as by `vmap`."""
    item = Item(Origin(name_of(pyfunc), rounds_every_cast=True))

    @functools.wraps(pyfunc, updated=())
    def on_item(*args: Any, **kwargs: Any) -> Any:
        flags = tuple(i not in excluded for i in range(len(args))), False
        return _call_on_item(
            item, pyfunc, (args, kwargs), list(map(bool, _axes_of(flags, (args, kwargs))))
        )

    return Mapped(pyfunc, jnp.vectorize(on_item, excluded=excluded, signature=signature))
