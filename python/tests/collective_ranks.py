"""What each of 4 processes runs for test_collectives_on_four_processes. They fork after the imports."""

import copy
import os
import socket
import sys
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.multiprocessing
from compiling import compiled
from test_unusual_tensors import Boxed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint

import meshfuse as mf
from meshfuse.torch import Report, connect
from parallel_llama import Llama, Shape, parallelize

RANKS = 4
TINY = Shape(layers=1, width=16, head_width=4, key_heads=2, hidden_width=32, vocabulary=24)

functional = torch.ops._c10d_functional
wait = functional.wait_tensor


def all_reduce(x, group, op="sum"):
    return wait(functional.all_reduce(x, op, group.group_name))


def own_values(*shape):
    """They differ by rank, and their sums are exact in any order."""
    generator = torch.Generator().manual_seed(dist.get_rank())
    return torch.randint(-8, 8, shape, generator=generator).float()


def started_by_pytorch(call):
    """The call's result, and the collectives that PyTorch's dispatcher saw in it."""
    call()  # which may trace collectives
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = call()
    names = [event.name for event in profile.events()]
    return result, [name for name in names if name.startswith("_c10d_functional") and "wait" not in name]


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def step(model, tokens):
    """The loss and the gradients."""
    loss = model(tokens, tokens.roll(1))
    loss.backward()
    return [whole(x) for x in (loss, *(parameter.grad for parameter in model.parameters()))]


def llama_with_tensor_and_sequence_parallelism(grid):
    torch.manual_seed(0)
    plain, tokens, report = Llama(TINY), torch.randint(24, (2, 4)), Report()
    parallel = copy.deepcopy(plain)
    parallelize(parallel, grid["tp"])
    fast, expected = compiled(parallel, report), step(plain, tokens)
    with loss_parallel():
        torch.testing.assert_close(step(fast, tokens), expected)
        assert not started_by_pytorch(lambda: fast(tokens, tokens.roll(1)).backward())[1]
    # Each pass has two of each in the block, and one of each around it. The loss has the three others.
    assert report.collectives == {"all_gather": 6, "reduce_scatter": 6, "all_reduce": 3}, str(report)
    assert not report.collectives_left and not report.handed_back, str(report)
    assert [fusion.world_size for fusion in report.fusions] == [2, 2]


def llama_under_fsdp(grid):
    def sharded(report=None):
        torch.manual_seed(0)
        model = Llama(TINY)
        parallelize(model, grid["tp"])
        # With any backend, PyTorch 2.16 gives no gradient to an argument that has not been waited for.
        model.embedding.register_forward_hook(lambda module, tokens, arriving: arriving.clone())
        for block in model.blocks:
            if report is not None:
                block.compile(backend="meshfuse", fullgraph=True, options={"report": report})
            fully_shard(block, mesh=grid["dp"])
        return fully_shard(model, mesh=grid["dp"])

    torch.manual_seed(grid["dp"].get_local_rank())
    tokens, report = torch.randint(24, (2, 4)), Report()
    with loss_parallel():
        torch.testing.assert_close(step(sharded(report), tokens), step(sharded(), tokens))
    assert report.collectives == {"all_gather": 4, "reduce_scatter": 4}, str(report)
    assert not report.collectives_left and not report.handed_back, str(report)


def checkpointed_mlp_of_any_length(grid):
    torch.manual_seed(0)
    mlp, report = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4)), Report()
    plan = {"0": ColwiseParallel(input_layouts=Shard(1)), "2": RowwiseParallel(output_layouts=Shard(1))}
    parallelize_module(mlp, grid["tp"], plan)

    def function(x):
        return x + checkpoint(mlp, x, use_reentrant=False)

    fast = compiled(function, report)
    for length in (3, 5):
        x = own_values(2, length, 4).requires_grad_()
        torch._dynamo.mark_dynamic(x, 1)
        results = [
            (y, *torch.autograd.grad(y, [x, *mlp.parameters()], y.detach())) for y in (fast(x), function(x))
        ]
        torch.testing.assert_close(*([whole(x) for x in result] for result in results), rtol=1e-5, atol=1e-4)
    assert report.collectives.total() >= 4 and len(report.fusions) == 2, str(report)
    assert not report.collectives_left and not report.handed_back, str(report)


