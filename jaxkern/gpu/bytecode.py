"""Translates a kernel's MLIR into a program for the interpreter of csrc/runtime/interpreter.h.

It reads only the MLIR, and never the loop IR, so that a fault of the printer's shows too.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

# These give the same bits, or the same pointer.
_RENAMINGS = frozenset(
    {
        *("arith.bitcast", "arith.extui", "arith.index_castui"),
        *("memref.extract_aligned_pointer_as_index", "llvm.inttoptr"),
    }
)
_PREDICATES = {"arith.cmpi": arith.CmpIPredicate, "arith.cmpf": arith.CmpFPredicate}
_SHUFFLE = "llvm.nvvm.shfl.sync.bfly.i32"
_ZERO = 0


@dataclasses.dataclass(frozen=True)
class _Pointer:
    """The number of a memory, and the register that holds an offset in bytes."""

    memory: int
    offset: int = _ZERO


@functools.cache
def _bits_of(name: str) -> int:
    return int(name.lstrip("bfi"))


def _bits(kind: ir.Type) -> int:
    return _bits_of(str(kind))


class Bytecode:
    """The program of a function of memrefs: the arguments, and then the shared memory.

    Attributes:
      registers: their starting values.
      stacks: the bytes of each `alloca`.
    """

    def __init__(self, module: ir.Module, name: str) -> None:
        self.program: list[tuple[str, list[int]]] = []
        self.registers = [0]
        self.stacks: list[int] = []
        self._functions = ir.SymbolTable(module.operation)
        self._constants = {0: _ZERO}
        # A scalar's register, a vector's list of them, or a pointer.
        self._places: dict[ir.Value, Any] = {}
        body = self._functions[name].regions[0].blocks[0]
        self._memories = len(body.arguments)
        self._block(body, [_Pointer(i) for i in range(self._memories)])
        self._add("end")

    def _add(self, name: str, *fields: int) -> list[int]:
        self.program.append((name, list(fields)))
        return self.program[-1][1]

    def _new(self, count: int) -> list[int]:
        self.registers += [0] * count
        return list(range(len(self.registers) - count, len(self.registers)))

    def _constant(self, bits: int) -> int:
        if bits not in self._constants:
            self._constants[bits] = len(self.registers)
            self.registers.append(bits)
        return self._constants[bits]

    def _operation(self, name: str, args: Sequence[int], bits: int = 64, to: int = 64) -> int:
        (result,) = self._new(1)
        self._add(name, result, *args, *[_ZERO] * (3 - len(args)), bits, to)
        return result

    def _assign(self, registers: Sequence[int], values: Sequence[int]) -> None:
        """All at once, as a loop's carries may swap."""
        values = [self._operation("move", [x]) if x in registers else x for x in values]
        for register, value in zip(registers, values, strict=True):
            self._add("move", register, value, _ZERO, _ZERO, 64, 64)

    def _block(self, block: ir.Block, arguments: Sequence[Any]) -> list[Any]:
        """Returns the operands of its terminator."""
        self._places.update(zip(block.arguments, arguments, strict=True))
        *ops, last = (x.operation for x in block.operations)
        for op in ops:
            results = self._translate(op, [self._places[x] for x in op.operands])
            self._places.update(zip(op.results, results, strict=True))
        return [self._places[x] for x in last.operands]

    def _translate(self, op: ir.Operation, args: list[Any]) -> Sequence[Any]:
        name = op.name
        attributes: Any = op.attributes
        if name in _RENAMINGS:
            return args
        match name:
            case "arith.constant":
                return [self._constant(_pattern(attributes["value"]))]
            case "scf.if" | "scf.for" | "scf.while":
                blocks = [region.blocks[0] for region in op.regions if len(region.blocks)]
                control = {"scf.if": self._if, "scf.for": self._for, "scf.while": self._while}
                return control[name](op, blocks, args)
            case "gpu.thread_id" | "gpu.block_id":
                return self._add(name.removeprefix("gpu."), *self._new(1))
            case "gpu.barrier":
                return self._add("barrier")
            case "llvm.alloca":
                self.stacks.append(
                    self.registers[args[0]] * _bits(attributes["elem_type"].value) // 8
                )
                return [_Pointer(self._memories + len(self.stacks) - 1)]
            case "llvm.getelementptr":
                size = self._constant(_bits(attributes["elem_type"].value) // 8)
                step = self._operation("arith.muli", [args[1], size])
                offset = self._operation("arith.addi", [args[0].offset, step])
                return [_Pointer(args[0].memory, offset)]
            case "llvm.load" | "llvm.store" | "llvm.atomicrmw":
                return self._access(op, args)
            case "llvm.mlir.undef":
                return [[None] * op.result.type.shape[0]]
            case "llvm.extractelement":
                return [args[0][self.registers[args[1]]]]
            case "llvm.insertelement":
                vector, position = args[0], self.registers[args[2]]
                return [[*vector[:position], args[1], *vector[position + 1 :]]]
            case "llvm.call":
                name = attributes["callee"].value
                if len(blocks := self._functions[name].regions[0].blocks):
                    return self._block(blocks[0], args)
                name = name.removesuffix("f") if _bits(op.result.type) == 32 else name
            case "llvm.call_intrinsic" if attributes["intrin"].value == _SHUFFLE:
                if [self.registers[args[i]] for i in (0, 3)] != [2**32 - 1, 31]:
                    raise NotImplementedError("a shuffle of part of a warp")
                return self._add("shuffle", *self._new(1), *args[1:3])[:1]
            case "llvm.call_intrinsic":
                name = attributes["intrin"].value.rpartition(".")[0]
            case "arith.cmpi" | "arith.cmpf":
                name += f" {_PREDICATES[name](attributes['predicate'].value)}"
            case "arith.extf" | "arith.truncf":
                name += "".join(
                    f" {x.type}" for x in (*op.operands, op.result) if _bits(x.type) == 16
                )
        return [self._operation(name, args, _bits(op.operands[0].type), _bits(op.result.type))]

    def _access(self, op: ir.Operation, args: list[Any]) -> list[Any]:
        name = op.name.removeprefix("llvm.")
        attributes: Any = op.attributes
        pointer, *values = args[::-1] if name == "store" else args
        kind = op.operands[0].type if name == "store" else op.result.type
        is_vector = isinstance(kind, ir.VectorType)
        element, count = (kind.element_type, kind.shape[0]) if is_vector else (kind, 1)
        size = _bits(element) // 8
        registers = self._new(count)
        if values:
            self._assign(registers, values[0] if is_vector else values)
        if name == "atomicrmw":
            if (str(kind), attributes["bin_op"].value) != ("f64", llvm.AtomicBinOp.fadd):
                raise NotImplementedError("an atomic that is not a sum of float64")
            name = "atomic_add"
        name = "invariant_load" if "invariant" in attributes else name
        # A GPU needs every access aligned to its size, whatever less is claimed of it.
        alignment = max(
            attributes["alignment"].value if "alignment" in attributes else 1, size * count
        )
        self._add(name, registers[0], pointer.offset, pointer.memory, size, count, alignment)
        return [registers if is_vector else registers[0]] * len(op.results)

    def _if(self, op: ir.Operation, blocks: Sequence[ir.Block], args: list[int]) -> list[int]:
        results = self._new(len(op.results))
        jump = self._add("jump_unless", args[0])
        self._assign(results, self._block(blocks[0], []))
        if blocks[1:]:
            jump, skip = self._add("jump_unless", _ZERO), jump
            skip.append(len(self.program))
            self._assign(results, self._block(blocks[1], []))
        jump.append(len(self.program))
        return results

    def _for(self, op: ir.Operation, blocks: Sequence[ir.Block], args: list[int]) -> list[int]:
        (start, stop, step, *starts), bits = args, _bits(op.operands[0].type)
        variables = self._new(1 + len(starts))
        self._assign(variables, [start, *starts])
        top = len(self.program)
        leave = self._add(
            "jump_unless", self._operation("arith.cmpi slt", [variables[0], stop], bits)
        )
        following = self._block(blocks[0], variables)
        index = self._operation("arith.addi", [variables[0], step], bits, bits)
        self._assign(variables, [index, *following])
        self._add("jump_unless", _ZERO, top)
        leave.append(len(self.program))
        return variables[1:]

    def _while(self, op: ir.Operation, blocks: Sequence[ir.Block], args: list[int]) -> list[int]:
        variables = self._new(len(args))
        self._assign(variables, args)
        top = len(self.program)
        condition, *passed = self._block(blocks[0], variables)
        leave = self._add("jump_unless", condition)
        self._assign(variables, self._block(blocks[1], passed))
        self._add("jump_unless", _ZERO, top)
        leave.append(len(self.program))
        return passed


def _pattern(constant: Any) -> int:
    bits = _bits(constant.type)
    if isinstance(constant, ir.FloatAttr):
        return int(np.array(constant.value, f"f{bits // 8}").view(f"u{bits // 8}"))
    return int(constant.value) % 2**bits
