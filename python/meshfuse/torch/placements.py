"""Between DTensor's placements, one for each mesh axis, and meshfuse's shardings, one for each dim."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import meshfuse as mf


def group_of(mesh: DeviceMesh) -> dist.ProcessGroup:
    """A process group of exactly the mesh's ranks."""
    if mesh.get_coordinate() is None:
        raise mf.Error(f"rank {dist.get_rank()} is not in {mesh}")
    if mesh.size() == dist.get_world_size() and dist.group.WORLD is not None:
        return dist.group.WORLD
    return (mesh if mesh.ndim == 1 else mesh._flatten()).get_group()


def declare_mesh(fusion: mf.Fusion, mesh: DeviceMesh) -> mf.Mesh:
    names = mesh.mesh_dim_names or [f"axis{axis}" for axis in range(mesh.ndim)]
    group = group_of(mesh)
    devices = [dist.get_group_rank(group, rank) for rank in mesh.mesh.flatten().tolist()]
    return fusion.mesh(dict(zip(names, mesh.shape, strict=True)), devices)


@dataclass
class Sharding:
    shard: list[list[mf.MeshAxis]]
    partial: list[mf.MeshAxis]
    averaged: int = 1  # the sum of the pieces is this many times the value


def sharding_of(name: str, placements: Sequence[Placement], mesh: mf.Mesh, rank: int) -> Sharding:
    if len(placements) != len(mesh.axes):
        raise mf.Error(
            f"{name} needs one placement for each of {len(mesh.axes)} mesh axes, and has {placements}"
        )
    sharding = Sharding([[] for _ in range(rank)], [])
    # Backwards, since a strided shard cuts inside the pieces that later axes have made.
    for axis, placement in reversed(list(zip(mesh.axes, placements, strict=True))):
        if isinstance(placement, Shard | _StridedShard):
            if not -rank <= placement.dim < rank:
                raise mf.Error(f"{name} has {rank} dims, so it cannot be placed as {placement!r}")
            cuts = sharding.shard[placement.dim]
            outer = int(placement.split_factor) if isinstance(placement, _StridedShard) else 1
            pieces = [math.prod(cut.size for cut in cuts[:count]) for count in range(len(cuts) + 1)]
            if outer not in pieces:
                raise mf.Error(f"{name}: the split factor of {placement!r} is not made by later mesh axes")
            cuts.insert(pieces.index(outer), axis)
        elif type(placement) is Partial and placement.reduce_op in ("sum", "avg"):
            sharding.partial.append(axis)
            sharding.averaged *= axis.size if placement.reduce_op == "avg" else 1
        elif not isinstance(placement, Replicate):
            raise mf.Error(
                f"{name} is placed as {placement!r}; meshfuse takes shards, replicas, sums and averages"
            )
    return sharding


def nearest_placements(placement: mf.Placement, axes: int) -> tuple[Placement, ...]:
    """Shards the same dims on the same axes as `placement`, in DTensor's order and without cycles."""
    dims = {cut.axis: dim for dim, cuts in enumerate(placement.dims) for cut in cuts}
    return tuple(Shard(dims[axis]) if axis in dims else Replicate() for axis in range(axes))
