"""Nanoseconds for a unit of each kind of work on an H100. docs/gpu.md says where they come from."""

KERNEL = {
    "launch": 1800,
    "cycle": 0.57,
    "byte": 0.00035,
    # By one thread, to the device's memory.
    "access": 0.0001,
    "atomic": 0.017,
}

XLA = {
    "launch": 630,
    # Of a loop.
    "step": 8300,
    "byte": 0.00035,
    "entry": 0.000019,
    "function": 0.0001,
    # Of a large product, and of a batch of small ones.
    "term": 0.00003,
    "small term": 0.0005,
    # An entry of a sort or a running total.
    "ordered": 0.012,
    # A matrix of a batch, or a draw that loops.
    "solver": 1.0,
}
