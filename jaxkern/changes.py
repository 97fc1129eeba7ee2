"""Lets a function that is being traced change what it can reach, as if it ran on values.

It may add to a dict, append to a list or set an attribute. What it leaves there are tracers, so
those become results of the trace, and are then replaced by their values.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import compat, holdings


class Changes:
    """One call of a function. `traced` makes it, and `settled` or `undo` must follow."""

    def __init__(self, function: Callable[..., Any], arguments: Any) -> None:
        self._function = function
        self._arguments = arguments
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._originals: dict[int, tuple[Any, Any]] = {}
        self._before: dict[int, tuple[Any, dict[Any, Any]]] = {}
        self._changed: list[tuple[Any, dict[Any, Any]]] = []
        self._tracers: list[Any] = []
        self._results: Any = None

    def traced(self) -> list[Any]:
        """Calls the function. Returns the tracers that it returned or left behind."""
        args, kwargs = copies = self._copied(self._arguments)
        roots = [copies, *holdings.of_function(self._function)]
        self._before = {id(x): (x, held) for x, held in holdings.reachable(roots)}
        try:
            self._results = self._function(*args, **kwargs)
        finally:
            self._changed = [
                (x, old)
                for x, old in self._before.values()
                if holdings.differ(old, holdings.parts(x))
            ]

        def inside(x: Any) -> dict[Any, Any]:
            if id(x) in self._before:
                return {}
            return dict(enumerate(_children(x)[0])) if _is_custom_node(x) else holdings.parts(x)

        new = [self._results, *(y for x, _ in self._changed for y in holdings.parts(x).values())]
        # Popped from the end, so the first result is the last to be found.
        found = [x for x, _ in holdings.reachable(new, inside)][::-1]
        self._tracers = list(filter(compat.is_of_this_trace, found))
        return self._tracers

    def undo(self) -> None:
        for x, old in self._changed:
            holdings.update(x, holdings.parts(x), old)

    def settled(self, values: Sequence[Any]) -> Any:
        """The results, given the value of each of those tracers. The changes get theirs too."""
        done = {id(x): pair for x, *pair in zip(self._tracers, self._tracers, values, strict=True)}
        done |= {key: [x, x] for key, (x, _) in self._before.items()}
        done |= {key: list(pair) for key, pair in self._originals.items()}

        def settle_all(held: Mapping[Any, Any]) -> dict[Any, Any]:
            return {key: settle(x) for key, x in held.items()}

        def settle(x: Any) -> Any:
            if id(x) not in done:
                done[id(x)] = [x, x]
                if _is_custom_node(x):
                    done[id(x)][1] = _remade(x, settle)
                elif isinstance(x, tuple):
                    done[id(x)][1] = _rebuilt(x, settle)
                else:
                    holdings.update(x, held := holdings.parts(x), settle_all(held))
            return done[id(x)][1]

        for x, old in self._changed:
            new, original = holdings.parts(x), settle(x)
            holdings.update(original, new if original is x else settle_all(old), settle_all(new))
        return settle(self._results)

    def _copied(self, x: Any) -> Any:
        """A Flax object may change only in the trace that made it, so the function gets a copy.

        It also gets JAX's arrays for NumPy's, as under `jax.jit`. An object that is in two places,
        such as a tied weight, stays one object.
        """
        if id(x) not in self._copies:
            self._copies[id(x)] = x, x
            if isinstance(x, np.ndarray) and x.dtype.kind not in "OSUMm":
                self._pair(x, jnp.asarray(x))
            elif _is_custom_node(x):
                self._pair(x, _remade(x, self._copied))
            elif type(x) in (dict, list) or isinstance(x, tuple):
                self._pair(x, _rebuilt(x, self._copied))
        return self._copies[id(x)][1]

    def _pair(self, x: Any, copy: Any) -> None:
        """A class may make the containers inside a copy anew, which then stand for the old ones."""
        if copy is not x:
            self._copies[id(x)], self._originals[id(copy)] = (x, copy), (copy, x)
            theirs = holdings.parts(x)
            for key, part in holdings.parts(copy).items():
                if type(part) is type(theirs.get(key)) and id(part) not in self._originals:
                    self._pair(theirs.get(key), part)


def _children(x: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(x, is_leaf=lambda y: y is not x)


def _is_custom_node(x: Any) -> bool:
    is_plain = x is None or type(x) in (dict, list) or isinstance(x, tuple)
    return not is_plain and not jax.tree_util.all_leaves([x])


def _remade(node: Any, function: Callable[[Any], Any]) -> Any:
    """A new pytree node, which belongs to the current trace."""
    children, tree = _children(node)
    return tree.unflatten(map(function, children))


def _rebuilt(x: Any, function: Callable[[Any], Any]) -> Any:
    """A dict, a list or a tuple with the function applied; itself, if that changes no entry."""
    old = holdings.parts(x)
    if not holdings.differ(old, new := {key: function(y) for key, y in old.items()}):
        return x
    return new if type(x) is dict else getattr(x, "_make", type(x))(new.values())
