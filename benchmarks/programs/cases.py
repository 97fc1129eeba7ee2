"""What is measured: a program, its size, and the speed-up over XLA that it should reach."""

import dataclasses
import importlib.util
from typing import Any

import numpy as np

from benchmarks.programs import inputs

# The target where there is nothing to gain.
NO_LOSS = 0.95
# The programs that import each optional library.
_LIBRARIES = {
    "diffrax": ("tsit5", "tsit5_gradient", "kvaerno5", "adaptive", "stiff"),
    "blackjax": ("nuts", "blackjax_logistic"),
    "optimistix": ("levenberg_marquardt",),
    "gymnax": ("rollout", "ppo"),
    "numpyro": (
        "count_density",
        "count_nuts",
        "numpyro_logistic",
        "numpyro_hierarchy",
        "numpyro_volatility",
    ),
    "flax": (
        "encoder",
        "encoder_with_dropout",
        "perceptron",
        "convolutional",
        "lstm",
        "dropped_attention",
    ),
    "optax": ("training", "physics_informed"),
    "mujoco": ("robot_rollout", "robot_step", "robot_gradient"),
    "huggingface_hub": ("gpt2",),
}


@dataclasses.dataclass(frozen=True)
class Case:
    """One row of the table.

    Attributes:
      title: what the table calls the program.
      program: the name of its function in `inputs` and in each contender's module.
      items: the size of the batch.
      steps: the length of an item's loop or table, if it has one.
      target: the time that XLA should take, over jaxkern's.
      statics: keyword arguments of the program, which are known when it is compiled.
      twin: what jaxkern puts in the place of `jax.vmap`, or `fuse` for one of `unchanged`.
      xla: the program that XLA runs, if another formula suits it better.
      signed: false if the sign of a result is arbitrary.
      strays: the share of entries that may differ from XLA's, because rounding decides whether a
        draw or a step is accepted.
      noise: differences up to this size are not counted, if a result is rounding errors alone.
      compared: how many of the results are compared, if chaos parts the others from XLA's.
      robot: the model in benchmarks/robots, for a program of `with_robots`.
      copies: for a program that makes its own arguments, how many of it run. `items` is its size.
      gradient: whether such a program's gradient is taken.
    """

    title: str
    program: str
    items: int
    steps: int = 0
    _: dataclasses.KW_ONLY
    target: float
    statics: dict[str, int] = dataclasses.field(default_factory=dict)
    twin: str = "vmap"
    xla: str | None = None
    signed: bool = True
    strays: float = 0
    noise: float = 0
    compared: int | None = None
    robot: str | None = None
    copies: int = 0
    gradient: bool = False

    @property
    def name(self) -> str:
        return f"{self.title}, {self.items:,}" + (f" x {self.steps:,}" if self.steps else "")

    @property
    def missing_library(self) -> str | None:
        needed = (name for name, programs in _LIBRARIES.items() if self.program in programs)
        return next((name for name in needed if not importlib.util.find_spec(name)), None)

    def operands(self) -> list[np.ndarray]:
        made = getattr(inputs, self.program)(np.random.default_rng(0), self.items, self.steps)
        return [np.array(x, np.float32, order="C") for x in made]


def _looped(title: str, program: str, items: int, steps: int, target: float, **more: Any) -> Case:
    """A program whose operands do not show its number of steps."""
    return Case(title, program, items, steps, target=target, statics={"steps": steps}, **more)


def _fused(title: str, program: str, items: int, steps: int, target: float, **more: Any) -> Case:
    return Case(f"fuse: {title}", program, items, steps, target=target, twin="fuse", **more)


def _robots(title: str, program: str, steps: int, target: float) -> list[Case]:
    """A contact that one contender has just made, and another not yet, parts their worlds."""
    more: dict[str, Any] = {"target": target, "strays": 0.05, "compared": 1}
    return [
        Case(f"MJX {robot}{title}", program, 256, steps, robot=robot, **more)
        for robot in ("cartpole", "hopper", "ant", "humanoid")
    ]


def _simulated(
    title: str, program: str, size: int, steps: int, target: float, copies: int = 1, **more: Any
) -> Case:
    """One is fused, and several are mapped."""
    twin, title = ("fuse", f"one: {title}") if copies == 1 else ("vmap", f"{copies}: {title}")
    more = {"compared": 1, **more}
    return Case(title, program, size, steps, target=target, twin=twin, copies=copies, **more)


def _lorenz(items: int, steps: int, target: float = 5) -> Case:
    return _looped("Lorenz", "lorenz", items, steps, target)


