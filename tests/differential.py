"""Compares each rule with plain JAX in float64, in programs that use its primitive's result again.

`differential_test.py` runs a seeded share of the trials. This runs them for as long as it is given:

    python tests/differential.py --minutes 20 [--seed 1] [--rules 'scatter|gather']

With `--every`, it runs each rule once in each form instead, on small arrays, and then ends.
"""

import argparse
import collections
import dataclasses
import itertools
import math
import random
import re
import sys
import time
import traceback

import forcing
import harness
import jax
import jax.numpy as jnp
import numpy as np
from rule_cases import CASES, PRIMITIVES

import jaxkern as jk
from jaxkern import jaxprs
from jaxkern.cpu import TARGET
from jaxkern.frontend import accumulators, arrays, carries, expand, folding, registry, rows, scope
from jaxkern.frontend.rules import linalg, sorting, totals
from jaxkern.fusion import flow
from jaxkern.primitive import tape
from jaxkern.schedule.forms import entries

# The lengths of an axis, and the counts of entries, at which something is done in another way.
THRESHOLDS = {
    *expand.SMALL_SIZES,
    *(size for size, _ in scope._WORTH_STORING[:-1]),
    *(scope._STEP_ENTRIES, scope.NEIGHBOURS, arrays.SELECTED_ENTRIES, rows.MAX_PICKS),
    *(folding.SUM_BLOCK, 2 * folding.SUM_BLOCK, folding.SUM_BLOCK**2),
    *(accumulators._LONG, carries._WRITTEN_ENTRIES, tape._SHORTEST_SPLIT, tape._LONGEST_BLOCK),
    *(sorting._UNROLLED, sorting.MAX_KEPT, sorting.MAX_SORTED, linalg.MAX_ORDER),
    *(entries._MOST_ENTRIES, entries.LONG_ROW, scope.VECTOR_AXIS, folding._FEW_TERMS),
    *(totals._VECTOR_BLOCK, TARGET.groups.short_axis, TARGET.groups.long_axis),
    *(flow.SHORT, flow.TINY, flow.LEAST_FORMULA),
}
_LENGTHS = sorted({n + k for n in THRESHOLDS for k in (-1, 0, 1)})
_SIDES = {math.isqrt(n) + k for n in THRESHOLDS for k in (0, 1)} | set(_LENGTHS)
SHAPES = [
    *((n,) for n in _LENGTHS),
    *((n, n) for n in sorted(_SIDES) if 3 <= n <= 2 * folding.SUM_BLOCK + 1),
]
DERIVATIVES = ("value", "jvp", "grad")
# About 1e-9 of an array's size. Sums change their order, and XLA's special functions are no closer.
ROUNDINGS = 2**22
# The documented causes for which backend("native") may refuse a trial.
LIMITS = re.compile(
    "[0-9] operations|of scratch|for a lane|is the most|larger than|XLA is faster"
    "|has a custom_vmap rule"
)
# Optimising XLA's part would take longer than running it.
_QUICKLY = {"xla_backend_optimization_level": 0}


def _fitted(r, x):
    """`r` if it broadcasts with `x`, and otherwise its total."""
    return r if r.shape in (x.shape, x.shape[1:]) else r.sum()


def _gathered(r, x, i):
    taken = jnp.take(r, i, 0, mode="clip") if r.ndim else r
    return taken * x if taken.shape == x.shape else taken


# What an item does with a result `r`, given the operand and the ids that it came from.
USES = {
    "alone": lambda r, x, i: r,
    "gathered": _gathered,
    "reduced": lambda r, x, i: (r * r).sum(0 if r.ndim else None),
    "centred": lambda r, x, i: r - r.mean(),
    "reversed": lambda r, x, i: jnp.flip(r) + 2 * r if r.ndim < 2 else r.T[::-1],
    "combined": lambda r, x, i: _fitted(r, x) * x,
    "picked": lambda r, x, i: x * (r[i[0] % len(r)].sum() if r.ndim else r),
}
# Each use, and whether the primitive is given one array twice.
PARTS = tuple(itertools.product(USES, (False, True)))


def rules():
    """The name of each rule that the installed JAX can reach, and whether it is for complex."""
    found = sorted((name, kind is registry.Numbers.COMPLEX) for name, kind in registry._RULES)
    return [
        (name, is_complex)
        for name, is_complex in found
        if name in PRIMITIVES and name in CASES and (CASES[name].has_complex or not is_complex)
    ]


