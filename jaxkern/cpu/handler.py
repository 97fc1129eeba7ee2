"""Registers the runtime's one FFI handler with XLA, which may refuse its version."""

import functools
import re
from pathlib import Path

import jax

from jaxkern import _runtime
from jaxkern.errors import UnsupportedHere

TARGET = "jaxkern"


@functools.cache
def _register() -> None:
    jax.ffi.register_ffi_target(TARGET, _runtime.handler(), platform="cpu")


@functools.cache
def _refusal() -> str | None:
    # JAX puts off a registration until its CPU back end starts, where a refusal would stop that.
    jax.local_devices(backend="cpu")
    try:
        _register()
    except RuntimeError as error:
        return str(error)
    return None


def require() -> None:
    """Raises `UnsupportedHere` unless XLA has taken the handler."""
    if refusal := _refusal():
        major, minor = _runtime.ffi_version
        raise UnsupportedHere(
            f"jaxkern was built for XLA's FFI {major}.{minor}, which jaxlib refuses ({refusal})",
            "build jaxkern again here, with pip's --no-build-isolation and --no-cache-dir",
        )


def register_if_safe() -> None:
    """With this, an executable that was built elsewhere gets the handler's own error."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    version = re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)
    if tuple(map(int, version)) == _runtime.ffi_version:
        _register()