def _lorenz_gradient(items: int, steps: int) -> Case:
    return _looped("Lorenz, gradient", "lorenz_gradient", items, steps, 8)


CASES = [
    _lorenz(4096, 1000),
    _lorenz_gradient(4096, 1000),
    Case("Kalman filter", "kalman", 1024, 200, target=30),
    Case("Kalman filter, gradient", "kalman_gradient", 1024, 200, target=20),
    Case("Kalman filter, shared noise", "kalman_shared", 1024, 200, target=1.5),
    Case("Kalman filter", "kalman", 1, 20_000, target=20),
    _lorenz(1, 100_000, target=1),
    Case("4 x 4 Cholesky solve", "cholesky_solve", 32_768, target=30),
    Case("3 x 3 inverse", "inverse", 32_768, target=30),
    Case("3 x 3 eigh", "eigh", 32_768, target=15, signed=False),
    Case("3 x 3 product", "product", 2**17, target=2),
    Case("rotation by a quaternion", "rotate", 2**17, target=1.5),
    Case("tridiagonal solve", "tridiagonal", 10_000, 100, target=3),
    _looped("neural ODE 3-32-3, gradient", "neural_ode_gradient", 4096, 50, 3),
    _looped(
        "element-wise ODE 3-8-3, gradient", "scalar_ode_gradient", 10_000, 50, 2, twin="elementwise"
    ),
    Case("interp", "interp", 2**20, 1000, target=5),
    Case("diffrax Tsit5", "tsit5", 2048, target=8),
    Case("diffrax Tsit5, gradient", "tsit5_gradient", 2048, target=5),
    Case("diffrax Kvaerno5, stiff", "kvaerno5", 2048, target=10),
    _looped("BlackJAX NUTS", "nuts", 64, 100, 10, strays=0.05, compared=1),
    _looped("BlackJAX NUTS", "nuts", 4, 100, 3, compared=1),
    Case("Optimistix Levenberg-Marquardt", "levenberg_marquardt", 4096, 20, target=8, strays=0.01),
    _looped("Asian option", "asian", 16_384, 250, 5),
    _looped("Asian option, sensitivities", "asian_gradient", 16_384, 250, 5),
    Case("gamma", "gamma", 2**16, target=8, strays=0.01),
    Case("poisson", "poisson", 2**16, target=8, strays=0.01),
    _looped("gymnax rollout", "rollout", 2048, 100, 5, strays=0.01),
    *_robots("", "robot_rollout", 20, 3),
    *_robots(", whole Data", "robot_step", 0, 3),
    *_robots(", gradient", "robot_gradient", 20, NO_LOSS),
    Case("Gaussian kernel product", "gaussian", 4096, 4096, target=20),
    Case("Gaussian, all gradients", "gaussian_gradient", 4096, 4096, target=15),
    Case("Gaussian, 8 right-hand sides", "gaussian_8_sides", 4096, 4096, target=8),
    Case("Gaussian, 16 features", "gaussian_16", 4096, 4096, target=8),
    Case("Gaussian, 64 features", "gaussian_64", 4096, 4096, target=1, xla="gaussian_by_products"),
    Case("gravity", "gravity", 4096, 4096, target=35),
    Case("Sinkhorn half step", "sinkhorn", 4096, 4096, target=15),
    Case("8 nearest neighbours", "neighbours", 4096, 4096, target=10, strays=0.01),
    Case("cumsum along rows", "cumsum", 1024, 1024, target=5, twin="rowwise"),
    Case("cumsum down columns", "cumsum_down", 1024, 1024, target=5),
    Case("linear recurrence", "recurrence", 1024, 1024, target=3, twin="rowwise"),
    Case(
        "linear recurrence, gradient", "recurrence_gradient", 1024, 1024, target=3, twin="rowwise"
    ),
    Case("median", "median", 2**16, 9, target=20, twin="rowwise"),
    Case("rotary embedding", "rotary", 8192, 128, target=1.3, twin="rowwise"),
    Case("SwiGLU on a split row", "swiglu", 1024, 2048, target=1.3, twin="rowwise"),
    _fused("NumPyro count model, density and gradient", "count_density", 100_000, 0, 3),
    _fused("NumPyro count model, NUTS", "count_nuts", 100_000, 10, 2.5, compared=1),
    _fused("Gaussian process product", "process", 4096, 4096, 15),
    _fused("Lennard-Jones forces", "lennard_jones", 2048, 0, 10),
    _fused("Sinkhorn iterations", "sinkhorn_loop", 2048, 10, 10),
    _fused("one Kalman filter", "one_filter", 1, 5000, 15),
    _fused("jax.vmap of filters", "filters", 1024, 200, 20),
    _fused("jax.random.normal", "normal", 2**20, 0, 5),
    _fused("Langevin dynamics", "langevin", 20_000, 100, 4),
    _fused("Flax encoder step, dropout", "encoder_with_dropout", 8, 128, 1.3, noise=1e-7),
    _fused("Flax encoder step", "encoder", 8, 128, 1.3, noise=1e-7),
    _fused("GPT-2 fine-tuning step", "gpt2", 2, 128, 1.3),
    _fused("three built-ins", "chain_of_built_ins", 2**20, 0, 1.3, xla="chain"),
    _fused("denoising step", "denoise", 600, 512, 3),
    _fused("small MLP step", "perceptron", 128, 0, NO_LOSS),
    _fused("convolutional net step", "convolutional", 32, 32, NO_LOSS),
    _fused("heat stencil", "heat", 512, 50, NO_LOSS),
    _fused("GARCH scan", "garch", 1, 10_000, NO_LOSS),
    _fused("small arrays", "tiny", 100, 0, NO_LOSS),
]

