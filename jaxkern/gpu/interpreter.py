"""Runs a kernel's MLIR with no GPU, and raises at a fault that a GPU might hide."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

from jaxkern import _runtime
from jaxkern.gpu import printer
from jaxkern.gpu.bytecode import Bytecode
from jaxkern.ir.loops import Kernel, Kind, Place, Use
from jaxkern.ir.ops import U8
from jaxkern.jaxprs.callbacks import call_back

# As a float it is a NaN.
_POISON = 0xFF


def run(
    kernel: Kernel, name: str, operands: Sequence[Any], fresh: Sequence[jax.ShapeDtypeStruct]
) -> list[jax.Array]:
    """As `mosaic.run`."""
    machine, uses = _load(kernel), [x.use for x in kernel.arguments]
    written = [x for x, use in zip((*operands, *fresh), uses, strict=True) if use is not Use.READ]

    def in_order(given: Sequence[np.ndarray], backwards: bool) -> list[np.ndarray]:
        arrays = [np.array(x, order="C").view(U8) for x in given]
        arrays += [np.full(x.size * x.dtype.itemsize, _POISON, U8) for x in fresh]
        for array, use in zip(arrays, uses, strict=True):
            array.flags.writeable = use is not Use.READ
        machine.run(arrays, backwards)
        return arrays

    def callback(*given: np.ndarray) -> list[np.ndarray]:
        try:
            first, second = in_order(given, False), in_order(given, True)
            for i, use in enumerate(uses):
                # The last bits of an atomic sum do depend on the order.
                if use is not Use.SUM and not np.array_equal(first[i], second[i]):
                    raise RuntimeError(f"argument {i} depends on the order of the threads: a race")
        except RuntimeError as error:
            raise RuntimeError(f"jaxkern's GPU code for {name}() has a bug: {error}") from None
        return [x for x, use in zip(first, uses, strict=True) if use is not Use.READ]

    with jax.named_scope("jaxkern_interpreter"):
        return call_back(callback, written, *operands)


def _load(kernel: Kernel) -> _runtime.Interpreter:
    with mlir.make_ir_context(), ir.Location.unknown():
        module = ir.Module.create()
        # The printer takes only their addresses.
        types = [ir.Type.parse("memref<?xi8>")] * (len(kernel.arguments) + 1)
        function = func.FuncOp("kernel", (types, []), ip=ir.InsertionPoint(module.body))
        with ir.InsertionPoint(body := function.add_entry_block()):
            printer.emit(kernel, *body.arguments)
            func.return_([])
        module.operation.verify()
        code = Bytecode(module, "kernel")
    grid = kernel.count(Kind.BLOCKS), kernel.count(Kind.THREADS), kernel.bytes_in(Place.GROUP)
    return _runtime.Interpreter(code.program, code.registers, *grid, code.stacks)
