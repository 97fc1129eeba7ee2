"""What the user's objects hold, whatever kind of object they are."""

import collections
import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

_ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None)})
_OPAQUE = (jax.Array, np.ndarray, types.ModuleType, types.FunctionType, type)
# Their objects, such as a logger or a jitted function, hold no state of the user's.
_MACHINERY = (sys.stdlib_module_names | {"jax", "jaxlib", "jaxkern", "numpy"}) - {
    "types",
    "argparse",
}
_SEQUENCES = (list, tuple, collections.deque)


@dataclasses.dataclass(frozen=True, eq=False)
class _Globals:
    """Those that a function names."""

    scope: dict[str, Any]
    names: tuple[str, ...]


def of_function(function: Any) -> list[Any]:
    """What a function can reach without its arguments."""
    if isinstance(function, functools.partial):
        return [function.args, function.keywords, *of_function(function.func)]
    if inspect.ismethod(function):
        return [function.__self__, *of_function(function.__func__)]
    if wrapped := getattr(function, "__wrapped__", None):
        return of_function(wrapped)
    if inspect.isfunction(function):
        named = _Globals(function.__globals__, function.__code__.co_names)
        return [*(function.__closure__ or ()), named]
    return [function]


def parts(x: Any) -> dict[Any, Any]:
    """What an object holds directly, by key, position or name."""
    if type(x) in _ATOMS or isinstance(x, _OPAQUE):
        return {}
    if isinstance(x, dict):
        return dict(x)
    if isinstance(x, _SEQUENCES):
        return dict(enumerate(x))
    if isinstance(x, _Globals):
        return {name: x.scope[name] for name in x.names if name in x.scope}
    if isinstance(x, types.CellType):
        names: Iterable[str] = ["cell_contents"] * (x != types.CellType())
    elif str(type(x).__module__).partition(".")[0] in _MACHINERY:
        return {}
    else:
        names = _slots(x.__class__)
    held = {name: getattr(x, name) for name in names if hasattr(x, name)}
    return held | dict(getattr(x, "__dict__", {}))


@functools.lru_cache(1024)
def _slots(kind: type) -> list[str]:
    members = (
        item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items()
    )
    return [name for name, member in members if inspect.ismemberdescriptor(member)]


def update(x: Any, old: Mapping[Any, Any], new: Mapping[Any, Any]) -> None:
    """Makes in an object the changes that turn one result of `parts` into another."""
    if not differ(old, new):
        return
    if isinstance(x, _SEQUENCES):
        assert not isinstance(x, tuple)
        x.clear()
        return x.extend(new.values())
    x = x.scope if isinstance(x, _Globals) else x
    for key in old.keys() - new.keys():
        x.pop(key) if isinstance(x, dict) else object.__delattr__(x, key)
    for key, value in new.items():
        if key not in old or old[key] is not value:
            x.__setitem__(key, value) if isinstance(x, dict) else object.__setattr__(x, key, value)
    return None


def differ(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> bool:
    return old.keys() != new.keys() or any(old[key] is not x for key, x in new.items())


def reachable(roots: Iterable[Any], inside: Any = parts) -> Iterator[tuple[Any, dict[Any, Any]]]:
    """Each object that the roots lead to, once, with what `inside` finds in it."""
    seen, pending = dict[int, Any](), list(roots)
    while pending:
        if id(x := pending.pop()) not in seen:
            seen[id(x)] = x
            yield x, (held := inside(x))
            pending += [y for y in held.values() if type(y) not in _ATOMS]
