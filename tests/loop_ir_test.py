"""The loop IR's verifier and text, and the interpreter, on kernels that are written by hand."""

import contextlib
import itertools

import jax
import numpy as np
from absl.testing import absltest, parameterized

from jaxkern.gpu import interpreter
from jaxkern.ir import loops
from jaxkern.ir.code import Code, variable
from jaxkern.ir.loops import Buffer, Kernel, Kind, Place, Use
from jaxkern.ir.offsets import Offset
from jaxkern.ir.ops import BOOL, F32, I32, U32, Form, Op
from jaxkern.ir.text import text_of
from jaxkern.ir.verify_loops import InvalidKernel, verify_loops

BLOCKS, THREADS, SIZE = 2, 128, 256
X = np.arange(SIZE, dtype=np.float32)


def at(index, factor=1, constant=0):
    return Offset(((index, factor),), constant)


class Sketch:
    """A kernel from `x` to `y`, whose threads run what `body(self)` adds to `code`."""

    def __init__(self, body, dtypes=(F32, F32), size=SIZE):
        code = self.code = Code()
        self.x = Buffer(Place.GLOBAL, dtypes[0], size, Use.READ)
        self.y = Buffer(Place.GLOBAL, dtypes[1], size)
        with (
            code.loop(Kind.BLOCKS, code.const(BLOCKS, U32)) as self.block,
            code.loop(Kind.THREADS, code.const(THREADS, U32)) as self.thread,
        ):
            self.i = code(Op.ADD, code(Op.MUL, self.block, THREADS), self.thread)
            body(self)
        self.kernel = Kernel([self.x, self.y], code.body)

    def read(self, offset=None, buffer=None, count=1):
        return self.read_run(offset or at(self.i), buffer or self.x, count)[0]

    def read_run(self, offset, buffer, count):
        first = self.code.load(buffer, offset, True)
        self.code.body[-1].results += tuple(variable(first.dtype, True) for _ in range(count - 1))
        return self.code.body[-1].results

    def write(self, value, offset=None, buffer=None):
        self.code.add(loops.Store((value,), buffer or self.y, offset or at(self.i)))

    def allocated(self, place):
        self.code.add(loops.Allocate(buffer := Buffer(place, F32, THREADS, room=4 * THREADS)))
        return buffer

    def below(self, limit):
        return self.code.only_if(self.code(Op.LT, self.thread, limit))

    def run(self, x=X):
        fresh = [jax.ShapeDtypeStruct((self.y.size,), self.y.dtype)]
        with jax.enable_x64(True):
            return np.asarray(
                jax.jit(lambda x: interpreter.run(self.kernel, "f", [x], fresh))(x)[0]
            )


def reverse(s, waits=True, limit=None):
    shared = s.allocated(Place.GROUP)
    s.write(s.read(), at(s.thread), shared)
    with s.below(limit) if limit else contextlib.nullcontext():
        if waits:
            s.code.add(loops.Barrier())
    s.write(s.read(at(s.thread, -1, THREADS - 1), shared))


def warp_sums(s, limit=None):
    with s.below(limit) if limit else contextlib.nullcontext():
        s.code.add(loops.Reduce(total := variable(F32, True), Op.ADD, s.read(), 31))
        s.write(total)


def escape(s):
    with s.below(5):
        inner = s.read()
    s.write(inner)


def uniform_carry(s):
    s.code.carrying(s.code.const(2, I32), [s.code.const(0, F32)], [False], lambda i, c: [s.read()])


def nested_threads(s):
    with s.code.loop(Kind.THREADS, s.code.const(32, U32)):
        pass


class VerifierTest(parameterized.TestCase):
    @parameterized.parameters(
        (escape, "reads a value out of scope"),
        (uniform_carry, "takes a varying value as uniform"),
        (lambda s: s.code.load(s.x, at(s.i), False), "takes a varying value as uniform"),
        (lambda s: s.code.add(s.i), "defines something twice"),
        (lambda s: s.code.op(Op.ADD, F32, s.read(), s.i), "mixes types"),
        (lambda s: s.write(s.i), "mixes types"),
        (lambda s: s.write(s.read(), buffer=s.x), "misuses a buffer"),
        (lambda s: s.read(buffer=Buffer(Place.LANE, F32, 9)), "buffer out of scope"),
        (lambda s: s.read(Offset((), SIZE)), "out of bounds"),
        (lambda s: s.read(at(s.i, 2), count=4), "not aligned"),
        (lambda s: s.read(at(s.read())), "bad offset"),
        (lambda s: reverse(s, limit=64), "`barrier` may be missed by some threads"),
        (lambda s: warp_sums(s, limit=5), "may be missed by some threads"),
        (lambda s: s.code.op(Op.INDEX, I32), "cannot be used under"),
        (lambda s: s.allocated(Place.ROW), "cannot be used under"),
        (nested_threads, "cannot be used under"),
    )
    def test_a_bad_kernel_is_rejected(self, body, problem):
        with self.assertRaisesRegex(InvalidKernel, problem):
            verify_loops(Sketch(body).kernel)

    def test_text(self):
        verify_loops(kernel := Sketch(reverse).kernel)
        want = """\
kernel(b0: global float32[256] read, b1: global float32[256] write):
  for blocks u0 in 2:
    for threads v1 in 128:
      u2: uint32 = mul u0 128
      v3: uint32 = add u2 v1
      b2: group float32[128]
      v4 = b0[v3]
      b2[v1] = v4
      barrier
      v5 = b2[v1 * -1 + 127]
      b1[v3] = v5
"""
        self.assertEqual(text_of(kernel), want)


