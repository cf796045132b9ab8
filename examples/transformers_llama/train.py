"""Trains a tiny Llama on a 2x2 mesh, and checks each step's loss and gradients against eager on one device.

torchrun --nproc-per-node=4 examples/transformers_llama/train.py
"""

import copy

import llama
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from meshfuse.torch import distribute

STEPS = 3


def main() -> None:
    mesh = init_device_mesh(
        "cuda" if torch.cuda.device_count() >= 4 else "cpu", (2, 2), mesh_dim_names=("dp", "tp")
    )
    torch.manual_seed(0)
    whole = llama.build("tiny").to(mesh.device_type)
    tokens = torch.randint(llama.SIZES["tiny"][0], (4, 64)).to(mesh.device_type)

    model = copy.deepcopy(whole)
    llama.shard_parameters(model, mesh, fsdp=True)
    model = distribute(model)
    batch = llama.shard_batch(tokens, mesh)

    optimizers = [torch.optim.AdamW(x.parameters(), lr=1e-2, eps=1e-4) for x in (model, whole)]
    for step in range(STEPS):
        loss, expected = model(batch, labels=batch).loss, whole(tokens, labels=tokens).loss
        loss.backward()
        expected.backward()

        torch.testing.assert_close(loss.full_tensor(), expected)
        error = 0.0
        for ours, eagers in zip(model.parameters(), whole.parameters(), strict=True):
            assert ours.grad.placements == ours.placements
            error = max(error, float((ours.grad.full_tensor() - eagers.grad).norm() / eagers.grad.norm()))
        assert error < 1e-4, error
        if dist.get_rank() == 0:
            losses = f"loss {loss.item():.6f}, eager {expected.item():.6f}"
            print(f"step {step}: {losses}, worst gradient off by {error:.1e}")
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
