"""Every rule means what JAX means, in every form. `differential.py` has the method."""

import dataclasses
import itertools
import math
import random
from unittest import mock

import differential
import forcing
import harness
from absl.testing import absltest, parameterized
from differential import Trial
from rule_cases import CASES, ONLY_IN_FORMS

from jaxkern import jaxprs
from jaxkern.frontend import expand, registry, steps
from jaxkern.frontend.rules import moves
from jaxkern.schedule.forms import entries

# It has no native form.
REFUSED = "custom_vmap_call"


def equations(trial):
    """With those that a rule puts in the place of another."""
    jaxpr = trial.jaxpr()
    if trial.name == "jaxkern_stopped":
        jaxpr = differential.launched(trial)[0].program.jaxpr
    yield from jaxprs.equations(jaxpr.jaxpr)
    yield from (step.eqn for step in steps.flatten(jaxpr).every_step())


class CasesTest(harness.TestCase):
    def test_every_rule_has_a_case(self):
        self.assertSameElements([*CASES, *ONLY_IN_FORMS], {name for name, _ in registry._RULES})

    def test_every_case_has_its_primitive(self):
        for name, is_complex in differential.rules():
            for k in range(len(CASES[name].functions)):
                trial = Trial(name, is_complex, k, (5,) * (1 + k % 2), "chosen", "value")
                found = (
                    (x.primitive.name, registry.is_complex(y.aval for y in x.invars))
                    for x in equations(trial)
                )
                self.assertTrue((name, is_complex) in found, trial)


class ForcingTest(harness.TestCase):
    @parameterized.parameters(*forcing.FORMS)
    def test_each_form_is_taken_where_the_strategy_would_not(self, form):
        trial, parts = Trial("mul", False, 0, (20,), form, "value"), [("centred", False)]
        with forcing.forced(forcing.FORMS[form], compiles=False) as record:
            trial.program(parts, is_ours=True).lower(*trial.arguments(parts))
        self.assertTrue(record.ran())

    @parameterized.parameters("rows", "passes")
    def test_a_refusal_is_not_taken_for_a_run(self, form):
        self.assertEqual(differential.run(self, Trial("sort", False, 0, (5,), form, "value")), 0)

    def test_a_wrong_link_is_found(self):
        def links(step):
            return moves._alike(step, range(step.output.ndim))

        place = "rev", registry.Numbers.REAL
        wrong = dataclasses.replace(registry._RULES[place], links=links)
        self.enterContext(mock.patch.dict(registry._RULES, {place: wrong}))
        with self.assertRaisesRegex(AssertionError, "wrong, at"):
            differential.run(self, Trial("rev", False, 0, (5,), "passes", "value"))


class AgreementTest(harness.TestCase):
    def check(self, trials):
        """The first trial that its form does not refuse."""
        turn = itertools.islice(trials, 2 * len(forcing.FORMS))
        self.assertTrue(any(differential.run(self, trial) for trial in turn))

    @parameterized.product(
        [{"name": "scatter-add", "function": 1}, {"name": "scatter", "function": 0}],
        form=["rows", "passes"],
    )
    def test_a_scatter_whose_result_is_used(self, name, function, form):
        """The form may refuse it. An item in each lane may not."""
        trial = Trial(name, False, function, (entries.LONG_ROW,), form, "value")
        self.check([trial, dataclasses.replace(trial, form="chosen", parts=(("gathered", True),))])

    @parameterized.parameters(*forcing.FORMS)
    def test_a_seeded_rule_in_each_form(self, form):
        """Of the rules that move entries or combine them, and at sizes that compile quickly."""
        names = sorted(name for name, case in CASES.items() if len(case.functions) > 1)
        random.Random(form).shuffle(names)

        def is_quick(trial):
            return trial.form == form and math.prod(trial.shape) <= 2 * max(expand.SMALL_SIZES)

        self.check(next(filter(is_quick, differential.trials(x, False, 0, seed=0))) for x in names)

    @harness.sweep(
        [
            {"name": name, "numbers": "complex" if is_complex else "real"}
            for name, is_complex in differential.rules()
            if name != REFUSED
        ],
        quick=lambda name, numbers: False,
    )
    def test_rule(self, name, numbers):
        function = random.Random(name + numbers).randrange(len(CASES[name].functions))
        self.check(differential.trials(name, numbers == "complex", function, seed=0))


if __name__ == "__main__":
    absltest.main()