@dataclasses.dataclass(frozen=True)
class Trial:
    """One function of a rule's case, in one setting.

    Attributes:
      shares: all items have one `y`, so its gradient is a sum.
      parts: the uses that it makes of the results.
    """

    name: str
    is_complex: bool
    function: int
    shape: tuple[int, ...]
    form: str
    derivative: str
    shares: bool = False
    parts: tuple[tuple[str, bool], ...] = PARTS

    def __str__(self):
        return f"Trial{tuple(x for x in vars(self).values() if x is not PARTS)}"

    @property
    def entry(self):
        return forcing.FORMS[self.form].entry

    def operands(self):
        """There are as many items as an axis is long, unless that would take too much memory."""
        rng, n = np.random.default_rng(0), self.shape[0]
        items = n if math.prod(self.shape) * n <= 2**18 else 5
        x, y, u, v = rng.uniform(-0.9, 0.9, (4, items, *self.shape))
        x, y = (x + 1j * u, y + 1j * v) if self.is_complex else (x, y)
        i = rng.integers(0, n, (items, n), np.int32)
        p = rng.permuted(np.tile(np.arange(n, dtype=np.int32), (items, 1)), axis=1)
        if self.entry == "fuse":
            return x[0], y[0], i[0], p[0]
        return x, y[0] if self.shares else y, i, p

    def item(self, parts):
        case = CASES[self.name]

        def function(x, y, i, p):
            given, other, found = case.prepare(x), case.prepare(y), {}
            for twice in {twice for _, twice in parts}:
                results = case.functions[self.function](given, given if twice else other, i, p)
                for k, r in enumerate(jax.tree.leaves(results)):
                    r = r if r.dtype.kind in "fc" else r.astype(np.float64)
                    for use in (use for use, flag in parts if flag == twice):
                        z = USES[use](r, x, i)
                        is_flat = z.ndim > 1 and self.entry == "rowwise"
                        found[f"{use} {k}{' twice' * twice}"] = z.ravel() if is_flat else z
            return found

        return function

    def jaxpr(self):
        """That of one item, with no use of the results."""
        operands = dataclasses.replace(self, form="fuse").operands()
        return jax.make_jaxpr(self.item(PARTS[:1]))(*operands)

    def program(self, parts, is_ours):
        """A function of the operands and the weights of a derivative."""
        item, axes = self.item(parts), (0, None if self.shares else 0, 0, 0)
        if self.entry.startswith("fuse"):
            mapped = item if self.entry == "fuse" else jax.vmap(item, axes)
            mapped = jk.fuse(mapped) if is_ours else mapped
        elif is_ours:
            mapped = jk.vmap(item, axes) if self.entry == "vmap" else jk.rowwise(item)
        else:
            mapped = jax.vmap(item, axes)

        def function(x, y, i, p, weights):
            def of_floats(x, y):
                return mapped(x, y, i, p)

            if self.derivative == "jvp":
                return jax.jvp(of_floats, (x, y), weights)
            if self.derivative == "grad":
                return jax.vjp(of_floats, x, y)[1](weights)
            return of_floats(x, y)

        return jax.jit(function)

    def arguments(self, parts):
        operands, rng = self.operands(), np.random.default_rng(1)
        like = {"value": (), "jvp": operands[:2]}.get(self.derivative)
        if like is None:
            value = dataclasses.replace(self, derivative="value")
            with jk.backend("xla"):
                like = value.program(parts, is_ours=False).eval_shape(*operands, ())
        return *operands, jax.tree.map(lambda x: rng.normal(size=x.shape).astype(x.dtype), like)


def trials(name, is_complex, function, seed, forms=tuple(forcing.FORMS)):
    """Every setting of one function, in a seeded order that goes through the forms in turn."""
    rng = random.Random(f"{name} {is_complex} {function} {seed}")

    def of_form(form):
        is_row, lanes = forcing.FORMS[form].entry == "rowwise", forcing.FORMS[form].lanes
        shapes = [x for x in SHAPES if x[0] <= CASES[name].longest and not (is_row and x[1:])]
        settings = list(itertools.product(shapes, DERIVATIVES, (False, True)))
        rng.shuffle(settings)
        for shape, derivative, shares in itertools.cycle(settings):
            # One use can hide another's fault by changing what the strategy chooses, or by having
            # the result stored. Where the form is forced, only the second can happen.
            is_alone = not lanes or rng.random() < 0.25
            parts = tuple(rng.sample(PARTS, 1)) if is_alone else PARTS
            yield Trial(name, is_complex, function, shape, form, derivative, shares, parts)

    forms = rng.sample(forms, len(forms))
    return itertools.chain.from_iterable(zip(*map(of_form, forms), strict=True))


def _lowered(trial, parts, arguments, compiles):
    """None if the form is refused."""
    form = forcing.FORMS[trial.form]
    with forcing.forced(form, compiles) as record:
        try:
            lowered = trial.program(parts, is_ours=True).lower(*arguments)
        except NotImplementedError as error:
            if LIMITS.search(str(error)):
                return None
            raise
    ran = record.ran()
    assert ran or form.may_refuse, f"{form} did not run, and gave no cause"
    return lowered if ran else None


def launched(trial):
    """The calls that the trial makes with no use of the results."""
    with forcing.forced(forcing.FORMS[trial.form], compiles=False) as record:
        trial.program(PARTS[:1], is_ours=True).lower(*trial.arguments(PARTS[:1]))
    return record.calls


def _has_derivative(trial, part):
    """Whether JAX has one, and it is not zero whatever the weights."""
    try:
        with jk.backend("xla"):
            traced = trial.program([part], is_ours=False).trace(*trial.arguments([part]))
            traced.lower()  # Only this refuses the jvp of a custom_vjp.
    except (NotImplementedError, ValueError, TypeError):
        return False
    return any(_read_inputs(traced.jaxpr)[4:])


