"""Between DTensor's placements, one for each mesh axis, and meshfuse's shardings, one for each dim."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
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
    """How to declare a DTensor to a fusion."""

    shape: list[mf.Size | int]  # a dim that is folded takes two entries, here and in `shard`
    shard: list[list[mf.MeshAxis | mf.Shard]]
    partial: list[mf.MeshAxis]
    averaged: int = 1  # the sum of the pieces is this many times the value
    folded: dict[int, int] = field(default_factory=dict)  # for each such dim, the rows that a device has

    def fold(self, piece: torch.Tensor) -> torch.Tensor:
        """A view of a DTensor's piece, with the dims that the fusion knows."""
        for dim, rows in reversed(self.folded.items()):
            piece = piece.unflatten(dim, (rows, piece.shape[dim] // rows))
        return piece

    def unfold(self, piece: torch.Tensor) -> torch.Tensor:
        for dim in self.folded:
            piece = piece.flatten(dim, dim + 1)
        return piece


@dataclass(frozen=True)
class _Cut:
    """Splits a device's part of a dim into `runs` equal runs, and shares each among the axis's devices."""

    axis: int
    devices: int
    runs: int


def _cuts_by_dim(placements: Sequence[Placement], mesh_shape: Sequence[int]) -> dict[int, list[_Cut]]:
    cuts: dict[int, list[_Cut]] = {}
    for axis, (placement, devices) in enumerate(zip(placements, mesh_shape, strict=False)):
        if isinstance(placement, Shard | _StridedShard):
            runs = int(placement.split_factor) if isinstance(placement, _StridedShard) else 1
            cuts.setdefault(placement.dim, []).append(_Cut(axis, devices, runs))
    return cuts


def _as_nested_blocks(cuts: Sequence[_Cut]) -> list[_Cut] | None:
    """The cuts from the outermost in, if their runs are the pieces that later axes make, as in FSDP."""
    nested: list[_Cut] = []
    for cut in reversed(cuts):
        pieces = [math.prod(outer.devices for outer in nested[:count]) for count in range(len(nested) + 1)]
        if cut.runs not in pieces:
            return None
        nested.insert(pieces.index(cut.runs), cut)
    return nested


def needs_constant_shape(placements: Sequence[Placement], mesh: DeviceMesh) -> bool:
    """True for the strided shard that a view makes, whose blocks have a length that follows the shape."""
    return any(_as_nested_blocks(cuts) is None for cuts in _cuts_by_dim(placements, mesh.shape).values())


def _even_blocks(cuts: Sequence[_Cut], extent: int) -> list[int]:
    """The length of the blocks that each cut deals out, up to the first cut that leaves a remainder."""
    blocks = []
    for cut in cuts:
        if extent % (cut.runs * cut.devices) != 0:
            break
        blocks.append(extent // (cut.runs * cut.devices))
        extent //= cut.devices
    return blocks


def _add_strided_dim(
    sharding: Sharding, name: str, dim: int, extent: int, cuts: list[_Cut], mesh: mf.Mesh
) -> None:
    """Adds a dim that a view has merged from several, of which a later one was sharded.

    Take [3, 4] with its columns on 2 devices, viewed as [12]. Each of 3 runs gives a device 2 elements, which
    is `cyclic(axis, 2)`. With 5 columns the devices take 3 and 2 of each run, and no cycle does that. The dim
    is then folded back into [3, 5], with the uneven cut on the columns and any others on the rows.
    """
    uneven = None
    blocks = _even_blocks(cuts, extent)
    if len(blocks) < len(cuts):
        uneven = cuts[len(blocks)]
        columns, spare = divmod(extent // math.prod(cut.devices for cut in cuts[: len(blocks)]), uneven.runs)
        cuts = [cut for cut in cuts if cut is not uneven]
        extent //= max(columns, 1)
        blocks = _even_blocks(cuts, extent)
        if spare != 0 or len(blocks) < len(cuts):
            raise mf.Error(f"{name} has a strided shard whose split factor does not cut dim {dim} evenly")
    sharding.shape.append(extent)
    sharding.shard.append(
        [
            mesh.axes[cut.axis] if cut.runs == 1 else mf.cyclic(mesh.axes[cut.axis], block)
            for cut, block in zip(cuts, blocks, strict=True)
        ]
    )
    if uneven is not None:
        sharding.shape.append(columns)
        sharding.shard.append([mesh.axes[uneven.axis]])
        sharding.folded[dim] = extent // math.prod(cut.devices for cut in cuts)


def sharding_of(
    name: str, placements: Sequence[Placement], mesh: mf.Mesh, shape: Sequence[mf.Size | int]
) -> Sharding:
    if len(placements) != len(mesh.axes):
        raise mf.Error(
            f"{name} needs one placement for each of {len(mesh.axes)} mesh axes, and has {placements}"
        )
    rank = len(shape)
    sharding = Sharding([], [], [])
    for axis, placement in zip(mesh.axes, placements, strict=True):
        if isinstance(placement, Shard | _StridedShard):
            if not -rank <= placement.dim < rank:
                raise mf.Error(f"{name} has {rank} dims, so it cannot be placed as {placement!r}")
        elif type(placement) is Partial and placement.reduce_op in ("sum", "avg"):
            sharding.partial.append(axis)
            sharding.averaged *= axis.size if placement.reduce_op == "avg" else 1
        elif not isinstance(placement, Replicate):
            raise mf.Error(
                f"{name} is placed as {placement!r}; meshfuse takes shards, replicas, sums and averages"
            )

    by_dim = _cuts_by_dim(placements, [axis.size for axis in mesh.axes])
    for dim, extent in enumerate(shape):
        cuts = sorted(by_dim.get(dim, []) + by_dim.get(dim - rank, []), key=lambda cut: cut.axis)
        constant = extent.constant if isinstance(extent, mf.Size) else extent
        nested = cuts if constant == 0 else _as_nested_blocks(cuts)
        if nested is not None:
            sharding.shape.append(extent)
            sharding.shard.append([mesh.axes[cut.axis] for cut in nested])
        elif constant is None or any(cut.runs < 1 for cut in cuts):
            raise mf.Error(f"{name} has a strided shard, which needs a constant extent and a positive factor")
        else:
            _add_strided_dim(sharding, name, dim, constant, cuts, mesh)
    return sharding


def nearest_placements(placement: mf.Placement, axes: int) -> tuple[Placement, ...]:
    """Shards the same dims on the same axes as `placement`, in DTensor's order and without cycles."""
    dims = {cut.axis: dim for dim, cuts in enumerate(placement.dims) for cut in cuts}
    return tuple(Shard(dims[axis]) if axis in dims else Replicate() for axis in range(axes))
