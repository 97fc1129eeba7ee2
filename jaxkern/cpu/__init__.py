from jaxkern.cpu.launcher import launch, launch_items
from jaxkern.cpu.target import TARGET

__all__ = ["TARGET", "launch", "launch_items"]
