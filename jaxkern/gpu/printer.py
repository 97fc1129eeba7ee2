"""Prints the loop IR as the MLIR that one thread runs, in the arith, scf, gpu and llvm dialects."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, memref, scf

from jaxkern.gpu.expressions import (
    apply,
    constant,
    convert,
    declare,
    enclosing,
    expression,
    type_of,
)
from jaxkern.ir import loops
from jaxkern.ir.loops import ALIGNMENT, WARP, Buffer, Kernel, Kind, Place, Statement, Use, Value
from jaxkern.ir.offsets import Offset
from jaxkern.ir.ops import BOOL, I32, I64, U8, U32, Op

# NVPTX's address spaces.
_POINTERS = {Place.GLOBAL: "!llvm.ptr<1>", Place.GROUP: "!llvm.ptr<3>", Place.LANE: "!llvm.ptr"}
# Marks an index of `getelementptr` as a value, and not a constant.
_DYNAMIC = [-(2**31)]
_U64 = np.dtype(np.uint64)


def emit(kernel: Kernel, *refs: ir.Value) -> None:
    """`refs` are the memrefs of the arguments, and then that of any shared memory."""
    # LLVM refuses a call that has no place in a file.
    with ir.Location.file("jaxkern", 1, 1):
        _Printer(kernel, refs).body(kernel.body)


def _stored(buffer: Buffer) -> np.dtype:
    return U8 if buffer.dtype == BOOL else buffer.real


def _pointer(ref: ir.Value, place: Place) -> ir.Value:
    address = arith.index_castui(type_of(I64), memref.extract_aligned_pointer_as_index(ref))
    return llvm.inttoptr(ir.Type.parse(_POINTERS[place]), address)


def _advanced(pointer: ir.Value, count: ir.Value, dtype: np.dtype) -> ir.Value:
    """Not `inbounds`: only the whole of an offset need be in range, and not its parts."""
    flags = llvm.GEPNoWrapFlags.none
    return llvm.getelementptr(pointer.type, pointer, [count], _DYNAMIC, type_of(dtype), flags)


@contextlib.contextmanager
def _defined(name: str, result: ir.Type, params: Sequence[ir.Type]) -> Iterator[list[ir.Value]]:
    """Opens a function. Unless it is internal it is compiled for the host too, which aborts."""
    options = {"linkage": ir.Attribute.parse("#llvm.linkage<internal>"), "no_inline": True}
    # Mosaic takes a pointer that does not give its alignment to be aligned to 256 bytes.
    aligned: dict[str, ir.Attribute] = {"llvm.align": ir.IntegerAttr.get(type_of(I64), ALIGNMENT)}
    notes = [ir.DictAttr.get(aligned if isinstance(x, llvm.PointerType) else {}) for x in params]
    function = declare(name, result, params, arg_attrs=ir.ArrayAttr.get(notes), **options)
    block = function.body.blocks.append(*params)
    with ir.InsertionPoint(block):
        yield list(block.arguments)


class _Printer:
    def __init__(self, kernel: Kernel, refs: Sequence[ir.Value]) -> None:
        self._values: dict[Value, ir.Value] = {}
        pairs = zip(kernel.arguments, refs, strict=False)
        self._starts = {buffer: _pointer(ref, Place.GLOBAL) for buffer, ref in pairs}
        self._shared = [_pointer(x, Place.GROUP) for x in refs[len(kernel.arguments) :]]
        self._functions = {x: f"jaxkern_function{i}" for i, x in enumerate(kernel.functions)}
        self._pieces: dict[loops.Piece, str] = {}
        for function in kernel.functions:
            self._function(function)

    def value(self, x: Value) -> ir.Value:
        return constant(x.attr, x.dtype) if x.op is Op.CONST else self._values[x]

    def values(self, xs: Sequence[Value]) -> list[ir.Value]:
        return list(map(self.value, xs))

    def _bind(self, xs: Sequence[Value], values: Sequence[ir.Value]) -> None:
        self._values.update(zip(xs, values, strict=True))

    def body(self, body: Sequence[Statement]) -> None:
        for x in body:
            match x:
                case Value(op=Op.EXCHANGE):
                    self._values[x] = _exchanged(self.value(x.args[0]), x.dtype, x.attr)
                case Value(op=Op.UNIFORM):
                    self._values[x] = self.value(x.args[0])
                case Value():
                    self._values[x] = expression(x, self.values(x.args))
                case loops.Load():
                    self._bind(x.results, self._load(x.buffer, x.offset, x.results))
                case loops.Store():
                    with self._masked(x.mask):
                        self._store(x)
                case loops.Sum():
                    with self._masked(x.mask):
                        self._sum(x)
                case loops.Allocate():
                    self._starts[x.buffer] = self._allocate(x.buffer)
                case loops.Loop():
                    self._loop(x)
                case loops.While():
                    self._while(x)
                case loops.If():
                    self._branch(x)
                case loops.Reduce():
                    self._values[x.result] = self._reduce(x)
                case loops.Barrier():
                    gpu.barrier()
                case loops.Call():
                    result, name = type_of(x.result.dtype), self._functions[x.function]
                    self._values[x.result] = llvm.call(
                        result, self.values(x.args), [], [], callee=name
                    )
                case loops.Piece():
                    self._piece(x)
                case loops.Run():
                    self._piece(x.piece)
                case _:
                    raise NotImplementedError(type(x).__name__)

    def _piece(self, x: loops.Piece) -> None:
        is_new, outer = x not in self._pieces, self._starts
        name = self._pieces.setdefault(x, f"jaxkern_piece{len(self._pieces)}")
        pointers = [outer[buffer] for buffer in x.buffers]
        llvm.call(None, pointers, [], [], callee=name)
        if not is_new:
            return
        with _defined(name, ir.Type.parse("!llvm.void"), [y.type for y in pointers]) as given:
            self._starts = dict(zip(x.buffers, given, strict=True))
            self.body(x.body)
            llvm.return_()
        self._starts = outer

    def _function(self, function: loops.Function) -> None:
        params = [type_of(x.dtype) for x in function.params]
        with _defined(self._functions[function], type_of(function.result.dtype), params) as given:
            self._bind(function.params, given)
            self.body(function.body)
            llvm.return_(arg=self.value(function.result))

    def _allocate(self, buffer: Buffer) -> ir.Value:
        if buffer.place is Place.GROUP:
            return _advanced(self._shared[0], constant(buffer.start, I64), U8)
        # In the first block, so that the frame has a fixed size.
        entry = enclosing("gpu.launch", "func.func", "llvm.func").regions[0].blocks[0]
        with ir.InsertionPoint.at_block_begin(entry):
            pointer, size = ir.Type.parse(_POINTERS[Place.LANE]), constant(buffer.size, I32)
            return llvm.alloca(pointer, size, type_of(_stored(buffer)), alignment=ALIGNMENT)

    def _address(self, buffer: Buffer, offset: Offset) -> tuple[ir.Value, int]:
        """With the alignment that is sure, from which LLVM joins neighbouring accesses."""
        pointer, dtype = self._starts[buffer], _stored(buffer)
        total = None
        for x, factor in offset.terms:
            term = convert(self.value(x), x.dtype, I64)
            term = term if factor == 1 else arith.muli(term, constant(factor, I64))
            total = term if total is None else arith.addi(total, term)
        if total is not None:
            pointer = _advanced(pointer, total, dtype)
        if offset.constant:
            pointer = _advanced(pointer, constant(offset.constant, I64), dtype)
        known = ALIGNMENT if buffer.place is Place.GLOBAL else dtype.itemsize
        return pointer, math.gcd(known, offset.divisor * dtype.itemsize)

    def _load(self, buffer: Buffer, offset: Offset, like: Sequence[Value]) -> list[ir.Value]:
        pointer, alignment = self._address(buffer, offset)
        dtype, count = _stored(buffer), len(like)
        kind = ir.VectorType.get([count], type_of(dtype)) if count > 1 else type_of(dtype)
        is_constant = buffer.use is Use.READ
        entries = [llvm.load(kind, pointer, alignment=alignment, invariant=is_constant or None)]
        if count > 1:
            entries = [llvm.extractelement(entries[0], constant(i, I32)) for i in range(count)]
        if buffer.dtype == BOOL:
            return [apply(Op.NE, U8, x, constant(0, U8)) for x in entries]
        return [convert(x, dtype, like[0].dtype) for x in entries]

    def _store(self, x: loops.Store) -> None:
        values, dtype = self.values(x.values), _stored(x.buffer)
        if x.adds:
            (old,) = self._load(x.buffer, x.offset, x.values)
            values = [apply(Op.ADD, x.values[0].dtype, old, values[0])]
        stored, *others = entries = [convert(y, x.values[0].dtype, dtype) for y in values]
        if others:
            stored = llvm.mlir_undef(ir.VectorType.get([len(entries)], type_of(dtype)))
            for i, entry in enumerate(entries):
                stored = llvm.insertelement(stored, entry, constant(i, I32))
        pointer, alignment = self._address(x.buffer, x.offset)
        llvm.store(stored, pointer, alignment=alignment)

    def _sum(self, x: loops.Sum) -> None:
        """Relaxed: nothing reads the sum until the kernel has ended."""
        pointer, _ = self._address(x.buffer, x.offset)
        term = convert(self.value(x.value), x.value.dtype, x.buffer.real)
        relaxed = llvm.AtomicOrdering.monotonic
        llvm.atomicrmw(llvm.AtomicBinOp.fadd, pointer, term, relaxed, syncscope="device")

    @contextlib.contextmanager
    def _masked(self, mask: Value | None) -> Iterator[None]:
        if not mask:
            yield
            return
        with ir.InsertionPoint(scf.IfOp(self.value(mask)).then_block):
            yield
            scf.yield_([])

    def _branch(self, x: loops.If) -> None:
        results, inner = [y for y, _ in x.results], [y for _, y in x.results]
        op = scf.IfOp(
            self.value(x.condition), [type_of(y.dtype) for y in results], has_else=bool(results)
        )
        with ir.InsertionPoint(op.then_block):
            self.body(x.body)
            scf.yield_(self.values(inner))
        if results:
            with ir.InsertionPoint(op.else_block):
                scf.yield_([constant(0, y.dtype) for y in results])
        self._bind(results, list(op.results))

    def _loop(self, x: loops.Loop) -> None:
        assert x.index
        assert x.count
        dtype = x.index.dtype
        if x.kind in (Kind.BLOCKS, Kind.THREADS):
            number = (gpu.block_id if x.kind is Kind.BLOCKS else gpu.thread_id)(gpu.Dimension.x)
            self._values[x.index] = arith.index_castui(type_of(dtype), number)
            return self.body(x.body)
        starts = self.values([c.start for c in x.carries])
        op = scf.ForOp(constant(0, dtype), self.value(x.count), constant(1, dtype), starts)
        self._values[x.index] = op.induction_variable
        return self._steps(x, op, op.body, list(op.inner_iter_args))

    def _while(self, x: loops.While) -> None:
        starts = self.values([c.start for c in x.carries])
        types = [y.type for y in starts]
        op = scf.WhileOp(types, starts)
        test, body = op.before.blocks.append(*types), op.after.blocks.append(*types)
        with ir.InsertionPoint(test):
            scf.condition(test.arguments[0], list(test.arguments))
        self._steps(x, op, body, list(body.arguments))

    def _steps(
        self, x: loops.Loop | loops.While, op: ir.OpView, body: ir.Block, variables: list[ir.Value]
    ) -> None:
        self._bind([c.variable for c in x.carries], variables)
        with ir.InsertionPoint(body):
            self.body(x.body)
            scf.yield_(self.values([c.following for c in x.carries]))
        self._bind([c.final for c in x.carries], list(op.results))

    def _reduce(self, x: loops.Reduce) -> ir.Value:
        total, dtype = self.value(x.value), x.value.dtype
        for distance in (1 << i for i in range(x.bits.bit_length()) if x.bits >> i & 1):
            total = apply(x.op, dtype, total, _exchanged(total, dtype, distance))
        return total


def _exchanged(x: ir.Value, dtype: np.dtype, distance: int) -> ir.Value:
    """The value of the thread whose number differs in that bit. A shuffle moves 32 bits."""
    word = BOOL if dtype == BOOL else np.dtype(f"u{dtype.itemsize}")

    def shuffled(bits: ir.Value) -> ir.Value:
        everyone, apart, last = (constant(n, I32) for n in (-1, distance, WARP - 1))
        args = [everyone, convert(bits, word, U32), apart, last]
        moved = llvm.call_intrinsic(type_of(U32), "llvm.nvvm.shfl.sync.bfly.i32", args, [], [])
        return convert(moved, U32, word)

    bits = arith.bitcast(type_of(word), x) if dtype.kind == "f" else x
    other = shuffled(bits)
    if word == _U64:
        half = constant(32, word)
        other = arith.ori(other, arith.shli(shuffled(arith.shrui(bits, half)), half))
    return arith.bitcast(x.type, other) if dtype.kind == "f" else other
