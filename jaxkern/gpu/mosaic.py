"""Launches a kernel through Pallas Mosaic GPU. Its API is unstable, so no other file uses it."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern import config
from jaxkern.gpu import printer
from jaxkern.ir.loops import Kernel, Kind, Place, Use
from jaxkern.ir.ops import U8

# Mosaic counts a block's threads in warpgroups.
_WARPGROUP = 128
# The name becomes a symbol, and part of the name of any file that is dumped.
_LONGEST_NAME = 64
# From JAX 0.12.2 an operand that is not a Ref must be declared as only read.
_ONLY_READ: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}


def run(
    kernel: Kernel, name: str, operands: Sequence[Any], fresh: Sequence[jax.ShapeDtypeStruct]
) -> list[jax.Array]:
    """From the arguments that start with values, to all that are written."""
    # Mosaic raises at run time for a buffer that is not aligned to 256 bytes, as a DLPack view may
    # be. XLA copies the caller's array before a kernel may write to it, and aligns the copy.
    plain = [x.use is Use.READ and not config.unaligned_operands() for x in kernel.arguments]
    operands = [x if flag else jax.new_ref(x) for x, flag in zip(operands, plain, strict=False)]
    shared = [plgpu.SMEM((size,), U8)] if (size := kernel.bytes_in(Place.GROUP)) else []
    kinds = [plgpu.RefType(**(_ONLY_READ if flag else {})) for flag in plain]
    kinds += [plgpu.RefType()] * len(shared)
    inline = plgpu.inline_mgpu(arg_types=kinds)(lambda _, *refs: printer.emit(kernel, *refs))

    def body(*refs: Any) -> None:
        pl.run_scoped(functools.partial(inline, *refs), *shared, collective_axes="warpgroup")

    mesh = plgpu.Mesh(
        grid=(kernel.count(Kind.BLOCKS),),
        grid_names=("block",),
        num_threads=kernel.count(Kind.THREADS) // _WARPGROUP,
        thread_name="warpgroup",
    )
    options = plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Lane, reduction_scratch_bytes=0
    )
    symbol = "jaxkern_" + re.sub(r"\W", "_", name[:_LONGEST_NAME], flags=re.ASCII)
    call = pl.kernel(body, out_type=list(fresh), mesh=mesh, name=symbol, compiler_params=options)
    made = call(*operands)
    pairs = zip(kernel.arguments, operands, strict=False)
    return [*(jax.freeze(x) for buffer, x in pairs if buffer.use is not Use.READ), *made]
