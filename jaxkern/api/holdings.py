"""What the user's objects hold, whatever kind of object they are."""

import collections
import dataclasses
import dis
import functools
import inspect
import operator
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxkern import errors

_ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None)})
_OPAQUE = (jax.Array, np.ndarray, types.ModuleType)
_PLAIN = frozenset({dict, list, tuple, types.CellType})
_UNBOUND = (classmethod, staticmethod)
# Their objects, such as a logger or a jitted function, hold no state of the user's.
_MACHINERY = (sys.stdlib_module_names | {"jax", "jaxlib", "jaxkern", "numpy"}) - {
    "types",
    "argparse",
    "collections",
}
_SEQUENCES = (list, tuple, set, collections.deque)


@dataclasses.dataclass(frozen=True, eq=False)
class _Globals:
    """Those of a module that a function names."""

    scope: dict[str, Any]
    names: Iterable[str]


def of_function(function: Any) -> list[Any]:
    """What a function reaches without its arguments: its globals too, even if it is installed."""
    inner = inspect.unwrap(function)
    while isinstance(inner, functools.partial | types.MethodType):
        inner = inspect.unwrap(inner.__func__ if inspect.ismethod(inner) else inner.func)
    return [function, *(_globals_of(inner) if inspect.isfunction(inner) else ())]


def neighbours(x: Any) -> list[Any]:
    """What code can reach from an object besides its `parts`, short of any library's globals."""
    if type(x) in _ATOMS or type(x) in _PLAIN or isinstance(x, _OPAQUE):
        return []
    if inspect.isfunction(x):
        named = _globals_of(x) if _is_users(x.__globals__.get("__name__")) else ()
        return [*(x.__closure__ or ()), x.__defaults__, x.__kwdefaults__, *named]
    if isinstance(x, types.MethodType | types.BuiltinMethodType):
        return [x.__self__, getattr(x, "__func__", None)]
    if isinstance(x, type):
        return list(x.__bases__) if _is_users(x.__module__) else []
    if isinstance(x, property):
        return [x.fget, x.fset]
    return [type(x), x.__func__ if isinstance(x, _UNBOUND) else _attributes(x).get("__wrapped__")]


def _globals_of(function: types.FunctionType) -> list[_Globals]:
    """With the attributes that it names in the user's other modules, as in `settings.rate`."""
    names, attributes = _names(function.__code__)
    own = _Globals(function.__globals__, names)
    modules = (x for x in parts(own).values() if inspect.ismodule(x) and _is_users(x.__name__))
    return [own, *(_Globals(vars(x), attributes) for x in modules)]


@functools.lru_cache(4096)
def _names(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals that some code uses, and all its names. Its inner functions count."""
    inner = [_names(x) for x in code.co_consts if inspect.iscode(x)]
    used = [x.argval for x in dis.get_instructions(code) if x.opname.endswith("_GLOBAL")]
    return sum((x for x, _ in inner), tuple(used)), sum((x for _, x in inner), code.co_names)


@functools.lru_cache(1024)
def _is_users(module: str | None) -> bool:
    path = getattr(sys.modules.get(module or ""), "__file__", None)
    return not (errors.is_library(path) if path else _is_machinery(module))


def _is_machinery(module: str | None) -> bool:
    return str(module).partition(".")[0] in _MACHINERY


def _attributes(x: Any) -> Mapping[str, Any]:
    return getattr(x, "__dict__", {})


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
    if isinstance(x, type):
        return dict(vars(x)) if _is_users(x.__module__) else {}
    if isinstance(x, types.CellType):
        names: Iterable[str] = ["cell_contents"] * (x != types.CellType())
    elif _is_machinery(type(x).__module__) and not inspect.isfunction(x):
        return {}
    else:
        names = _slots(x.__class__)
    held = {name: getattr(x, name) for name in names if hasattr(x, name)}
    return held | dict(_attributes(x))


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
        return x.update(new.values()) if isinstance(x, set) else x.extend(new.values())
    is_reordered = isinstance(x, dict) and list(old) != list(new)[: len(old)]
    x = x.scope if isinstance(x, _Globals) else x
    base: Any = type if isinstance(x, type) else object
    for key in [key for key in old if is_reordered or key not in new]:
        x.pop(key) if isinstance(x, dict) else base.__delattr__(x, key)
    for key, value in new.items():
        if is_reordered or key not in old or old[key] is not value:
            x.__setitem__(key, value) if isinstance(x, dict) else base.__setattr__(x, key, value)
    return None


def differ(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> bool:
    return list(old) != list(new) or any(map(operator.is_not, old.values(), new.values()))


def reachable(roots: Iterable[Any], inside: Any = parts) -> Iterator[tuple[Any, dict[Any, Any]]]:
    """Each object that the roots lead to, once, with what `inside` finds in it."""
    seen, pending = dict[int, Any](), list(roots)
    while pending:
        if id(x := pending.pop()) not in seen:
            seen[id(x)] = x
            yield x, (held := inside(x))
            pending += [y for y in held.values() if type(y) not in _ATOMS]
