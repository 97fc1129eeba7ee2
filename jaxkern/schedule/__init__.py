"""From a call to the loop IR, for every back end.

`strategy.py` is the way in. It puts the call in one of the `forms`, and `choice.py` says who runs
an item. `passes.py` then makes its kernels, for every way and machine, and `price` counts them.
"""
