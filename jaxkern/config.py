"""The choice of back end, and every environment variable that jaxkern reads."""

import os
from contextlib import AbstractContextManager

import jax

from jaxkern.errors import BadSetting

BACKENDS = ("auto", "native", "xla", "interpret")


def _checked(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(BACKENDS)}; got {name!r}.")
    return name


_backend = jax.make_user_context(
    _checked(os.environ.get("JAXKERN_BACKEND") or "auto", "JAXKERN_BACKEND")
)


def backend(name: str) -> AbstractContextManager[None]:
    """Chooses how the kernels traced in a `with` block run. It is part of jit's cache key.

    Args:
      name: `"auto"` for C++ on CPU and Pallas on GPU, else plain XLA; `"native"` for the same with
        an error in place of a fallback; `"xla"` for plain XLA; `"interpret"` for the GPU's
        code, interpreted.
    """
    return _backend(_checked(name, "The name given to backend()"))


def current_backend() -> str:
    return _backend.value


def cache_dir() -> str | None:
    """Where compiled kernels are kept, or None if the user has no home."""
    if chosen := os.environ.get("JAXKERN_CACHE_DIR"):
        return chosen
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(base, "jaxkern") if os.path.isabs(base) else None


def cache_bytes() -> int:
    """The size past which the cache drops its least recently used kernels."""
    text = os.environ.get("JAXKERN_CACHE_MB") or "256"
    if not text.isdecimal():
        raise BadSetting(f"JAXKERN_CACHE_MB must be a whole number of megabytes; got {text!r}.")
    return int(text) << 20


def compiler() -> str | None:
    """The user's choice of C++ compiler, as a command line."""
    return os.environ.get("CXX") or None


def simd() -> str | None:
    """The user's choice of instruction set."""
    return os.environ.get("JAXKERN_SIMD") or None


def huge_pages() -> bool:
    """Whether large outputs are offered to the kernel for transparent huge pages."""
    return os.environ.get("JAXKERN_HUGE_PAGES") != "0"


def unaligned_operands() -> bool:
    """Whether a GPU's kernels must take operands that are not aligned to 256 bytes."""
    return os.environ.get("JAXKERN_GPU_UNALIGNED") == "1"