def each_collective(world):
    name = world.group_name

    def function(x, y):
        gathered = funcol.all_gather_into_tensor_coalesced([x, y], world)  # which has its own way to wait
        scattered = functional.reduce_scatter_tensor_coalesced([x, y], "avg", RANKS, name)
        summed = functional.all_reduce_coalesced([x.long(), y.long()], "sum", name)
        return (
            *(whole + 1 for whole in gathered),
            *(wait(started) for started in (*scattered, *summed)),
            all_reduce(x, world, "max"),
            all_reduce(x.sum(), world, "min"),
            all_reduce(y.repeat(2**13 + 1), world, "min"),  # too large to gather
            wait(functional.reduce_scatter_tensor(y, "max", RANKS, name)),
            wait(functional.all_to_all_single(y, [2] * RANKS, [2] * RANKS, name)),
            all_reduce(x, world, "product"),
        )

    report, arguments = Report(), (own_values(4, 3), own_values(8))
    torch.testing.assert_close(
        compiled(function, report)(*arguments), function(*arguments), check_stride=True
    )
    assert report.collectives["all_gather"] == 2 and report.collectives["reduce_scatter"] == 3, str(report)
    assert report.collectives["all_reduce"] == 5 and report.collectives["all_to_all"] == 1, str(report)
    assert [count for reason, count in report.collectives_left.items() if "reduces by" in reason] == [1]
    assert not report.handed_back


def ops_mean_the_same_in_a_fusion_and_when_handed_back(world):
    ops, group = torch.ops.meshfuse, (RANKS, world.group_name)
    x = own_values(4, 8)
    pieces = wait(functional.all_gather_into_tensor(x, *group)).chunk(RANKS)
    gathered, columns = torch.cat(pieces, 1), slice(2 * world.rank(), 2 * world.rank() + 2)
    swapped = torch.cat(pieces)[:, columns]
    torch.testing.assert_close(ops.all_gather(x, 1, *group), gathered)
    torch.testing.assert_close(ops.reduce_scatter(x, "sum", 1, *group), sum(pieces)[:, columns])
    torch.testing.assert_close(ops.all_reduce(x, "sum", *group), sum(pieces))
    torch.testing.assert_close(ops.all_to_all(x, 0, 1, *group), swapped)
    torch.testing.assert_close(ops.own_chunk(x, 1, *group), x[:, columns])
    fast = compiled(lambda x: torch.ops._dtensor.shard_dim_alltoall(x, 0, 1, group[1]), report := Report())
    torch.testing.assert_close(fast(x), swapped)
    assert report.collectives == {"all_to_all": 1} and not report.handed_back


def chunks_and_numbers_of_each_rank(line):
    def function(x, same):
        columns = x.sin().redistribute(line, [Shard(1)])  # an all-to-all; over gloo a gather and a chunk
        return columns.to_local() + dist.get_rank(), same.redistribute(line, [Shard(0)]).to_local() * 2

    report = Report()
    x = DTensor.from_local(own_values(2, 8), line, [Shard(0)])
    same = distribute_tensor(torch.arange(8.0), line, [Replicate()])
    torch.testing.assert_close(compiled(function, report)(x, same), function(x, same))
    assert report.collectives and not report.collectives_left and not report.handed_back, str(report)


def through_peer_memory(world):
    def function(x, residual):
        return torch.rms_norm(all_reduce(x, world) + residual, [32])

    report, arguments = Report(), (own_values(3, 32), own_values(3, 32) / 4)
    torch.testing.assert_close(compiled(function, report, peer_memory=True)(*arguments), function(*arguments))
    (step,) = mf.Planner(report.fusions[0], peer_memory=True).describe().steps
    assert step.exchanges == 1 and not report.handed_back


