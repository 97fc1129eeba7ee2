"""The GPU back end: the same graph as a Pallas kernel."""

from jaxkern.gpu.lowering import check_devices, launch

__all__ = ["check_devices", "launch"]
