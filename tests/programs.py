"""Random programs over the whole kernel language, each made from a seed.

A program is drawn while it is traced. A *step* takes a `Scope`, draws values from it, and returns
new values by role. To add a step, write it under `@step`. To add a kind of kernel, add to `KINDS`.

Every program is well conditioned, so that two right answers are close: values stay near 1, a loop
moves its carries by 1 / length in each step, and only exact values choose a branch or a position.
"""

import collections
import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxkern as jk

# Either side of the sizes at which a back end unrolls, fills a vector or moves to memory.
SIZES = (0, 1, 2, 3, 8, 9, 16, 17, 64, 65, 256, 257, 300)
# The most that nested loop lengths and array sizes multiply to.
_BUDGET = 6000
_MAX_DEPTH = 3

# A float, an int32, a float array of any shape, and the row of a row kernel.
SCALAR, INTEGER, ARRAY, ROW = "scalar", "integer", "array", "row"

FORMULAS = [
    jnp.add,
    jnp.subtract,
    lambda a, b: jnp.tanh(a) * b,
    lambda a, b: a / (2 + jnp.cos(b)),
    lambda a, b: jnp.exp(-a * a) - b,
    lambda a, b: jnp.log1p(a * a + b * b),
    lambda a, b: jnp.sqrt(1 + a * a) * jax.nn.sigmoid(b),
    lambda a, b: jnp.atan2(a, 1 + b * b),
    lambda a, b: (2 + jnp.sin(a)) ** jnp.tanh(b),
    lambda a, b: jnp.where(a > 0, a * a, 0) + jnp.maximum(b, 0) ** 2,
]
# The last has a jump in its second derivative, which rounding could land on either side of.
_SMOOTH = FORMULAS[:-1]


@dataclasses.dataclass
class Scope:
    """The values that a step can see, and the choices that it draws.

    Attributes:
      exact: an operand, which is the same number in every precision.
      budget: the largest loop length or array size that is still affordable.
      made: the values of this scope's own steps, by role.
      log: the steps so far, with their sizes, one on each line.
    """

    rng: np.random.Generator
    steps: list[Callable]
    values: dict[str, list]
    exact: jax.Array
    log: list[str]
    budget: int = _BUDGET
    depth: int = 0
    made: dict[str, list] = dataclasses.field(default_factory=lambda: collections.defaultdict(list))

    @property
    def dtype(self):
        return self.exact.dtype

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def size(self, least=0):
        size = self.choose([n for n in SIZES if least <= n <= max(self.budget, 3)])
        self.log.append(f"{'  ' * self.depth}  size {size}")
        return size

    def pick(self, role):
        """A value, more often a recent one."""
        if role == ARRAY and not self.values[ARRAY]:
            self.run(new_array)
        values = self.values[role]
        return values[-min(self.rng.geometric(0.5), len(values))]

    def index(self, size):
        """A position from -size to size - 1, constant or traced."""
        if self.rng.random() < 0.3:
            return int(self.rng.integers(-size, size))
        return (self.pick(INTEGER) * 7 + int(self.rng.integers(size))) % (2 * size) - size

    def table(self, *shape):
        """A concrete array to close over, with values that are exact in every float dtype."""
        with jax.ensure_compile_time_eval():
            return jnp.asarray(np.asarray(self.rng.integers(-64, 65, shape) / 64, self.dtype))

    def run(self, function):
        self.log.append("  " * self.depth + function.__name__)
        for role, value in function(self).items():
            self.values[role].append(value)
            self.made[role].append(value)

    def run_some(self, count, among=lambda f: True):
        for _ in range(count):
            usable = [
                f
                for f in self.steps
                if among(f)
                and (self.values[ROW] or not f.needs_row)
                and (self.depth < _MAX_DEPTH or not f.nests)
            ]
            # Fewer loops and branches further in, so that a program stays quick to compile.
            weights = np.array([f.weight / 4 ** (self.depth * f.nests) for f in usable])
            self.run(usable[self.rng.choice(len(usable), p=weights / weights.sum())])

    def body(self, repeats=1):
        """A function that opens a nested scope, with the same draws each time JAX traces it."""
        seed, outer = self.rng.integers(2**32), {k: list(v) for k, v in self.values.items()}
        logs = iter([self.log])

        def enter(*given):
            values = collections.defaultdict(list, {k: list(v) for k, v in outer.items()})
            for by_role in given:
                for role, value in by_role.items():
                    values[role].append(value)
            budget, rng = self.budget // max(repeats, 1), np.random.default_rng(seed)
            inner = Scope(
                rng, self.steps, values, self.exact, next(logs, []), budget, self.depth + 1
            )
            inner.run_some(rng.integers(1, 3))
            return inner

        return enter

    def summary(self, like=None):
        """A scalar in (-1, 1), or a row `like` this one, that depends on all the scope made."""
        terms = [self.pick(SCALAR), *self.made[SCALAR]]
        terms += [(n % 13).astype(self.dtype) / 13 for n in self.made[INTEGER]]
        terms += map(_weighted, self.made[ARRAY])
        if like is None:
            terms += map(_weighted, self.made[ROW])
        else:
            terms += [self.pick(ROW), *self.made[ROW]]
        total = sum(terms) / len(terms)
        return total / jnp.sqrt(1 + total * total)