def ranks_that_differ(grid):
    pair, other = grid["tp"].get_group(), grid["dp"].get_group()
    second = grid["tp"].get_local_rank()

    def check(function, x, reason, taken=0, **options):
        report = Report()
        torch.testing.assert_close(compiled(function, report, **options)(x), function(x))
        assert report.collectives.total() == taken and reason in "".join(report.collectives_left), str(report)

    x = own_values(4)
    check(lambda x: all_reduce(x.abs() if second else -x, pair), x, "different ops")
    check(lambda x: all_reduce(x.sum(), pair), own_values(4 + second), "different shapes")
    check(
        lambda x: all_reduce(x.sum(), pair), own_values(4 + second), "different dynamic sizes", dynamic=True
    )
    check(lambda x: all_reduce(x.view(2, 2).sum(second), pair), x, "fusions differ")
    check(lambda x: all_reduce(all_reduce(all_reduce(x, pair), other), pair), x, "another group", taken=2)
    check(lambda x: all_reduce(-x, pair), x, '"pytorch"', collectives="pytorch")
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(lambda x: all_reduce(x[x > 0].sum(), pair), x, "depends on data")

    report = Report()
    started = compiled(lambda x: functional.all_reduce(-x, "sum", pair.group_name), report)(x)
    torch.testing.assert_close(wait(started), all_reduce(-x, pair))
    assert list(report.collectives_left) == ["the graph does not wait for it"]


def a_rank_that_recompiles_alone(grid):
    pair, second = grid["tp"].get_group(), grid["tp"].get_local_rank()

    def function(x, negates):
        return all_reduce(-x if negates else x.abs(), pair)

    report, x = Report(), own_values(4)
    fast = compiled(function, report)
    for negates, is_taken in [(False, True), (second == 1, False), (False, True), (True, True)]:
        result, in_pytorch = started_by_pytorch(lambda negates=negates: fast(x, negates))
        torch.testing.assert_close(result, function(x, negates))
        assert is_taken == (not in_pytorch)


def dynamic_sizes_in_lockstep(grid):
    pair = grid["tp"].get_group()

    def function(x):
        return wait(functional.all_gather_into_tensor(x * 2, 2, pair.group_name)).sum(1)

    def meetings():
        return pair.get_group_store().add("meshfuse/arrivals", 0) // 2

    report = Report()
    fast = compiled(function, report, dynamic=True, collectives="lockstep")
    for rows, new_meetings in [(5, 3), (5, 0), (7, 1), (5, 0)]:
        x, before = own_values(rows, 3), meetings()
        expected = function(x)  # and no rank starts to meet before the other has counted
        torch.testing.assert_close(fast(x), expected)
        assert meetings() - before == new_meetings
    assert report.collectives == {"all_gather": 1} and not report.handed_back


def sum_without_guards(group, report=None, **options):
    """Twice the sum over the group. As for a gradient, nothing recompiles for an unusual tensor."""
    x = torch.ones(4)
    graph = torch.fx.symbolic_trace(lambda x: (all_reduce(x * 2, group),))
    backend = torch._dynamo.lookup_backend("meshfuse")
    return backend(graph, [x], options={"report": report, **options})


def a_rank_with_an_argument_that_kernels_cannot_read(grid):
    pair, second = grid["tp"].get_group(), grid["tp"].get_local_rank()
    fast = sum_without_guards(pair, report := Report())
    for boxed_on in (None, 1, None):
        (total,) = fast(Boxed(torch.ones(4)) if second == boxed_on else torch.ones(4))
        assert total.tolist() == [4] * 4
    assert report.collectives == {"all_reduce": 1}, str(report)
    assert "an argument of rank 1 is a Boxed" in "".join(report.collectives_left), str(report)


def an_integer_past_64_bits_sends_all_to_pytorch(world):
    report = Report()
    fast = torch.compile(
        lambda x, n: all_reduce(x * (n % 7), world),
        backend="meshfuse",
        options={"report": report},
        dynamic=True,
    )
    for n in (10, 2**70, 10):
        assert fast(torch.ones(4), n).tolist() == [RANKS * (n % 7)] * 4
    assert "is an integer past 64 bits" in "".join(report.collectives_left), str(report)


def a_rank_that_cannot_run_a_fusion_in_lockstep(world):
    """No meeting tells the others, so the call fails on all, and takes its group along."""
    for peer_memory in (False, True):
        fast = sum_without_guards(dist.new_group(), collectives="lockstep", peer_memory=peer_memory)
        fast(torch.ones(4))
        dist.barrier()
        with pytest.raises(
            mf.Error, match=r"^.*rank 1 cannot run a fusion that has collectives.* is a Boxed"
        ):
            fast(Boxed(torch.ones(4)) if world.rank() == 1 else torch.ones(4))
        dist.barrier()