def _read_inputs(jaxpr):
    return jaxprs.prune(jaxpr, [True] * len(jaxpr.out_avals))[1]


def run(test, trial):
    """Compares the parts that the form takes, and gives how many that is.

    They share a kernel, as compiling takes most of the time. One part that the form refuses would
    hide the others, so each is first tried alone, as far as its graph.
    """
    # Unless the function reads `y`, one array twice gives the same program.
    reads_both = _read_inputs(trial.jaxpr())[1]
    parts = list(dict.fromkeys((use, twice and reads_both) for use, twice in trial.parts))
    if trial.derivative != "value" and not _has_derivative(trial, PARTS[0]):
        if found := [x for x in parts if _has_derivative(trial, x)]:
            parts = found
        else:
            trial = dataclasses.replace(trial, derivative="value")
    form = forcing.FORMS[trial.form]
    if form.may_refuse and form.lanes:
        parts = [x for x in parts if _lowered(trial, [x], trial.arguments([x]), compiles=False)]
    return _compare(test, trial, parts) if parts else 0


def _compare(test, trial, parts):
    arguments = trial.arguments(parts)
    if not (ours := _lowered(trial, parts, arguments, compiles=True)):
        fewer = random.Random(str(trial)).sample(parts, len(parts) // 3)
        return _compare(test, trial, fewer) if fewer else 0
    got = ours.compile(_QUICKLY)(*arguments)
    with jk.backend("xla"):
        want = trial.program(parts, is_ours=False).lower(*arguments).compile(_QUICKLY)(*arguments)
    test.assertEqual(jax.tree.structure(got), jax.tree.structure(want))
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        try:
            test.assertTrue(np.isfinite(b).all(), "the case is outside its primitive's domain")
            test.assertEqual(a.dtype, b.dtype)
            test.assertClose(a, b, ROUNDINGS, max(harness.typical(b), 1))
        except AssertionError as error:
            raise AssertionError(f"{trial}, {jax.tree_util.keystr(path)}: {error}") from None
    return len(parts)


def _in_rounds(pattern, seed, forms):
    """Each round has every rule. Element-wise ones share their code, and take their turn less."""
    rng, streams = random.Random(seed), []
    for name, is_complex in (x for x in rules() if re.fullmatch(pattern, x[0])):
        functions = range(len(CASES[name].functions))
        each = [
            trials(name, is_complex, k, seed, forms) for k in rng.sample(functions, len(functions))
        ]
        is_minor = is_complex or registry.named(name, is_complex).is_elementwise
        mixed = itertools.chain.from_iterable(zip(*each, strict=True))
        streams += [mixed] * (1 if is_minor else len(each))
    while True:
        yield from rng.sample(streams, len(streams))


def quick_trials(name, is_complex, form, seed):
    """Those of one form that compile in about a second. They go through the functions in turn."""

    def of_function(k):
        for trial in trials(name, is_complex, k, f"{seed} {form}", [form]):
            if math.prod(trial.shape) <= 2 * max(expand.SMALL_SIZES):
                yield dataclasses.replace(trial, parts=tuple(rng.sample(trial.parts, 1)))

    rng, count = random.Random(f"{name} {form} {seed}"), len(CASES[name].functions)
    each = map(of_function, rng.sample(range(count), count))
    return itertools.chain.from_iterable(zip(*each, strict=True))


def _in_every_form(pattern, seed, forms):
    chosen = (x for x in rules() if re.fullmatch(pattern, x[0]))
    return (quick_trials(*x, form, seed) for x in chosen for form in forms)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--every", action="store_true")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--rules", default=".*", help="a regular expression for their names")
    parser.add_argument("--forms", nargs="+", default=list(forcing.FORMS), choices=forcing.FORMS)
    parser.add_argument("--backend", default="native", choices=harness.BACKENDS)
    options = parser.parse_args()
    test = harness.TestCase()
    test.backend = options.backend
    test.setUp()
    counts, reached, end = collections.Counter(), set(), time.monotonic() + 60 * options.minutes
    streams = _in_every_form if options.every else _in_rounds
    for stream in streams(options.rules, options.seed, options.forms):
        if time.monotonic() > end and not options.every:
            break
        # A refusal takes little time, and the rule has another try.
        for trial in itertools.islice(stream, 3):
            start = time.monotonic()
            try:
                outcome = "agreed" if run(test, trial) else "refused"
            except Exception:
                outcome = "FAILED"
                traceback.print_exc(limit=-4, file=sys.stdout)
            counts[outcome] += 1
            print(f"{outcome:7} {time.monotonic() - start:4.1f} s  {trial}", flush=True)
            if outcome != "refused":
                reached.add((trial.name, trial.is_complex, trial.form))
                break
    print(dict(counts), f"in {len(reached)} of {len(rules()) * len(options.forms)} rules in a form")
    test.doCleanups()
    return bool(counts["FAILED"])


if __name__ == "__main__":
    sys.exit(main())
