"""Lets a function that is being traced change what it can reach, as if it ran on values.

It may add to a dict, append to a list or set an attribute. What it leaves there are tracers, so
those become results of the trace, and are then replaced by their values.
"""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxkern.api import holdings
from jaxkern.jaxprs import compat

# Objects by their ids, each with a value. Holding an object keeps its id from being used again.
_ById = dict[int, tuple[Any, Any]]


class Changes:
    """One call of a function. `traced` makes it, and `settled` or `undo` must follow."""

    def __init__(self, function: Callable[..., Any], arguments: Any) -> None:
        self._function = function
        self._arguments = arguments
        self._outer = self._inner = get_opaque_trace_state()
        self._originals: _ById = {}
        self._before: _ById = {}
        self._changed: list[tuple[Any, dict[Any, Any]]] = []
        self._new: list[Any] = []
        self._tracers: list[Any] = []
        self._results: Any = None

    def traced(self) -> list[Any]:
        """Calls the function. Returns the tracers that it returned or left behind."""
        self._note(holdings.of_function(self._function))
        args, kwargs = arguments = self._with_jax_arrays(self._arguments)
        self._note([arguments])
        try:
            self._enter()
            self._results = self._function(*args, **kwargs)
        finally:
            self._changed = [
                (x, old)
                for x, old in self._before.values()
                if holdings.differ(old, holdings.parts(x))
            ]
        roots = [y for x, _ in self._changed for y in holdings.parts(x).values()]
        # Popped from the end, so the first result is the last to be found.
        self._new = [x for x, _ in self._unseen([self._results, *roots])][::-1]
        self._tracers = list(filter(compat.is_of_this_trace, self._new))
        return self._tracers

    def undo(self) -> None:
        for x, old in self._changed:
            holdings.update(x, holdings.parts(x), old)

    def settled(self, values: Sequence[Any]) -> Any:
        """The results, given the value of each of those tracers. The changes get theirs too."""
        done: _ById = {key: (x, x) for key, (x, _) in self._before.items()} | self._originals
        done |= {id(x): (x, y) for x, y in zip(self._tracers, values, strict=True)}

        def settle(x: Any) -> Any:
            if id(x) not in done:
                done[id(x)] = x, self._outer if _is(x, self._inner) else _rebuilt(x, settle)
            return done[id(x)][1]

        def settle_all(held: Mapping[Any, Any]) -> dict[Any, Any]:
            return {key: settle(x) for key, x in held.items()}

        for x in (x for x in self._new if not isinstance(x, tuple)):
            holdings.update(x, held := holdings.parts(x), settle_all(held))
        for x, _ in self._changed:
            original = settle(x)
            holdings.update(original, holdings.parts(original), settle_all(holdings.parts(x)))
        return settle(self._results)

    def _unseen(self, roots: Sequence[Any]) -> list[tuple[Any, dict[Any, Any]]]:
        """The objects that the roots lead to and that are not yet noted, with their parts."""
        found = []

        def inside(x: Any) -> dict[Any, Any]:
            if id(x) in self._before:
                return {}
            found.append((x, held := holdings.parts(x)))
            hidden = () if held else _children(x)[0]
            return dict(enumerate((*held.values(), *hidden, *holdings.neighbours(x))))

        list(holdings.reachable(roots, inside))
        return found

    def _note(self, roots: Sequence[Any]) -> None:
        self._before |= {id(x): (x, held) for x, held in self._unseen(roots)}

    def _enter(self) -> None:
        """A Flax object may change only in its own trace, so ours stands in for the caller's."""
        self._inner = get_opaque_trace_state()
        for x, held in self._before.values():
            if keys := [key for key, y in held.items() if _is(y, self._outer)]:
                holdings.update(x, held, held | dict.fromkeys(keys, self._inner))

    def _with_jax_arrays(self, arguments: Any) -> Any:
        """The function gets JAX's arrays for the leaves that are NumPy's, as under `jax.jit`.

        What holds one is copied, unless the function has another way to it, and would then see two
        objects. An object that is in two places, such as a tied weight, stays one object.
        """
        leaves = holdings.reachable([arguments], lambda x: dict(enumerate(_children(x)[0])))
        nodes = {id(x): x for x, held in leaves if held or _is_numbers(x)}
        copies: _ById = {}

        def copied(x: Any) -> Any:
            if id(x) not in copies:
                copies[id(x)] = x, x
                if (made := anew(x)) is not x:
                    copies[id(x)], self._originals[id(made)] = (x, made), (made, x)
            return copies[id(x)][1]

        def anew(x: Any) -> Any:
            if isinstance(x, np.ndarray):
                return jnp.asarray(x) if id(x) in nodes else x
            if isinstance(x, tuple) or not (held := holdings.parts(x)):
                return _rebuilt(x, copied)
            if id(x) in self._before or not (id(x) in nodes or type(x) in (dict, list)):
                return x
            if not holdings.differ(held, new := {key: copied(y) for key, y in held.items()}):
                return x
            made = copy.copy(x) if isinstance(x, dict | list) else object.__new__(type(x))
            holdings.update(made, holdings.parts(made), new)
            return made

        return copied(arguments) if any(map(_is_numbers, nodes.values())) else arguments


def _is(x: Any, trace_state: Any) -> bool:
    return type(x) is type(trace_state) and x == trace_state


def _is_numbers(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind not in "OSUMm"


def _children(x: Any) -> tuple[Sequence[Any], Callable[[Sequence[Any]], Any]]:
    """What a pytree node or a partial function is made of, and how to make one of other things."""
    if isinstance(x, tuple | list):
        return x, getattr(x, "_make", type(x))
    if type(x) is dict:
        return list(x.values()), lambda new: dict(zip(x, new, strict=True))
    if type(x) is functools.partial:
        return (x.func, x.args, x.keywords), lambda new: type(x)(new[0], *new[1], **new[2])
    if jax.tree_util.all_leaves([x]):
        return (), lambda new: x
    children, tree = jax.tree.flatten(x, is_leaf=lambda y: y is not x)
    return children, functools.partial(jax.tree.unflatten, tree)


def _rebuilt(x: Any, function: Callable[[Any], Any]) -> Any:
    """Applies a function inside what cannot be changed in place: a tuple, or a node of JAX's own.

    Any other pytree is left alone: to flatten it may lose an attribute, or the order of its keys.
    """
    if holdings.parts(x) and not isinstance(x, tuple):
        return x
    old, make = _children(x)
    new = list(map(function, old))
    return x if all(a is b for a, b in zip(old, new, strict=True)) else make(new)
