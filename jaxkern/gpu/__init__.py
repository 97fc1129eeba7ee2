"""The GPU back end: per-thread MLIR, launched by Pallas Mosaic GPU or run by an interpreter."""

from jaxkern.gpu import launcher, prices
from jaxkern.gpu.devices import check_devices

__all__ = ["check_devices", "launcher", "prices"]
