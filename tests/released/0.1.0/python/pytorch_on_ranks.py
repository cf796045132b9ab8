"""meshfuse.torch under `torchrun --nproc-per-node=2`: each placement, `connect` and `run`."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import meshfuse as mf
from meshfuse.torch import connect, fusion, run

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("d",))
whole = torch.arange(5.0)


@fusion(placements=[[Replicate()], None, [Shard(0)]])
def totals(sums, averages, x, mesh):
    return sums, x * 2, mf.reshard(averages, [mesh["d"]])


sums, averages = (DTensor.from_local(whole, mesh, [Partial(op)]) for op in ("sum", "avg"))
results = totals(sums, averages, distribute_tensor(whole, mesh, [Shard(0)]), mesh)
assert [result.placements for result in results] == [(Replicate(),), (Shard(0),), (Shard(0),)]
for result, factor in zip(results, (2, 2, 1), strict=True):
    assert torch.equal(result.full_tensor(), whole * factor)

f = mf.Fusion()
d = f.mesh({"d": 2})["d"]
f.output("y", f.input("x", mf.DType.F32, [2], shard=[d]), shard=[None])
executor = mf.Executor(f, connect("cpu", group=mesh.get_group()))
assert run(executor, {"x": whole[dist.get_rank()].reshape(1)})["y"].tolist() == [0, 1]
dist.destroy_process_group()
