"""Products of matrices in kernels: tiles, packed operands, blocks, and what leaves a loop."""

import dataclasses
import re
from unittest import mock

import forcing
import harness
import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from absl.testing import absltest, parameterized
from jax import lax

import jaxkern as jk
from jaxkern import cpu
from jaxkern.cpu import launcher
from jaxkern.frontend import regrouping

BF16 = jnp.bfloat16


class ProductTest(harness.TestCase):
    def alone(self, function, *args, form="group"):
        with forcing.forced(forcing.FORMS[form]) as record:
            results = jax.jit(lambda *args: function(*args))(*args)
        self.assertTrue(record.ran())
        return results

    def assertAlike(self, got, want, eps=256):
        self.assertClose(got, want, eps, harness.typical(want))


class TileTest(ProductTest):
    @harness.sweep(
        harness.product(
            subscripts=["ik,kj->ij", "ik,jk->ij", "ki,kj->ji", "aki,jka->ija"],
            dtype=["float32", "float64", "bfloat16", "float16", "complex64", "int32"],
            sizes=[(17, 19, 33), (7, 131, 26), (32, 128, 128)],
        ),
        quick=lambda subscripts, dtype, sizes: (
            (subscripts, dtype, sizes[0])
            in [
                ("ik,jk->ij", "float32", 7),
                ("ki,kj->ji", "float64", 17),
                ("ik,kj->ij", "bfloat16", 17),
                ("aki,jka->ija", "complex64", 17),
            ]
        ),
    )
    def test_a_product_is_numpys(self, subscripts, dtype, sizes):
        size = dict(zip("ikja", (*sizes, 2), strict=True))
        shapes = ([2, *map(size.get, x)] for x in re.split(",|->", subscripts)[:2])
        a, b = (
            (4 * self.normal(x, "c16" if "complex" in dtype else "f8")).astype(dtype)
            for x in shapes
        )
        got = self.alone(jk.vmap(lambda a, b: jnp.einsum(subscripts, a, b)), a, b)
        want = [np.einsum(subscripts, *map(harness.exact, pair)) for pair in zip(a, b, strict=True)]
        self.assertClose(
            got,
            np.array(want),
            16 if got.dtype.itemsize > 2 else 1,
            harness.typical(np.array(want)),
        )

    @harness.cpu_only
    def test_a_tile_fills_the_registers_and_takes_its_epilogue(self):
        x = jax.ShapeDtypeStruct((80, 96, 96), np.float32)
        source = jk.vmap(lambda a, b: jnp.maximum(a @ b.T + 1, 0)).explain(x, x)
        loops = re.findall(r"for \(i64.*\{\n(?:.*;\n)+ *\}", source)
        (products,) = (x for x in loops if "fma(" in x)
        self.assertEqual(products.count("fma("), 12)
        self.assertNotIn("gather", products)
        # The only other loop turns `b`, and so nothing reads the product back.
        (turning,) = set(loops) - {products}
        self.assertRegex(turning, "gather_runs|scatter_runs")

    @parameterized.parameters(np.float32, np.float64, np.int32)
    def test_runs_of_gathers_and_scatters(self, dtype):
        def function(x, rows):
            return x.T, x[::-1, ::-1].T * 2, x[rows, 1:4].sum(1), jnp.stack([x[0], x[1], x[2]], 1)

        x, rows = (9 * self.normal((2, 19, 23))).astype(dtype), self.rng.integers(0, 19, (2, 21))
        self.assertAlike(self.alone(jk.vmap(function), x, rows), jax.vmap(function)(x, rows), 4)


def attention(q, k, v, bias):
    causal = jnp.tril(jnp.ones((len(q), len(k)), bool), len(k) - len(q))
    return jax.nn.softmax(jnp.where(causal, q @ k.T / 4 + bias, -1e9)) @ v