# A title, a program, its target, and three sizes with their steps.
_SIMULATIONS = [
    ("wave", "wave", 3, [(128, 1000), (701, 1000), (8192, 500)]),
    ("heat", "diffusion", 3, [(32, 2000), (101, 500), (256, 100)]),
    ("reaction-diffusion", "gray_scott", 3, [(32, 2000), (101, 300), (256, 100)]),
    ("shallow water", "shallow_water", 3, [(32, 2000), (101, 300), (256, 50)]),
    ("lattice Boltzmann", "boltzmann", 10, [(64, 100), (201, 20), (512, 10)]),
    ("ocean tracer", "ocean", 2, [(64, 4), (129, 2), (256, 2)]),
    ("RK4", "runge_kutta", 4, [(64, 2000), (1001, 500), (10_000, 200)]),
    ("diffrax", "adaptive", 4, [(64, 50), (1001, 50), (10_000, 50)]),
    ("Hodgkin-Huxley cable", "cable", 4, [(10, 2000), (101, 1000), (500, 1000)]),
    ("tridiagonal sweeps", "alternating", 3, [(64, 20), (201, 5), (512, 2)]),
    ("LU as a loop", "elimination", 3, [(32, 0), (101, 0), (256, 0)]),
    ("Cholesky as a loop", "factorisation", 3, [(32, 0), (101, 0), (256, 0)]),
    ("Gram-Schmidt", "gram_schmidt", 3, [(32, 0), (101, 0), (256, 0)]),
    ("time warping", "warping", 3, [(64, 64), (128, 128), (251, 310)]),
    ("hidden Markov model", "hidden_markov", 3, [(5, 10_000), (16, 10_000), (64, 10_000)]),
]
_CHAINS = [
    ("BlackJAX NUTS, logistic", "blackjax_logistic", (1000, 20_000)),
    ("NumPyro NUTS, logistic", "numpyro_logistic", (1000, 20_000)),
    ("NumPyro NUTS, hierarchical", "numpyro_hierarchy", (919,)),
    ("NumPyro NUTS, volatility", "numpyro_volatility", (2517,)),
]
CASES += [
    _simulated(title + ", gradient" * gradient, program, *size, target, gradient=gradient)
    for title, program, target, sizes in _SIMULATIONS
    for gradient in (False, True)
    for size in sizes
]
CASES += [
    _simulated(title, program, size, 20, 2.5, copies)
    for title, program, sizes in _CHAINS
    for size in sizes
    for copies in (1, 4)
]


def _with_matrices(
    title: str, program: str, size: int, steps: int, target: float, **more: Any
) -> Case:
    return _simulated(f"matrices, {title}", program, size, steps, target, compared=None, **more)


