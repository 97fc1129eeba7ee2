"""The `jax.jit` around a kernel's call, which makes an eager call cheap."""

from collections.abc import Callable, Sequence
from typing import Any

import jax


class Jitted:
    """Jits a function that returns its results and the values that the user's code closed over.

    A trace that closed over a tracer is of no use once that tracer's own trace has ended, though
    jit would keep it. So such a trace ends the life of the cache that holds it.

    Attributes:
      current: what to call.
    """

    def __init__(self, function: Callable[..., tuple[Any, Sequence[Any]]], name: str) -> None:
        self._function = function
        self._name = name
        self._renew()

    def _renew(self) -> None:
        def call(*args: Any, **kwargs: Any) -> Any:
            results, closed_over = self._function(*args, **kwargs)
            if any(isinstance(x, jax.core.Tracer) for x in closed_over):
                self._renew()
            return results

        call.__name__ = call.__qualname__ = self._name
        self.current = jax.jit(call)