class InterpreterTest(parameterized.TestCase):
    def test_shared_memory_and_barriers(self):
        np.testing.assert_array_equal(Sketch(reverse).run(), X.reshape(BLOCKS, -1)[:, ::-1].ravel())

    def test_shuffles(self):
        np.testing.assert_array_equal(Sketch(warp_sums).run(), X.reshape(-1, 32).sum(1).repeat(32))

    @parameterized.parameters(None, Place.GROUP, Place.LANE)
    def test_fresh_memory_is_poisoned(self, place):
        def body(s):
            if place:
                s.write(s.read(at(s.thread), buffer := s.allocated(place)))
                # The next block must not find this.
                s.write(s.read(), at(s.thread), buffer)

        self.assertTrue(np.isnan(Sketch(body).run()).all())

    @parameterized.named_parameters(
        (
            "past_the_end",
            lambda s: s.read(at(s.i, 1, 1)),
            "127 of block 1 reads 4 bytes at 1024 .*out of bounds",
        ),
        ("before_the_start", lambda s: s.write(s.read(), at(s.i, 1, -1)), "writes 4 bytes at -4"),
        (
            "past_a_stack_array",
            lambda s: s.read(buffer=s.allocated(Place.LANE)),
            "a stack array, out",
        ),
        (
            "past_shared_memory",
            lambda s: s.read(buffer=s.allocated(Place.GROUP)),
            "shared memory, out",
        ),
        (
            "misaligned_vector",
            lambda s: s.read(at(s.thread), count=4),
            "16 bytes at 4 .*misaligned",
        ),
        ("written_operand", lambda s: s.write(s.read(), buffer=s.x), "only for reading"),
        ("missing_barrier", lambda s: reverse(s, waits=False), "a race"),
        ("masked_barrier", lambda s: reverse(s, limit=64), "do not reach the same barrier"),
        ("masked_shuffle", lambda s: warp_sums(s, limit=5), "do not reach the same shuffle"),
        ("threads_collide", lambda s: s.write(s.read(), at(s.block)), "a race"),
        ("blocks_collide", lambda s: s.write(s.read(), at(s.thread)), "a race"),
        ("division", lambda s: s.code.op(Op.DIV, U32, s.i, s.thread), "divides an integer by zero"),
        ("shift", lambda s: s.code.op(Op.SHL, U32, s.i, s.i), "shifts by more bits"),
        ("cast", lambda s: s.code.cast(s.read(), np.dtype("int8")), "out of range"),
    )
    def test_a_planted_fault_is_seen(self, body, fault):
        with self.assertRaisesRegex(Exception, f"GPU code for f.. has a bug: .*{fault}"):
            Sketch(body).run()

    @parameterized.parameters("bool", "int8", "uint8", "int32", "uint64", "float32", "float64")
    def test_each_operation_gives_the_bits_that_folding_does(self, name):
        dtype = np.dtype(name)
        samples = (
            [-0.0, 0, 2.5, -7, 1e-40, np.inf, np.nan] if dtype.kind == "f" else [1, 3, -7, -128]
        )
        samples = np.array([False, True] if dtype == BOOL else samples).astype(dtype)
        pairs = np.resize(list(itertools.product(samples, repeat=2)), (SIZE, 2))
        for op in (x for x in Op if x.spec.fold and dtype.kind in x.spec.kinds):
            given, result = pairs.copy(), BOOL if op.spec.form is Form.COMPARE else dtype
            if op in (Op.SHL, Op.SHR):
                given[:, 1] &= 7

            def body(s, op=op, result=result):
                args = s.read_run(at(s.i, 2), s.x, 2)[: op.spec.arity]
                s.write(s.code.op(op, result, *args))

            got = Sketch(body, (dtype, result), 2 * SIZE).run(given.ravel())[:SIZE]
            with np.errstate(all="ignore"):
                want = np.array([op.spec.fold(*x[: op.spec.arity]) for x in given], result)
            np.testing.assert_array_equal(got, want, repr(op))
            np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(want[got == 0]))


if __name__ == "__main__":
    absltest.main()
