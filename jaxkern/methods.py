"""What the user's objects hold: a method's kernel depends on it, and a function may change it."""

import inspect
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

# Deep enough for `self.layers[0].weight.value`.
_DEPTH = 4
_OPAQUE = (jax.Array, np.ndarray, str, types.ModuleType, types.FunctionType, type)


def is_method(function: Any) -> bool:
    names = list(inspect.signature(function).parameters) if inspect.isfunction(function) else []
    return names[:1] in (["self"], ["cls"])


def state_of(x: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """An object and what it holds. While these are the same objects, its trace still holds."""
    yield x
    for part in _parts(x) if depth and not isinstance(x, _OPAQUE) else ():
        yield from state_of(part, depth - 1)


def _parts(x: Any) -> list[Any]:
    if isinstance(x, Mapping):
        return [part for item in x.items() for part in item]
    if isinstance(x, list | tuple):
        return list(x)
    return list(_attributes(x).values())


def _attributes(x: Any) -> dict[str, Any]:
    members = (item for kind in type(x).__mro__ for item in vars(kind).items())
    slots = (name for name, member in members if inspect.ismemberdescriptor(member))
    held = {name: getattr(x, name, None) for name in slots} if hasattr(x, "__slots__") else {}
    return held | dict(getattr(x, "__dict__", {}))


def replace(holder: Any, key: Any, old: Any, new: Any) -> None:
    """Puts `new` where a pytree node has the leaf `old`, whose key JAX gives."""
    if isinstance(holder, dict | list):
        holder[key.key if isinstance(holder, dict) else key.idx] = new
        return
    names = [name for name, x in _attributes(holder).items() if x is old]
    for name in [key.name] if getattr(key, "name", None) in names else names[:1]:
        object.__setattr__(holder, name, new)
