"""What a caller's type checker must see. mypy checks this file, where each `ignore` is needed."""

from typing import assert_type

import numpy as np
from jax import Array

import jaxkern as jk


def scaled(x: Array, *, by: float = 1.0) -> tuple[Array, Array]:
    return x * by, x / by


def calls(x: Array) -> None:
    assert_type(jk.add(np.ones(3), 2, donate=True), Array)
    assert_type(jk.layer_norm(x, eps=1e-3, axis=0), Array)
    assert_type(jk.elementwise(scaled)(x, by=2), tuple[Array, Array])
    assert_type(jk.elementwise(scaled)(x, donate=True), tuple[Array, Array])
    assert_type(jk.rowwise(scaled)(x, axis=0), tuple[Array, Array])
    assert_type(jk.vmap(scaled)(x), tuple[Array, Array])
    assert_type(jk.fuse(scaled).explain(x), str)

    jk.add(x)  # type: ignore[call-arg]
    jk.softmax(x, axes=0)  # type: ignore[call-arg]
    jk.elementwise(scaled)(x, bye=2)  # type: ignore[call-overload]
    jk.fuse(scaled)(x, x)  # type: ignore[call-arg, arg-type]
