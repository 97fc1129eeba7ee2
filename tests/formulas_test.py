"""A long array is data: a formula, which is made once and can be inspected."""

import harness
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxkern as jk
from jaxkern.frontend.arrays import Map, Stored, window_of
from jaxkern.ir import indices
from jaxkern.ir.affine import AffineBuilder
from jaxkern.ir.attributes import Part
from jaxkern.ir.formulas import Formula
from jaxkern.ir.graph import Graph, Port, ordered
from jaxkern.ir.ops import F32, I32, Op
from jaxkern.ir.verify import InvalidGraph, verify


class FormulaTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.b = b = AffineBuilder()
        self.x, self.y = (
            Stored(b, F32, [b.node(Op.INPUT, F32, attr=Part(i), shape=(100, 100))]) for i in (0, 1)
        )

    def map(self, shape, entry):
        return Map(self.b, F32, Formula.of(self.b, shape, lambda index: [entry(*index)]), 0)

    def test_its_size_is_that_of_one_step(self):
        calls, x = [], self.x
        for _ in range(20):
            x = self.map(x.shape, lambda *i, x=x: calls.append(i) or self.b(Op.EXP, x.at(i)))
        self.assertEqual([y.op for y in ordered(x.formula.results)[2:]], [Op.ENTRY, Op.EXP])
        self.assertLen([y for y in ordered([x.at((3, 4))]) if y.op is Op.EXP], 20)
        self.assertLen(calls, 20)

    def test_a_known_place_reads_one_side_of_a_choice(self):
        b = self.b
        x = self.map(
            (100, 100), lambda i, j: b.select(b(Op.LT, i, 7), self.x.at((i, j)), self.y.at((j, i)))
        )
        self.assertCountEqual(x.formula.operands, [self.x, self.y])
        made = b.mark()
        self.assertIs(x.at((7, 7)), self.y.at((7, 7)))
        self.assertEqual(b.mark() - made, 1)
        self.assertIs(x.at((6, 2)), self.x.at((6, 2)))

    def test_a_loop_in_it_is_made_once_for_an_index(self):
        b, zero = self.b, self.b.const(0, F32)

        def total(i):
            def step(j, carry):
                return [b(Op.ADD, *carry, self.x.at((i, j)))]

            return b.for_loop(b.const(100, I32), [zero], step)[0]

        x = self.map((100,), total)
        self.assertIs(x.at((5,)), x.at((5,)))
        ports = (Port(F32, shape=(100, 100)),)
        verify(Graph(ports, (Port(F32),) * 2, ((x.at((5,)),), (x.at((6,)),))))

    def test_no_graph_may_have_an_entry(self):
        entry = Formula.of(self.b, (), lambda _: [self.x.at((0, 0))]).results
        with self.assertRaisesRegex(InvalidGraph, "outside its loop or formula"):
            verify(Graph((Port(F32, shape=(100, 100)),), (Port(F32),), (entry,)))

    def test_a_window_is_found_from_its_indices(self):
        b, x = self.b, self.x
        window = self.map((1, 50), lambda i, j: x.at((9, indices.plus(b, j, 3))))
        self.assertEqual(window_of(b, window), (x, (9, 3)))
        for entry in (
            lambda i, j: x.at((j, i)),
            lambda i, j: x.at((0, j)),
            lambda i, j: x.at((i, indices.times(b, j, 2))),
            lambda i, j: b(Op.MUL, x.at((i, j)), np.float32(2)),
        ):
            other = self.map((50, 50), entry)
            self.assertEqual(window_of(b, other), (other, (0, 0)))


class UpdateTest(harness.TestCase):
    @parameterized.product(backend=harness.BACKENDS, items=(1, 37))
    def test_one_term_is_moved_and_masked_and_also_read(self, backend, items):
        self.use(backend)
        i, v = self.rng.integers(0, 600, (items, 1)), self.normal((items, 1))

        def item(i, v):
            y = jnp.zeros(600, v.dtype).at[i].add(v)
            return y.reshape(20, 30).T, jnp.where(v[0] > 0, y, 0)

        want = np.zeros((items, 600), np.float32)
        np.put_along_axis(want, i, v, 1)
        moved, masked = jk.vmap(item)(i, v)
        self.assertSame(moved, want.reshape(-1, 20, 30).mT)
        self.assertSame(masked, want.clip(0))

        def total(x):
            return (jk.vmap(lambda x, i: x.reshape(-1)[i])(x, i) * v).sum()

        self.assertSame(jax.grad(total)(self.normal((items, 20, 30))), want.reshape(-1, 20, 30))


if __name__ == "__main__":
    absltest.main()
