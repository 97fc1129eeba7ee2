"""The CPU back end: generated C++, run by the extension's FFI handler."""

from jaxkern.cpu.launcher import launch

__all__ = ["launch"]