class BlockTest(ProductTest):
    def operands(self, queries, keys, heads=2):
        shapes = (queries, 17), (keys, 17), (keys, 19), (keys,)
        return [self.normal((heads, *shape), float) for shape in shapes]

    def use_small_blocks(self):
        groups = dataclasses.replace(cpu.TARGET.groups, block_bytes=8 << 10)
        self.enterContext(
            mock.patch.object(
                launcher, "TARGET", dataclasses.replace(launcher.TARGET, groups=groups)
            )
        )

    @parameterized.parameters("group", "machine")
    def test_totals_of_all_the_blocks(self, form):
        def totals(q, k, xp):
            scores = xp.tanh(q @ k.T)
            return scores.sum(), (1 + scores / 99).prod(), (scores > 0).sum(), scores.T @ q

        self.use_small_blocks()
        q, k, _, _ = self.operands(97, 70)
        got = self.alone(jk.vmap(lambda q, k: totals(q, k, jnp)), q, k, form=form)
        want = zip(*(totals(*x, np) for x in zip(q, k, strict=True)), strict=True)
        self.assertAlike(got, tuple(map(np.array, want)), 4096)

    @parameterized.parameters((96, 80), (97, 70), (131, 131))
    def test_attention_with_a_last_block_of_any_size(self, queries, keys):
        self.use_small_blocks()
        q, k, v, bias = args = self.operands(queries, keys)
        got = self.alone(lambda *args: harness.with_gradients(jk.vmap(attention), args), *args)
        scores = (
            q @ k.mT / 4
            + bias[:, None]
            + np.triu(np.full((queries, keys), -1e9), keys - queries + 1)
        )
        self.assertAlike(got[0][:, -keys:], (scipy.special.softmax(scores, -1) @ v)[:, -keys:])
        self.assertAlike(got, harness.with_gradients(jax.vmap(attention), args), 1024)

    @harness.cpu_only
    def test_a_softmax_with_a_rule_of_its_own_is_not_kept_and_keeps_that_rule(self):
        @jax.custom_jvp
        def softmax(x):
            weights = jnp.exp(x - x.max(-1, keepdims=True))
            return weights / weights.sum(-1, keepdims=True)

        @softmax.defjvp
        def _twice_the_truth(primals, tangents):
            y = softmax(*primals)
            return y, 2 * y * (tangents[0] - (y * tangents[0]).sum(-1, keepdims=True))

        def attend(q, k):
            return softmax(q @ k.T / 6) @ k

        def second(f):
            return jax.grad(lambda *x: (jax.grad(lambda *x: f(*x).var())(*x) ** 2).sum(), (0, 1))

        q, k = self.normal((2, 400, 32), np.float64)
        kept = jax.tree.leaves(jax.vjp(jk.fuse(attend), q, k)[1])
        self.assertLess(max(x.size for x in kept), 400**2)
        want = second(attend)(q, k)
        self.assertClose(second(jk.fuse(attend))(q, k), want, 4096, harness.typical(want))

    @parameterized.parameters("inside", "outside", "vmap")
    @harness.cpu_only
    def test_memory_is_linear_in_the_length(self, how):
        def loss(attend):
            return lambda *args: jnp.sum(attend(*args) ** 2)

        def attend(q, k, v):
            return jax.nn.dot_product_attention(q, k, v, is_causal=True)

        gradient = {
            "inside": jk.fuse(jax.grad(loss(attend), (0, 1, 2))),
            "outside": jax.grad(loss(jk.fuse(attend)), (0, 1, 2)),
            "vmap": jax.grad(loss(jk.vmap(attend)), (0, 1, 2)),
        }[how]
        tokens = 4096
        args = [jax.ShapeDtypeStruct((2, tokens, 2, 32), np.float32)] * 3
        with mock.patch.object(launcher.cache, "load", wraps=launcher.cache.load) as load:
            held = jax.jit(gradient).lower(*args).compile().memory_analysis().temp_size_in_bytes
        places = (
            int(n)
            for call in load.call_args_list
            for n in re.findall(r"scratch \+ (\d+)", call.args[0])
        )
        # One head's scores would take four times as much.
        self.assertLess(max([held, *places]), tokens**2)

    @parameterized.parameters(False, True)
    @harness.cpu_only
    def test_scores_that_are_made_again_have_the_same_bits(self, is_inside):
        def best(q, k):
            return (q @ k.T).max(1).sum()

        self.enterContext(harness.kernels_win())
        q, k = self.normal((2, 403, 70))
        gradient = jk.fuse(jax.grad(best)) if is_inside else jax.grad(jk.fuse(best))
        self.assertIn("for each item", jk.explain(gradient, q, k))
        self.assertClose(jax.jit(gradient)(q, k), k[(harness.exact(q) @ k.T).argmax(1)], 2)

    @harness.cpu_only
    @harness.exhaustive
    def test_groups_of_heads_with_a_whole_bias_and_dropout(self):
        def function(q, k, v, bias):
            scores = jnp.einsum("bqghd,bkgd->bghqk", q, k) + bias
            kept = jax.random.bernoulli(jax.random.key(0), 0.9, scores.shape)
            return jnp.einsum("bghqk,bkgd->bqghd", jnp.where(kept, jax.nn.softmax(scores), 0), v)

        shapes = (2, 200, 2, 3, 20), (2, 190, 2, 20), (2, 190, 2, 20), (3, 200, 190)
        args = [self.normal(x, float) for x in shapes]
        self.assertAlike(
            *(harness.with_gradients(f, args) for f in (jk.fuse(function), function)), 4096
        )


