"""Bounds what reverse mode keeps of a loop.

The backward kernel runs a loop forwards, keeping in scratch what each step's derivative needs, and
then runs JAX's transposed loop over that tape. If the tape would not stay in the cache, each loop
becomes a loop of blocks. Only the carries at the start of a block are kept, and a block is run
again when its turn comes. A million steps then keep two thousand, for one more forward run.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxkern import jaxprs
from jaxkern.jaxprs import compat

# The most that one item's tape may hold without checkpoints.
MAX_TAPE_BYTES = 32 << 10
_SHORTEST_SPLIT, _LONGEST_BLOCK = 16, 1024

Step = Callable[[list[Any], list[Any]], tuple[list[Any], list[Any]]]


def is_too_long(transposed: ClosedJaxpr, row_length: Any) -> bool:
    """A row kernel has a tape for each element of its row."""
    results = {id(x) for x in transposed.jaxpr.outvars}
    kept = [
        jaxprs.type_of(var)
        for eqn in jaxprs.equations(transposed.jaxpr)
        if eqn.primitive.name == "scan"
        for var in eqn.outvars[compat.scan_counts(eqn.params)[1] :]
        if id(var) not in results
    ]
    size = sum(x.size * x.dtype.itemsize for x in kept)
    return (
        isinstance(size, int) and isinstance(row_length, int) and size > MAX_TAPE_BYTES * row_length
    )


def with_checkpoints(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
    """Applies an equation, with each long scan in it cut into blocks."""
    length = eqn.params["length"] if eqn.primitive.name == "scan" else 0
    if not isinstance(length, int) or (length < _SHORTEST_SPLIT and not (length and _nests(eqn))):
        return jaxprs.rebind(eqn, args, with_checkpoints)
    constants, carries = compat.scan_counts(eqn.params)

    def step(carry: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
        given = [*args[:constants], *carry, *inputs]
        results = jaxprs.run(eqn.params["jaxpr"], given, with_checkpoints)
        return results[:carries], results[carries:]

    start, inputs = args[constants : constants + carries], args[constants + carries :]
    if length < _SHORTEST_SPLIT:
        each = jax.checkpoint(step, prevent_cse=False)
        carry, outputs = lax.scan(each, start, inputs, length, eqn.params["reverse"])
    else:
        carry, outputs = _in_blocks(step, start, inputs, length, eqn.params["reverse"])
    return [*carry, *outputs]


def _nests(scan: JaxprEqn) -> bool:
    """The tapes of short loops multiply too."""
    return any(x.primitive.name == "scan" for x in jaxprs.equations(scan.params["jaxpr"].jaxpr))


def _block_length(length: int) -> int:
    """Near the square root. One that divides the length saves the code of a last, shorter block."""
    ideal = min(math.isqrt(length), _LONGEST_BLOCK)
    divisors = (n for n in range(ideal // 2, 2 * ideal + 1) if length % n == 0)
    return min(divisors, key=lambda n: abs(n - ideal), default=ideal)


def _in_blocks(
    step: Step, carry: list[Any], inputs: list[Any], length: int, reverse: bool
) -> tuple[list[Any], list[Any]]:
    size = _block_length(length)
    count, left = divmod(length, size)
    cut = length - left

    def block(carry: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
        return lax.scan(step, carry, inputs, size, reverse)

    def blocks(carry: list[Any]) -> tuple[list[Any], list[Any]]:
        pieces = [lax.slice_in_dim(x, 0, cut).reshape(count, size, *x.shape[1:]) for x in inputs]
        scan = _in_blocks if count > 2 * _LONGEST_BLOCK else lax.scan
        carry, outputs = scan(
            jax.checkpoint(block, prevent_cse=False), carry, pieces, count, reverse
        )
        return carry, [y.reshape(cut, *y.shape[2:]) for y in outputs]

    def rest(carry: list[Any]) -> tuple[list[Any], list[Any]]:
        return lax.scan(
            step, carry, [lax.slice_in_dim(x, cut, length) for x in inputs], left, reverse
        )

    if not left:
        return blocks(carry)
    outputs = {}
    for part in (rest, blocks) if reverse else (blocks, rest):
        carry, outputs[part] = part(carry)
    return carry, list(map(jnp.concatenate, zip(outputs[blocks], outputs[rest], strict=True)))
