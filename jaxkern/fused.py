"""`fuse`: how a function's arguments and results, which may hold anything, pass through it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxkern import config, fusion, methods
from jaxkern.frontend.program import Origin
from jaxkern.jitted import Jitted
from jaxkern.operands import is_hashable
from jaxkern.twins import Mapped, P, R, name_of

# How many sets of arguments that are not arrays a fused function stays compiled for, outside jit.
_KEPT_VARIANTS = 64


class Fused(Mapped[P, R]):
    def __repr__(self) -> str:
        return f"<fused function {name_of(self)}>"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Frame:
    """A pytree without its arrays.

    Attributes:
      spelling: tells apart numbers that are equal, such as 1 and True, or 0.0 and -0.0.
    """

    tree: Any
    others: tuple[Any, ...]
    spelling: tuple[str, ...]

    @classmethod
    def split(cls, whole: Any) -> tuple["_Frame", list[Any]]:
        leaves, tree = jax.tree.flatten(whole)
        arrays = [x if isinstance(x, jax.Array | np.ndarray) else None for x in leaves]
        others = tuple(
            x if array is None else None for x, array in zip(leaves, arrays, strict=True)
        )
        numbers = (x for x in others if isinstance(x, int | float | complex | np.number))
        return cls(tree, others, tuple(map(repr, numbers))), arrays

    def joined(self, arrays: Sequence[Any]) -> Any:
        pairs = zip(arrays, self.others, strict=True)
        return self.tree.unflatten([other if x is None else x for x, other in pairs])


def fuse(fun: Callable[P, R]) -> Fused[P, R]:
    """`fun`, with those parts of it as kernels that are faster so. The rest stays with XLA.

    It takes any function that `jax.jit` takes, and never refuses or warns. `explain` says what it
    found. Outside `jax.jit`, it is jitted, and any argument but an array is static.
    """
    if not callable(fun):
        raise TypeError(f"fuse() takes a function; got a {type(fun).__name__}.")
    origin = Origin(name_of(fun), rounds_every_cast=True)

    def traced(arguments: Any) -> tuple[Any, Sequence[Any]]:
        return fusion.call(origin, config.current_backend(), lambda: _on_copies(fun, arguments))

    @functools.lru_cache(_KEPT_VARIANTS)
    def jitted(frame: _Frame) -> Jitted:
        def on_arrays(arrays: list[Any]) -> tuple[Any, Sequence[Any]]:
            results, closed_over = traced(frame.joined(arrays))
            given = set(map(id, arrays))
            return results, [x for x in closed_over if id(x) not in given]

        return Jitted(on_arrays, origin.name)

    def fused(*args: Any, **kwargs: Any) -> Any:
        if config.current_backend() == "xla":
            return fun(*args, **kwargs)
        frame, arrays = _Frame.split(arguments := (args, kwargs))
        is_traced = any(isinstance(x, jax.core.Tracer) for x in arrays) or not is_hashable(frame)
        results, changes = traced(arguments)[0] if is_traced else jitted(frame).current(arrays)
        for i, (holder, key, old) in enumerate(_places(arguments) if changes else ()):
            if i in changes:
                methods.replace(holder, key, old, changes[i])
        return _Frame.joined(*results)

    return Fused(fun, fused)


def _on_copies(fun: Callable[..., Any], arguments: Any) -> tuple[Any, dict[int, Any]]:
    """The results, and by their position, the arrays that the function put into its arguments.

    Objects such as Flax's belong to the trace that made them, so the function gets its own.
    """
    args, kwargs = copies = _copied(arguments, {})
    before = jax.tree.leaves_with_path(copies)
    results = fun(*args, **kwargs)
    after = dict(jax.tree.leaves_with_path(copies))
    changed = ((i, after.get(path, old), old) for i, (path, old) in enumerate(before))
    changes = {i: new for i, new, old in changed if new is not old and isinstance(new, jax.Array)}
    return _Frame.split(results), changes


def _children(x: Any) -> tuple[list[tuple[Any, Any]], Any]:
    return jax.tree.flatten_with_path(x, is_leaf=lambda y: y is not x)


def _copied(x: Any, made: dict[int, tuple[Any, Any]]) -> Any:
    """An object that is in two places, such as a tied weight, stays one object."""
    if id(x) not in made:
        children, tree = _children(x)
        made[id(x)] = x, tree.unflatten([_copied(y, made) if path else y for path, y in children])
    return made[id(x)][1]


def _places(x: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Each leaf, after the object that holds it and its key there."""
    for (key,), child in _children(x)[0]:
        yield from [(x, key, child)] if jax.tree_util.all_leaves([child]) else _places(child)
