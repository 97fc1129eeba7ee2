"""The GPU back end: per-thread MLIR, launched by Pallas Mosaic GPU or run by an interpreter."""

from jaxkern.gpu.devices import check_devices
from jaxkern.gpu.launcher import launch

__all__ = ["check_devices", "launch"]
