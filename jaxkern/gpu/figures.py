"""Nanoseconds for a unit of each kind of work on an H100. tools/measure_costs.py writes this file.

An "access" is one thread's, to the device's memory. A "step" is one of XLA's loops. A "term" is of
a large product, and a "small term" of a batch of small ones. An "ordered" entry is one of a sort or
a running total, and a "solver" takes one matrix of a batch, or one draw that loops.
`LIBRARY` is as in `price/library.py`. docs/gpu.md says which of these have been measured.
"""

KERNEL = {
    "access": 0.0001,
    "atomic": 0.017,
    "byte": 0.00035,
    "cycle": 0.57,
    "launch": 1800,
}

XLA = {
    "byte": 9.21e-05,
    "entry": 0.00014,
    "function": 7.17e-05,
    "launch": 676.0,
    "ordered": 0.0136,
    "small term": 0.00158,
    "solver": 0.686,
    "step": 9650.0,
    "term": 3.78e-05,
    "usual": 1.37,
}

LIBRARY = {
    "eigh": 24,
    "features": 16,
    "product": 80,
    "qr": 160,
    "svd": 32,
}
