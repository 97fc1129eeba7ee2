"""What a decorated method's kernel depends on."""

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
    members = (item for kind in type(x).__mro__ for item in vars(kind).items())
    slots = (name for name, member in members if inspect.ismemberdescriptor(member))
    held = [getattr(x, name, None) for name in slots] if hasattr(x, "__slots__") else []
    return [*held, *getattr(x, "__dict__", {}).values()]