def _ramp(shape, dtype):
    return jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape).astype(dtype)


def _weighted(array):
    """A sum in which the order of the entries matters."""
    weights = (_ramp(array.shape, array.dtype) * 5 + 3) % 7 / 4 - 0.75
    return jnp.sum(array * weights) / math.sqrt(max(array.size, 1))


STEPS = []


def step(weight=1, *, nests=False, needs_row=False, reversible=True):
    """Registers a step. It `nests` if it has a body, and is `reversible` if jax.grad takes it."""

    def register(function):
        vars(function).update(
            weight=weight, nests=nests, needs_row=needs_row, reversible=reversible
        )
        STEPS.append(function)
        return function

    return register


@step(2)
def formula(s):
    return {SCALAR: s.choose(_SMOOTH)(s.pick(SCALAR), s.pick(SCALAR))}


@step()
def integer_formula(s):
    combine = s.choose([jnp.add, jnp.multiply, jnp.bitwise_xor, jnp.floor_divide, jnp.minimum])
    return {INTEGER: combine(s.pick(INTEGER), s.pick(INTEGER) % 5 + 1) % 1009 - 300}


@step()
def cast(s):
    narrow = s.choose(["bool", "int8", "uint8", "int16", "uint32", "float32"])
    rounded = lax.stop_gradient(s.exact).astype(s.choose([jnp.float16, jnp.bfloat16]))
    return {
        INTEGER: (s.exact * 16).astype(jnp.int32) + s.pick(INTEGER).astype(narrow).astype("int32"),
        # The factor makes a missing rounding as large as the value.
        SCALAR: (rounded.astype(s.dtype) - lax.stop_gradient(s.exact)) * 64 + s.pick(SCALAR),
    }


@step()
def lookup(s):
    size = s.size(least=1)
    table, anywhere = s.table(size), s.pick(INTEGER)
    entry = s.choose(
        [
            lambda: table[s.index(size)],
            lambda: table.at[anywhere].get(mode="clip"),
            lambda: table.at[anywhere].get(mode="fill", fill_value=0.5),
            lambda: s.table(3, size)[s.index(3), s.index(size)],
            lambda: jnp.polyval(table, jnp.tanh(s.pick(SCALAR)) / 2),
        ]
    )()
    return {SCALAR: entry * jnp.cos(s.pick(SCALAR))}


@step()
def new_array(s):
    size, a, b = s.size(least=1), s.pick(SCALAR), s.pick(SCALAR)
    shape = s.choose([(size,), (size,), (size, 2), (3, size)])
    array = s.choose(
        [
            lambda: jnp.sin(a + _ramp(shape, s.dtype) % 4) * b,
            lambda: jnp.full(shape, a).at[s.index(shape[0])].set(b),
            lambda: jnp.stack([s.pick(SCALAR) for _ in range(min(size, 9))]),
        ]
    )()
    return {ARRAY: array}


@step()
def array_formula(s):
    a = s.pick(ARRAY)
    other = s.choose([lambda: s.pick(SCALAR), lambda: jnp.flip(a), lambda: a[s.index(len(a))]])()
    return {ARRAY: s.choose(_SMOOTH)(a, other)}