def recurrent(weights, xs):
    def step(h, x):
        h = jnp.tanh(x @ weights[0] + weights[1] @ h)
        return h, (h @ weights[2], h.sum())

    return lax.scan(step, jnp.zeros(len(weights[1])), xs, reverse=True)


class RegroupingTest(ProductTest):
    def operands(self, *batch):
        weights = [self.normal(x, float) / 5 for x in ((13, 41), (41, 41), (41, 14))]
        return weights, self.normal((*batch, 11, 13), float)

    def test_a_step_keeps_only_the_product_that_the_next_waits_for(self):
        args = self.operands()
        with_gradients = jax.make_jaxpr(lambda *args: harness.with_gradients(recurrent, args))(
            *args
        )
        regrouped = regrouping.regrouped(with_gradients)
        loops = [x for x in jk.jaxprs.equations(regrouped.jaxpr) if x.primitive.name == "scan"]
        self.assertEqual([str(x.params["jaxpr"]).count("dot_general") for x in loops], [1, 1])
        flat = jax.tree.leaves(args)
        self.assertAlike(*(jk.jaxprs.run(x, flat) for x in (regrouped, with_gradients)))

    @parameterized.parameters(5, 32)
    def test_items_that_share_weights(self, items):
        args, twins = self.operands(items), (jk.vmap, jax.vmap)
        self.assertAlike(
            *(harness.with_gradients(vmap(recurrent, (None, 0)), args) for vmap in twins)
        )

    @parameterized.parameters((64, 16), (37, 37))
    @harness.cpu_only
    def test_a_block_of_items_meets_a_shared_matrix(self, items, block):
        def layers(x, w):
            return jnp.tanh(w @ x) @ w

        x, w = self.normal((40, items), float), self.normal((40, 40), float)
        ours, theirs = (vmap(layers, (1, None), 1) for vmap in (jk.vmap, jax.vmap))
        self.assertIn(f"in blocks of {block} items", ours.explain(x, w))
        self.assertAlike(*(harness.with_gradients(f, (x, w)) for f in (ours, theirs)))


class NestedItemsTest(ProductTest):
    @harness.cpu_only
    def test_a_block_takes_items_along_several_axes(self):
        x, w = self.normal((96, 2, 40), float), self.normal((40, 40), float) / 6

        def slopes(vmap):
            layer = jax.vmap(vmap(lambda x, w: jnp.tanh(x @ w) @ w, (0, None)), (0, None))
            return jax.grad(lambda *args: (layer(*args) ** 2).sum(), (0, 1))

        self.assertIn("in blocks of 48 items", jk.explain(slopes(jk.vmap), x, w))
        self.assertAlike(jax.jit(slopes(jk.vmap))(x, w), slopes(jax.vmap)(x, w), 4096)


class LeftToXlaTest(ProductTest):
    backend = "auto"

    @parameterized.parameters(
        (lambda x: x @ x, 300, "dot_general.*a large matrix product"),
        (jnp.linalg.eigvalsh, 60, "eigh.*library runs it faster"),
    )
    @harness.cpu_only
    def test_only_that_step_is(self, step, order, cause):
        def function(x):
            return lax.lgamma(2 + step(lax.lgamma(2 + x * x)) ** 2)

        self.enterContext(mock.patch("jaxkern.fusion.choosing.LEAST_SHARE", 0))
        x = self.normal((8, order, order), float)
        text = jk.vmap(function).explain(x)
        self.assertRegex(text, cause)
        self.assertIn("C++ on CPU", text)
        self.assertAlike(jk.vmap(function)(x), jax.vmap(function)(x), 4096)

    def test_a_kernel_can_still_be_forced(self):
        self.use("native")
        x = self.normal((1, 210, 210))
        self.assertGreater(harness.kernel_calls(jk.vmap(lambda x: x @ x), x), 0)


if __name__ == "__main__":
    absltest.main()
