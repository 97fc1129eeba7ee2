"""Lowers and compiles for an H100 on a machine that has none."""

import contextlib
import functools
import glob
import importlib.util
import os
import shutil
import unittest

import jax
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, Mesh, NamedSharding, PartitionSpec

import jaxkern as jk

TRITON_CALL = "__gpu$xla.gpu.triton"
HAS_TRITON = bool(importlib.util.find_spec("jax.experimental.pallas.triton"))
_NAME = "NVIDIA H100 80GB HBM3"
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


def toolkit():
    """The folder of a CUDA toolkit, if there is one."""
    nvcc = shutil.which("nvcc")
    beside_nvcc = nvcc and os.path.dirname(os.path.dirname(os.path.realpath(nvcc)))
    folders = [os.getenv("CUDA_ROOT"), os.getenv("CUDA_HOME"), beside_nvcc, "/usr/local/cuda"]
    return next((x for x in folders if x and glob.glob(f"{x}/bin/ptxas")), None)


def dumping_ptx(folder):
    """The environment in which XLA compiles with the toolkit, and writes its PTX to a folder."""
    flags = f"--xla_gpu_cuda_data_dir={toolkit()} --xla_dump_to={folder} --xla_dump_emitter_re=ptx"
    return {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "0", "XLA_FLAGS": flags}


@contextlib.contextmanager
def _targeted(backend, name):
    mesh = AbstractMesh((), (), abstract_device=name and AbstractDevice(name, 132, "gpu"))
    with jax.sharding.use_abstract_mesh(mesh), jk.backend(backend):
        yield


def lower(function, *operands, backend="native", name=_NAME):
    """The StableHLO for CUDA. This needs neither the toolkit nor JAX's plugin."""
    if not HAS_TRITON:
        raise unittest.SkipTest("this JAX has no Triton back end")
    with _targeted(backend, name):
        return jax.jit(function).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()


@functools.cache
def _sharding(name, capability):
    target = _TARGET % (*capability, name)
    topology = topologies.get_topology_desc("gpu", "cuda", target_config=target, topology="1x1x1")
    return NamedSharding(Mesh(topology.devices, ("gpu",)), PartitionSpec())


def build(function, *operands, backend="native", name=_NAME, capability=(9, 0), **jit_options):
    """The executable, from XLA's own Triton and the toolkit's ptxas."""
    sharding = _sharding(name, capability)
    types = jax.eval_shape(lambda *args: args, *operands)
    placed = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), types
    )
    with _targeted(backend, name):
        return jax.jit(function, **jit_options).lower(*placed).compile()
