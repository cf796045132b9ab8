"""Functional collectives under torch.compile. The plans need no ranks, and one launch has all the runs."""

import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from compiling import compiled
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from torch_collectives import fake_ranks, plans_of, traced_without_ranks

functional = torch.ops._c10d_functional
RANKS, WIDTH = 8, 4096


def test_collectives_on_four_processes(command, root, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(root / "benchmarks"), prepend=os.pathsep)
    printed = command(sys.executable, Path(__file__).with_name("collective_ranks.py"))
    assert printed.count("all checks passed") == 4


def mlp_fusions(batch, length, between, trains=False):
    """A tensor-parallel MLP, a residual and a norm. `between` is how its input and output lie."""
    with traced_without_ranks(RANKS) as (mesh, traced), torch.set_grad_enabled(trains):
        up, down = (
            torch.nn.Linear(*shape, bias=False, dtype=torch.bfloat16)
            for shape in ([WIDTH, 8 * WIDTH], [8 * WIDTH, WIDTH])
        )
        plan = {"0": ColwiseParallel(input_layouts=between), "2": RowwiseParallel(output_layouts=between)}
        mlp = parallelize_module(torch.nn.Sequential(up, torch.nn.GELU(), down), mesh, plan)
        x = torch.zeros(batch, length, WIDTH, dtype=torch.bfloat16, requires_grad=trains)
        y = compiled(lambda x: torch.rms_norm(x + mlp(x), [WIDTH]), None)(x)
        if trains:
            y.backward(torch.ones_like(y))
    return traced.taken


def kinds(plan):
    return [step.kind for step in plan.steps]


@pytest.mark.parametrize("batch", [1, 4])
def test_matmuls_need_no_copy_of_gathered_rows_and_run_in_chunks(batch):
    fusions = mlp_fusions(batch, 2048 // batch, Shard(1))
    (plan,) = plans_of(fusions)
    packs = ["kernel"] if batch > 1 else []  # the rank's own rows, with the sequence outermost
    assert kinds(plan) == [*packs, "all_gather", "matmul", "kernel", "matmul", "reduce_scatter", "kernel"]
    (chunked,) = plans_of(fusions, peer_memory=True)
    assert kinds(chunked).count("matmul") == 2 * RANKS
    assert set(kinds(chunked)) == {"kernel", "matmul", "copy"}
    assert chunked.exposed_seconds < plan.exposed_seconds / 2


def test_a_weights_gradient_hides_a_reduce_scatter():
    _, backward = plans_of(mlp_fusions(1, 1024, Shard(1), trains=True))
    (scatter,) = [step for step in backward.steps if step.kind == "reduce_scatter"]
    assert scatter.stream == 1 and scatter.exposed_seconds == 0


def test_an_all_reduce_joins_the_kernel_of_the_norm():
    (plan,) = plans_of(mlp_fusions(1, 16, Replicate()), peer_memory=True)
    assert kinds(plan) == ["matmul", "kernel", "matmul", "kernel"]
    assert plan.steps[-1].exchanges > 0
    assert "rsqrt" in [plan.tensors[i].op for i in plan.steps[-1].computes]


def test_collectives_that_are_ready_together_share_a_launch():
    def function(*tensors):
        return [functional.wait_tensor(functional.all_reduce(x.sin(), "sum", name)) * 2 for x in tensors]

    with traced_without_ranks(RANKS) as (mesh, traced):
        name = mesh.get_group().group_name
        compiled(function, None)(*(torch.zeros(64 + i) for i in range(5)))
    (plan,) = plans_of(traced.taken)
    assert traced.pytorchs_collectives == 5
    assert [len(step.parts) for step in plan.steps if step.parts] == [5]


def test_dtensors_all_to_all():
    def function(x):
        return torch.ops._dtensor.shard_dim_alltoall(x.sin(), 0, 1, name).cos()

    with traced_without_ranks(RANKS) as (mesh, traced):
        name = mesh.get_group().group_name
        compiled(function, None)(torch.zeros(4, 64))
    (plan,) = plans_of(traced.taken)
    assert kinds(plan) == ["kernel", "all_to_all", "kernel"]
    assert [n.constant for n in traced.taken[0].outputs[0].shape] == [32, 8]


@pytest.mark.parametrize(("ranks", "reason"), [(1, "one rank"), (2, "neither NCCL")])
def test_groups_that_stay_with_pytorch(report, ranks, reason):
    def function(x):
        return functional.wait_tensor(functional.all_reduce(-x, "sum", name))

    with fake_ranks(ranks):
        name, x = dist.group.WORLD.group_name, torch.ones(4)
        torch.testing.assert_close(compiled(function, report)(x), function(x))
    assert not report.collectives and reason in str(report)


@pytest.mark.parametrize("options", [{"collectives": "nccl"}, {"meeting_timeout": 0}])
def test_bad_options(report, options):
    with pytest.raises(Exception, match=f"{next(iter(options))} must be"):
        compiled(torch.neg, report, **options)(torch.ones(4))
