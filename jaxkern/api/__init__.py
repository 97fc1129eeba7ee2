"""What users call: `vmap`, `vectorize`, `fuse` and `explain`, and the parts of the decorators."""
