"""The two forms of a kernel below the jaxpr, which share one table of operations.

The graph (`graph.py`) says what one lane computes. The loop IR (`loops.py`) adds who computes it,
in which order, and where its buffers lie.
"""
