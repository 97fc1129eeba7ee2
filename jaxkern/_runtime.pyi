from collections.abc import Sequence

import numpy as np

ffi_version: tuple[int, int]

def handler() -> object: ...
def load_kernel(key: str, path: bytes, symbol: str, /) -> None: ...
def memory_file(name: str, /) -> int: ...
def is_loaded(key: str, /) -> bool: ...

HUGE_BYTES: int

def enable_huge_pages(enabled: bool, /) -> None: ...
def simd_targets() -> list[str]: ...

class Interpreter:
    def __init__(
        self,
        program: Sequence[tuple[str, Sequence[int]]],
        registers: Sequence[int],
        blocks: int,
        threads: int,
        shared_bytes: int,
        stacks: Sequence[int],
        /,
    ) -> None: ...
    def run(self, arrays: Sequence[np.ndarray], backwards: bool, /) -> None: ...
