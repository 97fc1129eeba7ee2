"""The operands of each program, from a generator and the numbers of items and steps.

Items lie along the first axis, and no two are alike. The constants are shared by all contenders.
"""

import numpy as np
from numpy.random import Generator

Operands = tuple[np.ndarray, ...]

# Over a longer time, chaos would grow rounding errors until the contenders could not be compared.
LORENZ_DURATION = 1.0
ODE_STEP = 0.02
# The encoder's sizes.
VOCABULARY, WIDTH, HEADS, LAYERS = 1000, 128, 4, 4
SOFTENING, TEMPERATURE, NEIGHBOURS = 0.01, 0.1, 8

# A point that drifts in the plane. The state is its position, which is observed, and its velocity.
TRANSITION = (np.eye(4) + 0.1 * np.eye(4, k=2)).astype(np.float32)
OBSERVATION = np.eye(2, 4, dtype=np.float32)
PROCESS_NOISE = np.diag([0.001, 0.001, 0.01, 0.01]).astype(np.float32)


def lorenz(rng: Generator, items: int, steps: int) -> Operands:
    """The first state, and the parameters sigma, rho and beta."""
    parameters = rng.uniform(0.9, 1.1, (items, 3)) * [10, 28, 8 / 3]
    return rng.normal([5, 5, 20], 1, (items, 3)), parameters


def kalman(rng: Generator, items: int, steps: int) -> Operands:
    """The observations, and the variance of their noise."""
    noise = rng.uniform(0.5, 2, items)
    path = rng.normal(0, 0.1, (items, steps, 2)).cumsum(axis=1)
    return path + rng.normal(size=path.shape) * np.sqrt(noise)[:, None, None], noise


def kalman_shared(rng: Generator, items: int, steps: int) -> Operands:
    observations, noise = kalman(rng, items, steps)
    return observations, noise.mean()


def _positive_definite(rng: Generator, items: int, size: int) -> np.ndarray:
    root = rng.normal(size=(items, size, size))
    return root @ root.mT + np.eye(size)


def cholesky_solve(rng: Generator, items: int, steps: int) -> Operands:
    return _positive_definite(rng, items, 4), rng.normal(size=(items, 4))


def inverse(rng: Generator, items: int, steps: int) -> Operands:
    # A rotation keeps the matrix well conditioned, and gives each item its own pivots.
    rotation = np.linalg.qr(rng.normal(size=(items, 3, 3))).Q
    return (rotation @ _positive_definite(rng, items, 3),)


def eigh(rng: Generator, items: int, steps: int) -> Operands:
    return (_positive_definite(rng, items, 3),)


def product(rng: Generator, items: int, steps: int) -> Operands:
    return tuple(rng.normal(size=(2, items, 3, 3)))


def rotate(rng: Generator, items: int, steps: int) -> Operands:
    """Unit quaternions with the real part first, and vectors."""
    q = rng.normal(size=(items, 4))
    return q / np.linalg.norm(q, axis=1, keepdims=True), rng.normal(size=(items, 3))


def tridiagonal(rng: Generator, items: int, steps: int) -> Operands:
    """The lower, main and upper diagonals, and the right-hand side. No pivoting is needed."""
    lower, main, upper, side = rng.uniform(-1, 1, (4, items, steps))
    return lower, main + 4, upper, side


def neural_ode_gradient(rng: Generator, items: int, steps: int) -> Operands:
    """Two layers' weights and biases, the first states, and the states to reach."""
    weights = (rng.normal(0, 0.3, shape) for shape in ((32, 3), 32, (3, 32), 3))
    return *weights, *rng.normal(size=(2, items, 3))


def scalar_ode_gradient(rng: Generator, items: int, steps: int) -> Operands:
    """Two layers' weights, and the three coordinates of the first states."""
    return rng.normal(0, 0.5, (8, 3)), rng.normal(0, 0.5, (3, 8)), *rng.normal(size=(3, items))


