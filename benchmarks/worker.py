"""One contender in a process of its own. It is stopped while the others run."""

import contextlib
import ctypes
import dataclasses
import importlib
import os
import pickle
import re
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

_SAMPLED = 512
_WARM_UP_SECONDS = 0.003
_POLL_SECONDS = 0.1
_HIDER = "BENCHMARK_HIDES_AVX512_WITH"


@dataclasses.dataclass(frozen=True)
class Prepared:
    """What one run gave: a sample of each result, its bytes, and how far it raised peak memory."""

    samples: list[np.ndarray]
    result_bytes: int
    peak_bytes: int


def hold_to_avx2() -> None:
    """Workers inherit these. Dr.Jit reads no such variable, and has a factory of its own."""
    os.environ.update(
        JAXKERN_SIMD="avx2",
        XLA_FLAGS=f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2".strip(),
        OPENBLAS_CORETYPE="Haswell",  # XLA's linear algebra is SciPy's LAPACK.
        ATEN_CPU_CAPABILITY="avx2",
        # torch.compile would reuse its AVX-512 loops, and leave half of each result unwritten.
        TORCHINDUCTOR_CACHE_DIR=str(Path("build/inductor-avx2").resolve()),
        MKL_ENABLE_INSTRUCTIONS="AVX2",
        ONEDNN_MAX_CPU_ISA="AVX2",
        NUMBA_CPU_NAME="haswell",
        NUMBA_CPU_FEATURES="+avx2,+fma",
    )
    library = Path("build/hide_avx512.so").resolve()
    library.parent.mkdir(exist_ok=True)
    source = Path(__file__).with_name("hide_avx512.cc")
    subprocess.run(["c++", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
    os.environ[_HIDER] = str(library)
    if not _hide_avx512():
        print("This processor cannot hide AVX-512, so XLA's products use it.", file=sys.stderr)


def _hide_avx512() -> bool:
    return _HIDER in os.environ and bool(ctypes.CDLL(os.environ[_HIDER]).hide_avx512())


class Worker:
    """The parent's end. `factory` is `module.function`, which makes a case into a callable."""

    def __init__(self, factory: str, python: str = sys.executable, cores: int = 0) -> None:
        self._lock = threading.Lock()
        self._is_asked = self._is_paused = False
        self._process = subprocess.Popen(
            [python, "-X", "faulthandler", "-m", "benchmarks.worker", factory, str(cores)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        )

    def ask(self, method: str, argument: Any, limit: float | None = None) -> Any:
        """Raises `TimeoutExpired` after `limit` seconds, not counting those that it is paused."""
        assert self._process.stdin and self._process.stdout
        self._allow(asked=True)
        pickle.dump((method, argument), self._process.stdin)
        self._process.stdin.flush()
        waited = 0.0
        while limit and not select.select([self._process.stdout], [], [], _POLL_SECONDS)[0]:
            if (waited := waited + _POLL_SECONDS * (not self._is_paused)) > limit:
                raise subprocess.TimeoutExpired(self._process.args, limit)
        try:
            answer = pickle.load(self._process.stdout)
        except EOFError:
            raise subprocess.CalledProcessError(self._process.wait(), self._process.args) from None
        # Idle thread pools spin, and would slow the next contender.
        self._allow(asked=False)
        return answer

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For another thread than the one that asks."""
        self._allow(paused=True)
        try:
            yield
        finally:
            self._allow(paused=False)

    def _allow(self, asked: bool | None = None, paused: bool | None = None) -> None:
        with self._lock:
            self._is_asked = self._is_asked if asked is None else asked
            self._is_paused = self._is_paused if paused is None else paused
            runs = self._is_asked and not self._is_paused
            self._process.send_signal(signal.SIGCONT if runs else signal.SIGSTOP)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


class _Server:
    def __init__(self, factory: str) -> None:
        module, function = factory.split(".")
        self._module = importlib.import_module(f"benchmarks.{module}")
        self._factory = getattr(self._module, function)
        self._run: Callable[[], Any] | None = None

    def prepare(self, case: Any) -> Prepared | None:
        self.compile(case)
        return self.sample(None) if self._run else None

    def compile(self, case: Any) -> float:
        """Returns the processor's time, which stands still while the worker is paused."""
        self._run, start = None, time.process_time()
        self._run = case and self._factory(case)
        return time.process_time() - start

    def sample(self, _: None) -> Prepared:
        assert self._run
        # JAX frees a dropped result during a later call, which would hide that call's peak.
        held = [self._run(), self._run()]
        time.sleep(_WARM_UP_SECONDS)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = _peak_bytes()
        held.append(results := self._run())
        peak = max(_peak_bytes() - before, 0)
        results = results if isinstance(results, tuple) else (results,)
        flat = [x.reshape(-1) for x in results]
        samples = [self._module.to_numpy(x[:: max(1, len(x) // _SAMPLED)]) for x in flat]
        return Prepared([x.astype(np.float64) for x in samples], sum(x.nbytes for x in flat), peak)

    def time(self, seconds: float) -> list[float]:
        assert self._run
        times: list[float] = []
        start = now = time.perf_counter()
        while now - start < seconds or not times:
            self._run()
            before, now = now, time.perf_counter()
            # The first calls wake the threads and refill the cache.
            if now - start > _WARM_UP_SECONDS:
                times.append(now - before)
        return times


def _peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _serve(factory: str, cores: int) -> None:
    _hide_avx512()
    if cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    # Libraries print, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    server = _Server(factory)
    questions = os.fdopen(0, "rb")
    while questions.peek(1):
        method, argument = pickle.load(questions)
        pickle.dump(getattr(server, method)(argument), answers)
        answers.flush()


if __name__ == "__main__":
    # By its own name, so that the parent can unpickle its classes.
    importlib.import_module("benchmarks.worker")._serve(sys.argv[1], int(sys.argv[2]))
