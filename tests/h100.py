"""Lowers and compiles for an H100, or for another GPU, on a machine that has none.

Lowering needs nothing but JAX. Compiling needs ptxas, libdevice and JAX's CUDA plugin, in a process
that has started with `environment()`.
"""

import dataclasses
import functools
import importlib.machinery
import os
import pathlib
import re
import shutil
import sys

import jax
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxkern as jk

KERNEL_CALL = "custom_call @mosaic_gpu"
_TARGET = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 core_count: 132 fpus_per_core: 128
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98
  device_memory_size: 84978434048 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: %d minor: %d }
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 } device_description_str: "%s"
"""


def lower(function, *operands, backend="native"):
    """The StableHLO for CUDA."""
    with jk.backend(backend):
        return jax.jit(function).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()


def _path():
    return [*filter(None, [os.getenv("JAXKERN_TEST_CUDA_PLUGIN")]), *sys.path]


def _toolkit():
    """NVIDIA's wheels, or else an installed toolkit."""
    nvcc = shutil.which("nvcc")
    folders = [f"{x}/nvidia/cu13" for x in _path()]
    folders += [os.getenv("CUDA_ROOT"), os.getenv("CUDA_HOME")]
    folders += [nvcc and pathlib.Path(nvcc).resolve().parents[1], "/usr/local/cuda"]
    return next((x for x in folders if x and pathlib.Path(x, "bin/ptxas").exists()), None)


def missing():
    """What keeps this machine from compiling, if anything."""
    find = importlib.machinery.PathFinder.find_spec
    if not any(find(f"jax_cuda{version}_plugin", _path()) for version in (12, 13)):
        return "there is no CUDA plugin for JAX: set JAXKERN_TEST_CUDA_PLUGIN"
    return None if _toolkit() else "there is no CUDA toolkit: set CUDA_ROOT"


def environment(folder):
    """In which Mosaic writes each kernel's PTX, and ptxas's report on it, to a folder."""
    toolkit = _toolkit()
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(_path()),
        "PATH": f"{toolkit}/bin{os.pathsep}{os.getenv('PATH', '')}",
        "CUDA_ROOT": str(toolkit),
        "XLA_FLAGS": f"--xla_gpu_cuda_data_dir={toolkit}",
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "0",
        "MOSAIC_GPU_DUMP_TO": str(folder),
        "MOSAIC_GPU_DUMP_PTX": "1",
        "MOSAIC_GPU_DUMP_PTXAS": "1",
    }


@functools.cache
def _sharding(capability):
    target = _TARGET % (*capability, "NVIDIA H100 80GB HBM3")
    topology = topologies.get_topology_desc("gpu", "cuda", target_config=target, topology="1x1x1")
    return NamedSharding(Mesh(topology.devices, ("gpu",)), PartitionSpec())


def build(function, *operands, backend="native", capability=(9, 0), **jit_options):
    """The executable."""
    types = jax.eval_shape(lambda *args: args, *operands)
    placed = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_sharding(capability)), types
    )
    with jk.backend(backend):
        return jax.jit(function, **jit_options).lower(*placed).compile()


@dataclasses.dataclass(frozen=True)
class Compiled:
    """One kernel. The last two are in bytes."""

    ptx: str
    registers: int
    frame: int
    spilled: int


def take_kernels(folder):
    """Those that have been dumped since the last call."""
    kernels = []
    for path in sorted(pathlib.Path(folder).glob("*.ptx")):
        report = path.with_suffix(".ptxas").read_text()
        patterns = r"Used (\d+) registers", r"(\d+) bytes stack frame", r"(\d+) bytes spill stores"
        figures = (max(map(int, re.findall(pattern, report))) for pattern in patterns)
        kernels.append(Compiled(path.read_text(), *figures))
    for path in pathlib.Path(folder).iterdir():
        path.unlink()
    return kernels