def a_rank_that_stalls_is_named(world):
    group = dist.new_group()
    dist.barrier()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MESHFUSE_TIMEOUT", "6")
        communicator = connect("cpu", group)
    if world.rank() != 2:
        with pytest.raises(
            mf.Error, match=r"^rank ., the roll call: .*timed out after 6 s waiting for rank 2"
        ):
            communicator.all_gather_host(b"", "the roll call")
    dist.barrier()


def a_rank_that_stalls_between_calls_is_named(world):
    """The second time the store is silent too, as if that rank served it."""
    silent_store = SimpleNamespace(compare_set=lambda *arguments: time.sleep(600))
    for peer_memory, is_silent in ((True, False), (False, True)):
        group = dist.new_group()
        fast = sum_without_guards(group, collectives="lockstep", peer_memory=peer_memory)
        dist.barrier()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MESHFUSE_TIMEOUT", "8")
            connect("cpu", group)
            fast(torch.ones(4))
            dist.barrier()
            if is_silent:
                patch.setattr(dist.distributed_c10d, "_get_process_group_store", lambda group: silent_store)
            if world.rank() != 2:
                with pytest.raises(mf.Error, match=r"step \d.*(waiting for [a-z, \d]*2|gloo has lost rank)"):
                    fast(torch.ones(4))
        dist.barrier()


def a_rank_that_runs_eager_or_is_late(grid):
    """It ends the meetings of both groups, so it comes last."""
    x = own_values(4)
    for axis, is_late in [("tp", False), ("dp", True)]:
        group, report = grid[axis].get_group(), Report()

        def function(x, group=group):
            return all_reduce(x.abs(), group)

        fast = compiled(function, report, meeting_timeout=0.2)
        if group.rank() == 1 and not is_late:
            results = [function(x), function(x)]
        else:
            while group.rank() == 1 and not has_been_called_off(group):
                time.sleep(0.05)
            with pytest.warns(UserWarning, match="did not come"):
                results = [fast(x), fast(x)]
            assert not report.collectives and "did not come" in "".join(report.collectives_left)
        torch.testing.assert_close(results, [function(x)] * 2)


def has_been_called_off(group):
    store = group.get_group_store()
    return store.check([f"meshfuse/outcome {store.add('meshfuse/arrivals', 0) // 2}"])


def run_rank(rank, listener):
    host, port = listener.getsockname()
    store = dist.TCPStore(host, port, RANKS, rank == 0, master_listen_fd=None if rank else listener.detach())
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(minutes=5))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    cases = {
        each_collective: dist.group.WORLD,
        ops_mean_the_same_in_a_fusion_and_when_handed_back: dist.group.WORLD,
        chunks_and_numbers_of_each_rank: init_device_mesh("cpu", (RANKS,)),
        through_peer_memory: dist.group.WORLD,
        ranks_that_differ: grid,
        a_rank_that_recompiles_alone: grid,
        dynamic_sizes_in_lockstep: grid,
        a_rank_with_an_argument_that_kernels_cannot_read: grid,
        an_integer_past_64_bits_sends_all_to_pytorch: dist.group.WORLD,
        a_rank_that_cannot_run_a_fusion_in_lockstep: dist.group.WORLD,
        a_rank_that_stalls_is_named: dist.group.WORLD,
        a_rank_that_stalls_between_calls_is_named: dist.group.WORLD,
        llama_with_tensor_and_sequence_parallelism: grid,
        llama_under_fsdp: grid,
        checkpointed_mlp_of_any_length: grid,
        a_rank_that_runs_eager_or_is_late: grid,
    }
    for case, ranks in cases.items():
        if len(sys.argv) == 1 or case.__name__ in sys.argv:
            torch.compiler.reset()
            case(ranks)
            dist.barrier()
            os.write(1, f"{case.__name__} passed\n".encode())
    dist.destroy_process_group()
    os.write(1, b"all checks passed\n")


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as server:
        torch.multiprocessing.start_processes(run_rank, (server,), RANKS, start_method="fork")
