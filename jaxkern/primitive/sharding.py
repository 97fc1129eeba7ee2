"""Kernels on many devices: the types of their results, and running them shard by shard."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxkern.frontend.program import Call, Layout

# For each axis of a domain, the Explicit mesh axes that it is split over.
Placement = tuple[tuple[str, ...], ...]


def vary_alike(operands: Sequence[Any]) -> list[Any]:
    """In shard_map, makes all operands vary alike. JAX then sums a weight's gradient by itself."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in operands]
    union = frozenset().union(*varying)
    return [
        lax.pcast(x, tuple(sorted(union - own, key=str)), to="varying") if union - own else x
        for x, own in zip(operands, varying, strict=True)
    ]


def whole(x: Any) -> Any:
    """An array that is unreduced holds a term on each device. A kernel needs their sum."""
    aval = jax.typeof(x)
    spec, manual = aval.sharding.spec, aval.manual_axis_type
    if spec.unreduced or spec.reduced:
        x = jax.sharding.reshard(x, aval.sharding.update(spec=PartitionSpec(*spec.partitions)))
    if manual.unreduced:
        x = lax.psum(x, tuple(manual.unreduced))
    return lax.pcast(x, tuple(manual.reduced), to="varying") if manual.reduced else x


def invariant(aval: Any) -> Any:
    """A program is traced outside shard_map, so it is lowered without that one's bookkeeping."""
    return aval.update(manual_axis_type=type(aval.manual_axis_type)())


def mesh_of(avals: Sequence[Any]) -> AbstractMesh:
    meshes = (aval.sharding.mesh for aval in avals)
    return next((mesh for mesh in meshes if not mesh.empty), AbstractMesh((), ()))


def _names(entry: Any) -> tuple[str, ...]:
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)


def placement_of(call: Call, operands: Sequence[Any]) -> Placement:
    merged: list[tuple[str, ...]] = [()] * len(call.shape)
    clash = False
    for aval, layout in zip(operands, call.operand_layouts(operands), strict=True):
        for d, names in enumerate(_names(aval.sharding.spec.partitions[i]) for i in layout.axes):
            clash |= bool(names and merged[d] and names != merged[d])
            merged[d] = names or merged[d]
    used = [name for names in merged for name in names]
    if clash or len(used) != len(set(used)):
        specs = ", ".join(str(aval.sharding.spec) for aval in operands)
        raise TypeError(
            f"{call.program.origin.name}() got operands whose shardings conflict: {specs}. "
            "Use jax.sharding.reshard to make them agree."
        )
    return tuple(merged)


def splits_items(call: Call, operands: Sequence[Any]) -> bool:
    """Whether an axis of some item's own is sharded."""
    pairs = zip(operands, call.operand_layouts(operands), strict=True)
    return any(
        names and d not in layout.axes
        for aval, layout in pairs
        for d, names in enumerate(aval.sharding.spec.partitions)
    )


def _spec(placement: Placement, layout: Layout) -> PartitionSpec:
    entries = (names if n != 1 else () for names, n in zip(placement, layout.domain, strict=True))
    domain = (names[0] if len(names) == 1 else names or None for names in entries)
    return PartitionSpec(*[None] * len(layout.before), *domain, *[None] * len(layout.after))


def result_types(call: Call, operands: Sequence[Any]) -> list[dict[str, Any]]:
    """For each result, the arguments of ShapedArray that say where it lives."""
    if not operands:
        return [{} for _ in call.summed]
    mesh, placement = mesh_of(operands), placement_of(call, operands)
    return [
        {
            "sharding": NamedSharding(mesh, _spec(placement, result)),
            "manual_axis_type": operands[0].manual_axis_type,
        }
        for result in call.result_layouts()
    ]


def placed_as(cotangent: jax.Array, aval: Any) -> jax.Array:
    """A cotangent, sharded as its primal is."""
    if jax.typeof(cotangent).sharding.spec == aval.sharding.spec:
        return cotangent
    return jax.sharding.reshard(cotangent, aval.sharding)


def varying_as(x: Any, aval: Any) -> Any:
    """Only the type changes. That is safe once nothing more is differentiated."""
    if jax.typeof(x).manual_axis_type.varying == aval.manual_axis_type.varying:
        return x
    return _retyped_p.bind(x, aval=aval)


_retyped_p = Primitive("jaxkern_retyped")
_retyped_p.def_abstract_eval(lambda x, aval: aval)
mlir.register_lowering(_retyped_p, lambda ctx, x, aval: [x])


def explicit_devices(mesh: AbstractMesh) -> int:
    return math.prod(mesh.shape[name] for name in mesh.explicit_axes)


def shard_of(
    call: Call, operands: Sequence[Any], mesh: AbstractMesh, placement: Placement
) -> tuple[Call, list[jax.ShapeDtypeStruct]]:
    """The call that each device makes, and its operands."""

    def local(shape: Sequence[int]) -> tuple[int, ...]:
        ways = (math.prod(mesh.shape[name] for name in names) for names in placement)
        return tuple(max(size // n, 1) for size, n in zip(shape, ways, strict=True))

    layouts = (
        dataclasses.replace(x, domain=local(x.domain)) for x in call.operand_layouts(operands)
    )
    structs = [
        jax.ShapeDtypeStruct(y.shape, x.dtype) for x, y in zip(operands, layouts, strict=True)
    ]
    return call.replace(shape=local(call.shape)), structs


def on_each_shard(
    run: Callable[..., Sequence[jax.Array]], call: Call, mesh: AbstractMesh, placement: Placement
) -> Callable[..., Sequence[jax.Array]]:
    """Maps `run` over the shards. XLA would gather the operands of a bare custom call."""

    def shard(*operands: jax.Array) -> list[jax.Array]:
        split = [tuple(name for d in axes for name in placement[d]) for axes in call.summed]
        return [
            lax.psum(x, names) if names else x
            for x, names in zip(run(*operands), split, strict=True)
        ]

    def everywhere(*operands: jax.Array) -> Sequence[jax.Array]:
        specs = tuple(_spec(placement, x) for x in call.operand_layouts(operands))
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.shard_map(
                shard,
                mesh=mesh,
                in_specs=specs,
                out_specs=[_spec(placement, result) for result in call.result_layouts()],
                axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
                check_vma=False,
            )(*map(jax.sharding.reshard, operands, specs))

    return everywhere


def partitioned_by_xla(
    run: Callable[..., Sequence[jax.Array]], mesh: AbstractMesh, results: Sequence[Any]
) -> Callable[..., Sequence[jax.Array]]:
    """Lets XLA place the intermediates of `run`, whose types say nothing of Explicit axes."""

    def everywhere(*operands: jax.Array) -> Sequence[jax.Array]:
        specs = [aval.sharding.spec for aval in results]
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=specs)(
                *operands
            )

    return everywhere