@step()
def rearrange(s):
    a = s.pick(ARRAY)
    moves = [
        lambda: a.T,
        lambda: a.ravel()[::2],
        lambda: jnp.roll(a, int(s.rng.integers(1, 4)), 0),
        lambda: jnp.concatenate([a[1:], -a[:1]]),
        lambda: lax.dynamic_slice_in_dim(a, s.pick(INTEGER), (len(a) + 1) // 2),
        lambda: a[(jnp.arange(3, dtype=jnp.int32) * 5 + s.pick(INTEGER)) % len(a)],
    ]
    return {ARRAY: s.choose(moves)()}


@step(2)
def read(s):
    a = s.pick(ARRAY)
    if s.rng.random() < 0.3:
        return {SCALAR: a.ravel().at[s.pick(INTEGER)].get(mode="fill", fill_value=0.25)}
    return {SCALAR: a[tuple(map(s.index, a.shape))]}


@step(2)
def update(s):
    a, value = s.pick(ARRAY), s.pick(SCALAR)
    # Two of these are the same position, so both must be added.
    several = (jnp.arange(3, dtype=jnp.int32) // 2 + s.pick(INTEGER)) % len(a)
    updates = [
        lambda: a.at[tuple(map(s.index, a.shape))].set(value),
        lambda: a.at[s.index(len(a))].add(value),
        lambda: a.at[s.pick(INTEGER)].set(value, mode="drop"),
        lambda: a.at[several].add(value),
        lambda: lax.dynamic_update_slice_in_dim(a, a[:2] * value, s.pick(INTEGER), 0),
    ]
    return {ARRAY: s.choose(updates)()}


def _reductions(s, x):
    # A peak keeps the extreme clear of ties, where the derivative jumps.
    peaked = jnp.tanh(x) / 4 - abs(_ramp(x.shape, s.dtype) - int(s.rng.integers(x.size)))
    return [
        lambda: jnp.mean(x),
        lambda: jnp.var(x),
        lambda: jnp.tanh(x).ravel() @ x.ravel() / x.size,
        lambda: jax.nn.logsumexp(x) - math.log(x.size),
        lambda: jnp.max(peaked),
        lambda: jnp.min(-peaked),
    ]


@step()
def reduce_array(s):
    return {SCALAR: s.choose(_reductions(s, s.pick(ARRAY)))()}


@step(4, needs_row=True)
def reduce_row(s):
    return {SCALAR: s.choose(_reductions(s, s.pick(ROW)))()}


@step(2, needs_row=True)
def search_row(s):
    # Only the operand is exact.
    row = s.values[ROW][0]
    found = s.choose([jnp.argmax, jnp.argmin, lambda x: jnp.any(x > 1), lambda x: jnp.sum(x > 0)])
    picked = s.pick(ROW)[s.index(len(row))]
    return {
        INTEGER: found(row).astype(jnp.int32),
        SCALAR: picked + s.choose([jnp.max, jnp.min])(row),
    }


@step(4, needs_row=True)
def row_formula(s):
    row = s.pick(ROW)
    others = [
        lambda: s.pick(SCALAR),
        lambda: s.pick(ROW),
        lambda: jax.nn.softmax(s.pick(ROW)),
        lambda: _ramp(row.shape, s.dtype) / len(row),
    ]
    return {ROW: s.choose(_SMOOTH)(row, s.choose(others)())}


def _carries(s):
    roles = [INTEGER, ARRAY, *([ROW] if s.values[ROW] else [])]
    return {role: s.pick(role) for role in [SCALAR, *(r for r in roles if s.rng.random() < 0.4)]}


def _advanced(inner, carries, length):
    """The carries after one of `length` steps. Each step shows in the last, and none amplifies."""
    change, length = inner.summary(), max(length, 2)

    def moved(role, x):
        if role == INTEGER:
            return (3 * x + inner.pick(INTEGER) + 1) % 101
        if role == ROW:
            return x + inner.summary(like=x) / length
        if role == ARRAY and inner.rng.random() < 0.6:
            return x.at[inner.index(len(x))].add(change / length)
        return x + (change - x / 2) / length

    return {role: moved(role, carries[role]) for role in sorted(carries)}


@step(3, nests=True)
def fori_loop(s):
    length, start, carries = s.size(), s.choose([0, 0, -2, 5]), _carries(s)
    enter = s.body(length)

    def body(i, carries):
        return _advanced(enter(carries, {INTEGER: jnp.asarray(i, "int32")}), carries, length)

    return lax.fori_loop(start, start + length, body, carries, unroll=s.choose([1, 1, 1, 2]))


@step(4, nests=True)
def scan(s):
    source = s.choose(["nothing", "table", "array"])
    if source == "array":
        xs = s.pick(ARRAY).ravel()[: max(s.budget, 3)]
        length = len(xs)
    else:
        length = s.size()
        xs = s.table(length) if source == "table" else None
    carries, has_ys, reverse = _carries(s), s.rng.random() < 0.6, bool(s.rng.random() < 0.4)
    enter = s.body(length)

    def body(carries, x):
        inner = enter(carries, {} if x is None else {SCALAR: x * jnp.cos(carries[SCALAR])})
        return _advanced(inner, carries, length), inner.summary() if has_ys else None

    carries, ys = lax.scan(body, carries, xs, length, reverse)
    if not has_ys:
        return carries
    if ARRAY in carries or not length:
        return carries | {SCALAR: carries[SCALAR] + _weighted(ys)}
    return carries | {ARRAY: ys}


@step(3, nests=True, reversible=False)
def while_loop(s):
    most, carries = s.size(), _carries(s)
    # Neighbouring items stop at different steps.
    count, enter = most - s.pick(INTEGER) % (most + 1), s.body(most)

    def body(state):
        i, carries = state
        return i + 1, _advanced(enter(carries, {INTEGER: i}), carries, most)

    return lax.while_loop(lambda state: state[0] < count, body, (jnp.int32(0), carries))[1]


def _branches(s, count):
    carries = _carries(s)
    bodies = [s.body() for _ in range(count)]
    return [lambda c, enter=enter: _advanced(enter(c), c, 1) for enter in bodies], carries


@step(3, nests=True)
def cond(s):
    taken = s.choose([s.exact > 0.25, s.pick(INTEGER) % 3 == 0, s.exact > 100])
    branches, carries = _branches(s, 2)
    return lax.cond(taken, *branches, carries)


@step(nests=True)
def switch(s):
    # An index past either end takes the nearest branch.
    index = s.pick(INTEGER) % 5 - 1
    return lax.switch(index, *_branches(s, 3))


@dataclasses.dataclass(frozen=True)
class Kind:
    """A kind of kernel.

    Attributes:
      wrap: the twin of `jax.vmap` for such items, with the items along the first axis.
      items: from a generator to the role and one item's shape of each operand, besides the scalar
        and the integer that every program takes.
      results: the roles that are returned whole. The others are summed into a scalar.
    """

    wrap: Callable
    items: Callable
    results: tuple[str, ...]


def _rowwise(function):
    def kernel(*args):
        def on_rows(*rows):
            return function(*(r if x.ndim > 1 else r[0] for r, x in zip(rows, args, strict=True)))

        return jk.rowwise(on_rows)(*(x if x.ndim > 1 else x[:, None] for x in args))

    return kernel


KINDS = {
    "elementwise": Kind(jk.elementwise, lambda rng: [(SCALAR, ())], (SCALAR, INTEGER)),
    "rowwise": Kind(
        _rowwise, lambda rng: 2 * [(ROW, (int(rng.choice(SIZES[2:])),))], (SCALAR, INTEGER, ROW)
    ),
    "vmap": Kind(
        jk.vmap,
        lambda rng: [(ARRAY, (int(rng.choice(SIZES[1:])), *shape)) for shape in [(), (3,)]],
        (SCALAR, INTEGER, ARRAY),
    ),
}


def _jvp(function):
    return lambda *xs: jax.jvp(function, xs, tuple(map(jnp.cos, xs)))


def _grad(function):
    def both(*xs):
        results, pullback = jax.vjp(function, *xs)
        return results, pullback(jax.tree.map(jnp.cos, results))

    return both


# What is applied to the kernel from outside, innermost first.
DERIVATIVES = {
    "value": (),
    "jvp": (_jvp,),
    "grad": (_grad,),
    "jvp_of_grad": (_grad, _jvp),
    "grad_of_grad": (_grad, _grad),
}


class Program:
    """A function of one item, and a batch of operands for it. `str` lists its steps once traced."""

    def __init__(self, kind, derivative, seed, dtype):
        self.kind, self.transforms = KINDS[kind], DERIVATIVES[derivative]
        rng = np.random.default_rng([seed, *f"{kind} {derivative}".encode()])
        count = rng.choice([1, 3, 17, 35, 70])
        self.roles, shapes = zip((SCALAR, ()), *self.kind.items(rng), strict=True)
        self.floats = [rng.normal(size=(count, *shape)).astype(dtype) for shape in shapes]
        self.integers = rng.integers(-20, 320, count, np.int32)
        self.seed, self.log = rng.integers(2**32), []

    def __str__(self):
        return "\n".join([f"operands {[x.shape for x in self.floats]}", *self.log])

    def item(self, integer, *floats):
        values = collections.defaultdict(list, {INTEGER: [integer]})
        for role, x in zip(self.roles, floats, strict=True):
            values[role].append(x)
        steps = [f for f in STEPS if f.reversible or _grad not in self.transforms]
        self.log = []
        scope = Scope(np.random.default_rng(self.seed), steps, values, floats[0], self.log)
        scope.run_some(1)
        scope.run_some(1, among=lambda f: f.nests)
        scope.run_some(1)
        whole = {role: scope.made.pop(role, []) for role in self.kind.results}
        return whole.pop(INTEGER, []), [scope.summary(), *jax.tree.leaves(whole)]

    def _run(self, wrap, floats, outer=lambda f: f):
        def run(integers, *floats):
            def function(*floats):
                return wrap(self.item)(integers, *floats)[1]

            for transform in self.transforms:
                function = transform(function)
            return function(*floats) if self.transforms else wrap(self.item)(integers, *floats)

        return jax.jit(outer(run))(self.integers, *floats)

    def as_kernel(self):
        return self._run(self.kind.wrap, self.floats)

    def fused(self):
        return self._run(jax.vmap, self.floats, jk.fuse)

    def in_plain_jax(self):
        """The reference, always in float64."""
        return self._run(jax.vmap, [x.astype(np.float64) for x in self.floats])
