"""Measures the figures of jaxkern/fusion/costs.py: nanoseconds for an element of each step.

Run it under each supported JAX, with JAXKERN_SIMD=avx2 and XLA_FLAGS=--xla_cpu_max_isa=AVX2, and
take XLA's least. A step's figure is what it adds to a program on the same arrays.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxkern as jk

ITEMS, REPEATS = 2**18, 6
TABLE = np.linspace(0, 1, 1000, dtype=np.float32)

# Each keeps a number from 0 to 1 about there, so that it can be repeated.
OF_SCALARS: dict[str, Callable[[Array], Array]] = {
    "cheap, three of": lambda x: x * (1.0 - x) + 0.25,
    "div": lambda x: 0.5 / (x + 0.5),
    "exp": lambda x: jnp.exp(-x),
    "log": jnp.log1p,
    "erf": lax.erf,
    "erf_inv": lambda x: lax.erf_inv(0.5 * x),
    "sin": jnp.cos,
    "pow": lambda x: (x + 0.1) ** x,
    "lgamma": lambda x: lax.lgamma(x + 2),
    "gather": lambda x: jnp.asarray(TABLE)[(999 * x).astype(int)],
}
# An item's shape, its function, and how many elements costs.py counts for it.
OF_ARRAYS: dict[str, tuple[tuple[int, ...], Callable[[Array], Any], float]] = {
    "copy, for 8 bytes": ((), lambda x: x + 1, 1),
    "igamma": ((), lambda x: lax.igamma(x + 1, x), 1),
    "threefry2x32": ((), lambda x: jax.random.bits(jax.random.key((x * 1e6).astype(int))), 1),
    "reduce_sum, long": ((512,), jnp.sum, 512),
    "reduce_max, short": ((8,), jnp.max, 8),
    "dot_general": ((4, 4), lambda x: x @ x, 64),
    "cumsum": ((512,), jnp.cumsum, 512),
    "sort": ((16,), jnp.sort, 64),
    "top_k": ((512,), lambda x: lax.top_k(x, 4), 512),
    "lu": ((4, 4), lambda x: lax.linalg.lu(x)[0], 64),
    "cholesky": ((16, 16), lambda x: lax.linalg.cholesky(x + 16 * jnp.eye(16)), 4096),
    "eigh": ((8, 8), jnp.linalg.eigh, 512),
}


def nanoseconds(function: Callable[..., Any], shape: tuple[int, ...]) -> np.ndarray:
    """For one item: XLA's, and the kernel's."""
    x = jax.random.uniform(jax.random.key(0), (ITEMS // int(np.prod(shape)), *shape))
    contenders = [jax.jit(vmap(function)).lower(x).compile() for vmap in (jax.vmap, jk.vmap)]
    least, start = np.full(2, np.inf), time.perf_counter()
    while time.perf_counter() - start < 0.5:
        for i, contender in enumerate(contenders):
            before = time.perf_counter()
            jax.block_until_ready(contender(x))
            least[i] = min(least[i], time.perf_counter() - before)
    return least * 1e9 / len(x)


def main() -> None:
    print(f"{f'JAX {jax.__version__}':20} {'XLA':>8} {'kernel':>8}")
    for name, step in OF_SCALARS.items():
        once, often = (
            nanoseconds(functools.partial(functools.reduce, lambda x, f: f(x), [step] * n), ())
            for n in (1, 1 + REPEATS)
        )
        print(f"{name:20}", *(f"{x:8.3f}" for x in (often - once) / REPEATS))
    for name, (shape, function, elements) in OF_ARRAYS.items():
        print(f"{name:20}", *(f"{x:8.3f}" for x in nanoseconds(function, shape) / elements))


if __name__ == "__main__":
    with jk.backend("native"):
        main()
