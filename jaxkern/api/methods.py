"""What a method's kernel depends on."""

import inspect
from collections.abc import Iterator
from typing import Any

from jaxkern.api import holdings

# Deep enough for `self.layers[0].weight.value`.
_DEPTH = 4


def is_method(function: Any) -> bool:
    names = list(inspect.signature(function).parameters) if inspect.isfunction(function) else []
    return names[:1] in (["self"], ["cls"])


def state_of(x: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """An object and what it holds. While these are the same objects, its trace still holds."""
    yield x
    for key, part in holdings.parts(x).items() if depth else ():
        yield from [key] * isinstance(x, dict)
        yield from state_of(part, depth - 1)