def interp(rng: Generator, items: int, steps: int) -> Operands:
    """The points, and a table with uneven knots."""
    knots = rng.uniform(0.5, 1.5, steps).cumsum()
    return rng.uniform(0, knots[-1] + 1, items), knots, rng.normal(size=steps)


lorenz_gradient = lorenz
kalman_gradient = kalman


def tsit5(rng: Generator, items: int, steps: int) -> Operands:
    return rng.uniform(1, 3, (items, 2)), rng.uniform(0.6, 1.4, (items, 4))


tsit5_gradient = tsit5


def kvaerno5(rng: Generator, items: int, steps: int) -> Operands:
    return rng.uniform([1.8, -0.1], [2.2, 0.1], (items, 2)), rng.uniform(100, 300, items)


def nuts(rng: Generator, items: int, steps: int) -> Operands:
    """Rubin's eight schools: the effect of coaching in each, and its standard error."""
    effects, errors = [28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]
    return rng.normal(size=(items, 10)), np.array(effects), np.array(errors)


def levenberg_marquardt(rng: Generator, items: int, steps: int) -> Operands:
    times, (height, rate, floor) = np.linspace(0, 4, steps), rng.uniform(0.5, 2, (3, items, 1))
    return times, height * np.exp(-rate * times) + floor + rng.normal(0, 0.01, (items, steps))


def asian(rng: Generator, items: int, steps: int) -> Operands:
    return rng.uniform(95, 105, items), np.array([0.03, 0.2])


asian_gradient = asian


def gamma(rng: Generator, items: int, steps: int) -> Operands:
    return (rng.uniform(0.5, 5, items),)


def poisson(rng: Generator, items: int, steps: int) -> Operands:
    return (rng.uniform(1, 30, items),)


def rollout(rng: Generator, items: int, steps: int) -> Operands:
    return tuple(rng.normal(size=shape) for shape in [(items, 16), (16, 4), (2, 16)])


def _clouds(rng: Generator, items: int, steps: int, features: int = 3) -> Operands:
    """Two clouds, whose points are about as far apart whatever their number of features."""
    return tuple(rng.normal(0, features**-0.5, (n, features)) for n in (items, steps))


def gaussian(rng: Generator, items: int, steps: int) -> Operands:
    return *_clouds(rng, items, steps), rng.normal(size=steps)


def gaussian_8_sides(rng: Generator, items: int, steps: int) -> Operands:
    return *_clouds(rng, items, steps), rng.normal(size=(steps, 8))


def gaussian_16(rng: Generator, items: int, steps: int) -> Operands:
    return *_clouds(rng, items, steps, 16), rng.normal(size=steps)


def gaussian_64(rng: Generator, items: int, steps: int) -> Operands:
    return *_clouds(rng, items, steps, 64), rng.normal(size=steps)


def gravity(rng: Generator, items: int, steps: int) -> Operands:
    return rng.normal(size=(items, 3)), rng.uniform(0.5, 2, items)


def cumsum(rng: Generator, items: int, steps: int) -> Operands:
    return (rng.normal(size=(items, steps)),)


def recurrence(rng: Generator, items: int, steps: int) -> Operands:
    return rng.uniform(0.5, 1, (items, steps)), rng.normal(size=(items, steps))


def recurrence_gradient(rng: Generator, items: int, steps: int) -> Operands:
    return *recurrence(rng, items, steps), rng.normal(size=(items, steps))


def rotary(rng: Generator, items: int, steps: int) -> Operands:
    """Eight heads, and the angles of each position."""
    angles = np.outer(range(items // 8), np.tile(np.logspace(0, -4, steps // 2), 2))
    return rng.normal(size=(8, *angles.shape)), np.cos(angles), np.sin(angles)


gaussian_gradient = sinkhorn = gaussian
neighbours = _clouds
cumsum_down = median = swiglu = cumsum
