"""The compiler's own tables, and the checks that keep them true."""

import ast
import dataclasses
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jaxkern as jk
from jaxkern.cpu.expressions import EXPRESSIONS
from jaxkern.frontend import registry, steps
from jaxkern.frontend.expand import graph_of
from jaxkern.ir.attributes import Part
from jaxkern.ir.builder import Builder
from jaxkern.ir.graph import Graph, Node, Port
from jaxkern.ir.memory import Memory, Storage
from jaxkern.ir.ops import ARITHMETIC, BOOL, F32, I32, Op
from jaxkern.ir.verify import InvalidGraph, verify

# Each may import only those after it.
LAYERS = ["ops", "twins", "kernel", "items", "primitive", "gpu", "cpu", "schedule"]
LAYERS += ["frontend", "maths", "ir"]


class TablesTest(parameterized.TestCase):
    def test_the_cpu_back_end_has_each_operation(self):
        arithmetic = {op for op in Op if op.spec.form in ARITHMETIC} - {Op.REDUCE}
        # The scheduler makes a clamp of the first, and the second gives no vector.
        arithmetic -= {Op.FIT, Op.UNIFORM}
        self.assertCountEqual(EXPRESSIONS, arithmetic | {Op.INDEX, Op.LENGTH, Op.LANE})

    @parameterized.parameters("float32", "int32")
    def test_folding_gives_the_bits_that_a_kernel_does(self, dtype):
        names = {Op.ROUND: jnp.rint, Op.SHL: lax.shift_left, Op.SHR: lax.shift_right_arithmetic}
        floats = dtype == "float32"
        values = [-0.0, 0.0, 2.5, -7, np.inf, np.nan] if floats else [1, 3, 7, -7, -(2**31)]
        x, y = (v.ravel() for v in np.meshgrid(*[np.array(values, dtype)] * 2))
        ops = [op for op in Op if op.spec.fold and np.dtype(dtype).kind in op.spec.kinds]

        def arguments(op, x, y):
            return (x, y & 7 if op in (Op.SHL, Op.SHR) else y)[: op.spec.arity]

        def function(op):
            return names.get(op) or getattr(lax, repr(op), None) or getattr(lax, f"bitwise_{op!r}")

        with jk.backend("native"):
            results = jk.elementwise(lambda *a: [function(op)(*arguments(op, *a)) for op in ops])(
                x, y
            )
        b = Builder()
        for op, want in zip(ops, results, strict=True):
            pairs = zip(*arguments(op, x, y), strict=True)
            got = np.array([b(op, *(b.const(v, x.dtype) for v in pair)).attr for pair in pairs])
            np.testing.assert_array_equal(got, want, repr(op))
            np.testing.assert_array_equal(np.signbit(got)[got == 0], np.signbit(want)[got == 0])

    def test_a_second_rule_for_a_primitive_is_rejected(self):
        for numbers in registry.Numbers:
            with self.assertRaisesRegex(ValueError, "add already has a rule"):
                registry.register("add", registry.Rule(), numbers)

    @parameterized.parameters(
        (jnp.sin, None),
        (lambda x: lax.scan(lambda c, u: (c + u, c), x[0], x), None),
        (lambda x: lax.cond(x[0] > 0, jnp.fft.fft, jnp.fft.ifft, x), "fft"),
        (jnp.sort, "sort on 2000 entries"),
        (lambda x: x.astype(jnp.float8_e5m2), "float8"),
    )
    def test_a_program_can_be_asked_about_before_lowering(self, function, cause):
        jaxpr = jax.make_jaxpr(function)(np.ones(2000, np.float32))
        self.assertRegex(str(steps.why_not(jaxpr)), cause or "^None$")

    def test_imports_go_down(self):
        root = pathlib.Path(jk.__file__).parent
        for path in root.rglob("*.py"):
            if (layer := path.relative_to(root).parts[0].removesuffix(".py")) not in LAYERS:
                continue
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom):
                    names = {f"{node.module}.{x.name}".split(".")[1] for x in node.names}
                    above = names & set(LAYERS[: LAYERS.index(layer)])
                    self.assertFalse(node.module.startswith("jaxkern") and above, (path, above))


class VerifierTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.b = Builder()
        self.x = self.b.node(Op.INPUT, F32, attr=Part(0))
        self.table = self.b.node(Op.INPUT, F32, attr=Part(1), shape=(3,))

    def number(self, n):
        return self.b.const(n, I32)

    def escaped(self):
        inside = []
        self.b.for_loop(self.number(2), [self.x], lambda i, c: inside.extend(c) or c)
        return inside[0]

    def reduced_in_a_loop(self):
        def step(i, carries):
            return [self.b.node(Op.REDUCE, F32, *carries, attr=Op.ADD)]

        return self.b.for_loop(self.number(2), [self.x], step)[0]

    def written_operand(self):
        written = self.b.write(Op.STORE, self.table, self.b.true, self.x, [self.number(0)])
        return self.b.load(written, [self.number(0)])

    @parameterized.parameters(
        (lambda t: Node(Op.ADD, F32, (t.x,)), "takes 2 arguments"),
        (lambda t: Node(Op.ADD, F32, (t.x, t.number(1))), "mixes types"),
        (lambda t: Node(Op.EXP, I32, (t.number(1),)), "bad type"),
        (lambda t: Node(Op.CAST, BOOL, (t.x,)), "bad type"),
        (lambda t: Node(Op.NEG, F32, (t.x,), attr="stray"), "attribute"),
        (lambda t: dataclasses.replace(t.x, attr=Part(2)), "no operand"),
        (lambda t: t.b.load(t.table, [t.number(3)]), "out of bounds"),
        (lambda t: t.b.load(t.table, [t.x]), "not int32"),
        (lambda t: t.written_operand(), "only read"),
        (lambda t: t.escaped(), "outside its loop"),
        (lambda t: t.reduced_in_a_loop(), "inside a region"),
    )
    def test_a_bad_graph_is_rejected(self, make, problem):
        node = make(self)
        with self.assertRaisesRegex(InvalidGraph, problem):
            verify(Graph((Port(F32), Port(F32, shape=(3,))), (Port(node.dtype),), ((node,),)))


class MemoryTest(parameterized.TestCase):
    def memory(self, function, *args):
        jaxpr = jax.make_jaxpr(function)(*args)
        *_, call = (x.params["call"] for x in jaxpr.eqns if "call" in x.params)
        return Memory(graph_of(call, "cpu"))

    def copies_in_loops(self, memory):
        inner = (x for node, copies in memory.opening.items() if node.level for x in copies)
        closing = (x for copies in memory.closing.values() for x in copies)
        return [x for x in (*inner, *closing) if isinstance(x.source, Storage)]

    @parameterized.parameters(
        lambda i, x, b: b.at[i].set(x),
        lambda i, x, b: (new := b.at[i].set(x)).at[i + 1].add(b[i] + new[0]),
        lambda i, x, b: jnp.where(x > i, b.at[i].set(x), b),
        lambda i, x, b: lax.cond(x > i, lambda b: b.at[i].set(x), lambda b: b.at[0].add(x), b),
    )
    def test_a_carried_buffer_is_updated_in_place(self, update):
        def function(x):
            step = lambda s: (s[0] + 1, update(s[0], x, s[1]))  # noqa: E731
            return lax.while_loop(lambda s: s[0] < x, step, (0, jnp.zeros(1000)))[1]

        memory = self.memory(jk.vmap(function), np.ones(8, np.float32))
        self.assertEmpty(self.copies_in_loops(memory))
        self.assertLen(memory.scratch(), 1)

    def test_a_scans_outputs_and_a_tables_gradient_need_no_scratch(self):
        def walk(table, x):
            return lax.scan(lambda c, _: (c + 1, table[c] + table[0]), x, length=100)[1]

        args = np.ones(10**5, np.float32), np.arange(8, dtype=np.int32)
        mapped = jk.vmap(walk, (None, 0))
        self.assertEmpty(self.memory(mapped, *args).scratch())
        tape = self.memory(jax.grad(lambda *a: mapped(*a).sum()), *args).scratch()
        self.assertLessEqual(sum(x.size for x in tape), 200)


if __name__ == "__main__":
    absltest.main()
