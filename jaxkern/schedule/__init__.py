"""From a call to the loop IR, for every back end.

`strategy.py` is the way in. It puts the call in one of the `forms`, and `choice.py` says who runs
an item. The passes of `lanes` or of `groups` then make its kernels, whose work `price` counts.
"""
