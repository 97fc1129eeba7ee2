"""Every element-wise function of jax.lax, jax.numpy, jax.nn and jax.scipy.special runs natively.

The lists come from the modules themselves: a function counts if, given vectors, it returns vectors
whose elements do not depend on their neighbours. So a new one in a new JAX is found by itself.
"""

import inspect
import itertools
import warnings

import harness
import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
from absl.testing import absltest

import jaxkern as jk

MODULES = {"lax": jax.lax, "numpy": jnp, "nn": jax.nn, "special": jax.scipy.special}
SIZE = 7
# Each module is cut into this many tests, which can run side by side.
GROUPS = 6
# So many functions share a kernel. Two special functions could pass the size limit together.
BATCH = {"lax": 8, "numpy": 8, "nn": 8, "special": 1}
# These map vectors to vectors, but by position or through the whole vector.
NOT_ELEMENTWISE = {
    "lax": {"sort", "sort_key_val", "cummax", "cummin", "cumsum", "cumprod", "cumlogsumexp",
            "rng_uniform", "batch_matmul", "dce_sink"},
    "numpy": {"argsort", "sort", "sort_complex", "lexsort", "flip", "flipud", "cumsum", "cumprod",
              "cumulative_sum", "cumulative_prod", "nancumsum", "nancumprod", "gradient", "unwrap",
              "interp", "digitize", "searchsorted", "isin", "take", "take_along_axis", "polyval",
              "polyadd", "polysub", "quantile", "percentile", "nanquantile", "nanpercentile",
              "choose", "select", "empty_like", "partition", "argpartition", "roll", "polydiv"},
    "nn": {"softmax", "log_softmax", "standardize", "dot_product_attention"},
    "special": {"softmax", "log_softmax"},
}  # fmt: skip


def arguments(dtypes):
    rng = np.random.default_rng(0)
    make = {"f": lambda: rng.uniform(0.15, 0.85, SIZE), "i": lambda: rng.integers(1, 6, SIZE)}
    return [make[dtype.kind]().astype(dtype) for dtype in map(np.dtype, dtypes)]


def signature_of(function):
    """The dtypes with which the function maps vectors to vectors, floats first, or None."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    count = getattr(function, "nin", sum(p.default is p.empty for p in positional))
    for dtypes in itertools.product(["float64", "int32"], repeat=count if 0 < count < 5 else 0):
        try:
            shapes = [
                {y.shape for y in jax.tree.leaves(jax.eval_shape(lambda *a: function(*a), *args))}
                for args in (arguments(dtypes), [x[0] for x in arguments(dtypes)])
            ]
        except Exception:  # Most functions are not element-wise, and each objects in its own way.
            continue
        if shapes == [{(SIZE,)}, {()}]:
            return dtypes
    return None


def functions_of(module, group):
    names = [n for n in dir(MODULES[module]) if n[0] != "_" and n not in NOT_ELEMENTWISE[module]]
    for name in names[group::GROUPS]:
        function = getattr(MODULES[module], name)
        if not inspect.isclass(function) and (dtypes := signature_of(function)):
            yield name, function, dtypes


def forward(function, varied):
    return jax.jvp(function, (varied,), (jax.tree.map(jnp.cos, varied),))[1]


def reverse(function, varied):
    return harness.with_gradients(function, [varied])[1][0]


def derivative(mode, function, args, keys):
    """Of the function's inexact results, by the operands with these keys."""

    def inexact(varied):
        results = function(args | varied)
        return jax.tree.map(lambda y: y if y.dtype.kind in "fc" else None, results)

    return mode(inexact, {key: args[key] for key in keys})


def together(wrap, found):
    """One call of all the functions, and its operands, which are keyed by name and position."""
    args = {(name, i): x for name, _, dtypes in found for i, x in enumerate(arguments(dtypes))}

    @wrap
    def each(*operands):
        given = dict(zip(args, operands, strict=True))
        return {name: f(*(given[name, i] for i in range(len(d)))) for name, f, d in found}

    return (lambda given: each(*(given[key] for key in args))), args


def differentiable(mode, entry):
    """The operands by which plain JAX can differentiate a function. jaxkern has no part in this."""
    plain, args = together(lambda f: jax.jit(jax.vmap(f)), [entry])

    def works(keys):
        try:
            jax.jit(lambda args: derivative(mode, plain, args, keys)).lower(args)
        except (NotImplementedError, ValueError, TypeError, jax.errors.UnexpectedTracerError):
            return False
        return True

    floats = [key for key, x in args.items() if x.dtype.kind == "f"]
    return floats if works(floats) else [key for key in floats if works([key])]


@harness.slow
class CoverageTest(harness.TestCase):
    def check(self, found):
        moving = {
            mode: [key for entry in found for key in differentiable(mode, entry)]
            for mode in (forward, reverse)
        }

        def outcome(wrap):
            function, args = together(wrap, found)

            def everything(args):
                slopes = {
                    m.__name__: derivative(m, function, args, keys) for m, keys in moving.items()
                }
                return {"value": function(args), **slopes}

            return jax.tree.leaves_with_path(jax.jit(everything)(args))

        for (path, got), (_, want) in zip(outcome(jk.elementwise), outcome(jax.vmap), strict=True):
            where = jax.tree_util.keystr(path)
            np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-12, err_msg=where)

    # The other modules are written in jax.lax.
    @harness.sweep(
        harness.product(module=MODULES, group=range(GROUPS)),
        quick=lambda module, group: module == "lax" or group == 0,
    )
    def test_runs_natively_with_its_derivatives(self, module, group):
        self.enterContext(warnings.catch_warnings(action="ignore", category=DeprecationWarning))
        found = list(functions_of(module, group))
        self.assertNotEmpty(found)
        for start in range(0, len(found), BATCH[module]):
            batch = found[start : start + BATCH[module]]
            with self.subTest(" ".join(name for name, *_ in batch)):
                self.check(batch)


if __name__ == "__main__":
    absltest.main()
