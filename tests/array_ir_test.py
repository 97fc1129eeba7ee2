"""A graph can be printed, and evaluated with NumPy: from the front end, and after each pass."""

import differential
import harness
import jax
import jax.numpy as jnp
from absl.testing import absltest
from evaluator import evaluate
from rule_cases import CASES

import jaxkern as jk
from jaxkern.cpu import launcher
from jaxkern.frontend.expand import graph_of
from jaxkern.frontend.program import Call, Origin
from jaxkern.frontend.trace import program_of
from jaxkern.ir import graph_text
from jaxkern.schedule.back_end import Alone
from jaxkern.schedule.groups.layouts import lay_out

# The first has no native form, and the second stands for a callback inside a kernel's own program.
_NO_GRAPH = ("custom_vmap_call", "jaxkern_stopped")


def call_of(function, *args):
    jaxpr = jax.make_jaxpr(function)(*args)
    return Call.of(program_of(Origin("f"), jaxpr), (), (), "native")


class TextTest(harness.TestCase):
    def test_the_docstring_shows_a_sum(self):
        graph = graph_of(call_of(jnp.sum, jnp.ones(8, jnp.float32)), "cpu", alone=True)
        self.assertEqual(graph_text.text_of(graph), graph_text.__doc__.partition("\n\n")[2])

    def test_a_maximum_and_its_place_share_a_pass(self):
        call = call_of(lambda x: (x.max(0), x.argmax(0)), jnp.ones((40, 50), jnp.float32))
        self.assertEqual(graph_text.text_of(graph_of(call, "cpu", alone=True)).count("by max"), 1)

    def test_a_loop_that_carries_a_buffer(self):
        def function(x):
            return jax.lax.while_loop(lambda x: x[0] < 9, lambda x: x * x, x)

        graph = graph_of(call_of(function, jnp.ones(100, jnp.float32)), "cpu", alone=True)
        text = graph_text.text_of(graph)
        self.assertRegex(text, r"\n  n\d+ = while n\d+ = n\d+, n\d+ = n\d+:\n")
        self.assertRegex(text, r"\n    n\d+ = nest n\d+ in 100 if \w+, n\d+ = empty\[100\]:\n")


class MeaningTest(harness.TestCase):
    @harness.sweep(
        [
            {"name": name, "numbers": "complex" if is_complex else "real"}
            for name, is_complex in differential.rules()
            if name not in _NO_GRAPH
        ],
        quick=lambda name, numbers: numbers == "real" and len(CASES[name].functions) > 1,
    )
    def test_rule(self, name, numbers):
        for k in range(len(CASES[name].functions)):
            shape = (6,) * (1 + k % 2)
            trial = differential.Trial(name, numbers == "complex", k, shape, "fuse", "value")
            function, args = trial.item([("alone", False), ("reversed", False)]), trial.operands()
            with jk.backend("xla"):
                want = jax.tree.leaves(jax.jit(function)(*args))
            job = Alone(launcher, call_of(function, *args), args)
            graphs = {
                "in a lane": graph_of(job.call, "cpu"),
                "alone": graph_of(job.call, "cpu", alone=True),
                "merged": job.item.graph,
                "laid out": lay_out(job.item.graph, job.axes()),
            }
            for stage, graph in graphs.items():
                with self.subTest(function=k, stage=stage):
                    got = evaluate(graph, args)
                    self.assertClose(got, want, differential.ROUNDINGS, 1)

    def test_a_row(self):
        x, weight = self.normal((2, 7), float)
        traced = jax.make_jaxpr(jk.rowwise(lambda x, w: (w * x / x.sum(), x.argmax())))(x, weight)
        (call,) = (
            y.params["call"] for y in jk.jaxprs.equations(traced.jaxpr) if "call" in y.params
        )
        got = evaluate(graph_of(call, "cpu"), [x, weight], row=7)
        self.assertClose(got, [weight * x / x.sum(), x.argmax()])


if __name__ == "__main__":
    absltest.main()
