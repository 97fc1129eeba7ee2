"""Which GPUs Mosaic can compile for. For any other, LLVM would abort the process."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh

from jaxkern.errors import UnsupportedHere

_TURING, _HOPPER = (7, 5), (9, 0)


def _capability(device: Any) -> tuple[int, ...]:
    """Empty for a GPU that is not NVIDIA's."""
    words = device.compute_capability.split(".")
    return tuple(map(int, words)) if all(map(str.isdecimal, words)) else ()


def check_devices(devices: Sequence[Any]) -> None:
    """Raises `UnsupportedHere` unless kernels can be compiled for all of these GPUs."""
    oldest = min(map(_capability, devices), default=_HOPPER)
    cause = f"the GPU has compute capability {'.'.join(map(str, oldest)) or 'none'}"
    if oldest < _TURING:
        raise UnsupportedHere(cause, "use a Turing GPU (7.5) or a later one")
    if oldest < _HOPPER and jax.__version_info__ < (0, 11):
        raise UnsupportedHere(
            f"{cause}, which JAX {jax.__version__} cannot compile Mosaic kernels for",
            "install JAX 0.11 or later",
        )


@contextlib.contextmanager
def compiling_for(devices: Sequence[Any]) -> Iterator[None]:
    """Mosaic writes its prologue for JAX's default device, and for Hopper if that is no GPU."""
    with contextlib.ExitStack() as stack:
        if devices:
            stack.enter_context(jax.sharding.use_abstract_mesh(AbstractMesh((), ())))
            stack.enter_context(jax.default_device(min(devices, key=_capability)))
        yield
