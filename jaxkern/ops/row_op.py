"""Makes a function around a row kernel behave as a kernel does."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, Self

import jax
from jax import Array

from jaxkern.api import operands, reports

_STATIC = ("axis", "keepdims", "donate")

P = ParamSpec("P")


class RowOp(Generic[P]):
    """Jits a function that calls a row kernel, and gives it a kernel's `explain` and checks."""

    def __init__(self, function: Callable[P, Array]) -> None:
        functools.update_wrapper(self, function)
        self._name = function.__name__
        self._signature = inspect.signature(function)

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Array:
            args, kwargs = operands.with_arrays((args, kwargs))
            self._check(args, kwargs)
            return function(*args, **kwargs)

        static = [name for name in _STATIC if name in self._signature.parameters]
        self._jitted = jax.jit(checked, static_argnames=static)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Array:
        try:
            return self._jitted(*args, **kwargs)
        except (TypeError, ValueError):
            if not operands.has_array_likes((args, kwargs)):
                self._check(args, kwargs)
                raise
        args, kwargs = operands.with_arrays((args, kwargs))
        return self(*args, **kwargs)

    def __get__(self, owner: Any, kind: type | None = None) -> Self:
        """With this, `help` takes it for a function."""
        return self

    def explain(self, *args: Any, **kwargs: Any) -> str:
        """Which back end would run this call, why, and the generated source."""
        return reports.explain(self, *args, **kwargs)

    def __repr__(self) -> str:
        return f"<row kernel {self._name}>"

    def __reduce__(self) -> str:
        return self._name

    def _check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = self._signature.bind(*args, **kwargs).arguments
        operands.check_hashable(self._name, {k: v for k, v in given.items() if k in _STATIC})
        arrays = {k: v for k, v in given.items() if k not in _STATIC}
        operands.check_arrays(self._name, (), arrays)
        for keyword, x in arrays.items():
            if x is not None and not jax.tree_util.all_leaves([x]):
                raise TypeError(
                    f"{self._name}() got a {type(x).__name__} for {keyword}, which is one array. "
                    "Convert it with jnp.asarray, or use jax.tree.map."
                ) from None
