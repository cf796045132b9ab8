# torchrun --nproc-per-node=2 norm.py
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import meshfuse as mf
from meshfuse.torch import fusion


@fusion(placements=[[Shard(0)]])
def norm(x, weight, eps):
    return mf.rms_norm(x, weight, eps)


mesh = init_device_mesh("cuda" if torch.cuda.is_available() else "cpu", (2,))
x = distribute_tensor(torch.randn(5, 9), mesh, [Shard(1)])
weight = distribute_tensor(torch.randn(9), mesh, [Shard(0)])

y = norm(x, weight, 1e-5)
assert y.placements == (Shard(0),)
torch.testing.assert_close(y.full_tensor(), torch.rms_norm(x.full_tensor(), [9], weight.full_tensor(), 1e-5))
dist.destroy_process_group()
