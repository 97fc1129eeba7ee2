"""The CPU back end: C++, compiled at run time and called through XLA's FFI."""

from jaxkern.cpu import launcher
from jaxkern.cpu.target import TARGET

__all__ = ["TARGET", "launcher"]