CASES += [
    _with_matrices(
        f"{name}, batch {n}, gradient",
        name.lower(),
        size,
        100,
        2,
        statics={"batch": n},
        gradient=True,
    )
    for name in ("GRU", "LSTM")
    for size, n in [(32, 1), (32, 32), (50, 7), (128, 1), (128, 32)]
]
CASES += [
    *(_with_matrices("PPO update", "ppo", size, 128, 2) for size in (50, 64)),
    *(_with_matrices("Optax steps", "training", size, 100, 2) for size in (32, 50, 128)),
    *(_with_matrices("physics-informed", "physics_informed", size, 20, 2) for size in (20, 32, 64)),
    *(
        _with_matrices(f"{title}, gradient", program, *size, 2.5, statics=statics, gradient=True)
        for title, program, statics, sizes in [
            (
                "attention",
                "attention",
                {},
                [(512, 32), (512, 128), (1001, 40), (2048, 64), (4096, 32), (4096, 128)],
            ),
            ("causal attention", "attention", {"is_causal": True}, [(2048, 64)]),
            ("attention with bias and dropout", "dropped_attention", {}, [(1024, 64)]),
        ]
        for size in sizes
    ),
    *(_with_matrices("implicit steps", "stiff", size, 20, 2) for size in (32, 50, 128)),
    *(_with_matrices("Kalman smoother", "smoother", size, 200, 2) for size in (16, 21, 32)),
    *(
        _with_matrices(title, program, size, 0, target, copies=256)
        for title, program, target, sizes in [
            ("product", "products", NO_LOSS, (8, 16, 33, 64, 128)),
            ("Cholesky", "cholesky_factor", 2, (16, 33, 64)),
            ("Cholesky solve", "positive_solve", 2, (16, 33, 64)),
            ("LU solve", "general_solve", 2, (16, 33, 64)),
            ("inverse", "matrix_inverse", NO_LOSS, (16, 33, 64)),
            ("QR", "qr_factors", NO_LOSS, (16, 33, 64)),
            ("complex expm", "propagator", NO_LOSS, (4, 12)),
        ]
        for size in sizes
    ),
]

# The items and steps of the programs that are timed on a GPU. The slowest to compile come first.
_ON_GPU = [
    ("tsit5_gradient", 16_384, 0),
    ("nuts", 4096, 100),
    ("gaussian_16", 16_384, 16_384),
    ("gaussian_gradient", 16_384, 16_384),
    ("kalman_gradient", 32_768, 200),
    ("neural_ode_gradient", 32_768, 50),
    ("neural_ode_gradient", 2**17, 10),
    ("kvaerno5", 32_768, 0),
    ("tsit5", 2**17, 0),
    ("tridiagonal", 2**17, 100),
    ("one_filter", 1, 5000),
    ("garch", 1, 10_000),
    ("lorenz", 1, 10_000),
    ("lorenz", 1024, 1000),
    ("lorenz", 2**20, 1000),
    ("lorenz_gradient", 2**17, 200),
    ("kalman", 2**17, 200),
    ("kalman_shared", 32_768, 200),
    ("recurrence", 16_384, 1024),
    ("cholesky_solve", 2**20, 0),
    ("eigh", 2**17, 0),
    ("inverse", 2**20, 0),
    ("gamma", 2**20, 0),
    ("interp", 2**24, 1000),
    ("median", 2**20, 9),
    ("asian", 2**18, 250),
    ("neighbours", 16_384, 16_384),
    ("rotate", 2**22, 0),
    ("rotary", 2**18, 128),
    ("langevin", 2**18, 100),
    ("heat", 1024, 50),
    ("cumsum", 16_384, 1024),
    ("gaussian", 16_384, 16_384),
    ("product", 2**22, 0),
    ("swiglu", 16_384, 2048),
    ("gravity", 16_384, 16_384),
    ("sinkhorn", 16_384, 16_384),
    ("lennard_jones", 8192, 0),
    ("sinkhorn_loop", 8192, 10),
]
_SIMULATED_ON_GPU = [
    ("heat", "diffusion", 64, 1000, 1),
    ("wave", "wave", 701, 3000, 1),
    ("tridiagonal sweeps", "alternating", 201, 5, 1),
    ("leapfrog, logistic", "leapfrog", 1000, 1000, 1),
    ("leapfrog, logistic", "leapfrog", 1000, 1000, 128),
    ("reaction-diffusion", "gray_scott", 64, 300, 128),
]


def on_gpu(shrink: int) -> list[Case]:
    """`shrink` divides the number of items, for a rehearsal."""

    def sized(program: str, items: int, steps: int) -> Case:
        case = next(x for x in CASES if x.program == program)
        items, statics = max(items // shrink, min(items, 64)), dict.fromkeys(case.statics, steps)
        return dataclasses.replace(case, items=items, steps=steps, statics=statics)

    def simulated(title: str, program: str, size: int, steps: int, copies: int) -> Case:
        return _simulated(title, program, size, max(steps // shrink, 2), 0, copies)

    return [*(sized(*row) for row in _ON_GPU), *(simulated(*row) for row in _SIMULATED_ON_GPU)]


# A case, what grows tenfold, and the larger case.
SCALING = [
    (make(4096, 1000), grown, make(items, steps))
    for make in (_lorenz, _lorenz_gradient)
    for grown, items, steps in (("items", 40_960, 1000), ("steps", 4096, 10_000))
]
