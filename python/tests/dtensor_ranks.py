"""What each of 4 processes runs for test_dtensors_on_four_processes. No extent divides evenly."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed._functional_collectives import AsyncCollectiveTensor, all_reduce
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import meshfuse as mf
from meshfuse.torch import Report, distribute, fusion, rand


def spread(whole, mesh, *placements):
    return distribute_tensor(whole, mesh, placements, src_data_rank=None)


def check(result, whole, *placements):
    """Compares this rank's piece with the one that DTensor would cut."""
    assert result.shape == whole.shape
    assert not placements or result.placements == placements
    torch.testing.assert_close(
        result.to_local(), spread(whole, result.device_mesh, *result.placements).to_local()
    )


def norm_over_a_sharded_dim(grid):
    norm = fusion(dynamic=True)(lambda x, w, eps: mf.rms_norm(x, w, eps))
    executors = set()
    for rows, width in [(5, 7), (3, 9)]:
        x, w = torch.randn(rows, width), torch.randn(width)
        arguments = spread(x, grid, Shard(0), Shard(1)), spread(w, grid, Replicate(), Shard(0)), 1e-5
        check(norm(*arguments), F.rms_norm(x, [width], w, 1e-5), Shard(0), Shard(1))
        executors.add(norm.executor(*arguments))
    assert len(executors) == 1


def norm_through_peer_memory(line):
    norm = fusion(peer_memory=True)(lambda x, w: mf.rms_norm(x, w, 1e-5))
    x, w = torch.randn(5, 67), torch.randn(67)
    arguments = spread(x, line, Shard(1)), spread(w, line, Shard(0))
    check(norm(*arguments), F.rms_norm(x, [67], w, 1e-5), Shard(1))
    executor = norm.executor(*arguments)
    assert [step.kind for step in executor.planner.describe().steps] == ["kernel"]
    assert executor.peer_memory_fallback is None


def resharding_with_an_empty_shard(line):
    x = torch.randn(5, 6)  # 2, 2, 1 and 0 rows; 2, 2, 2 and 0 columns
    y = fusion(placements=[[Shard(1)]])(lambda x: x + 1)(spread(x, line, Shard(0)))
    check(y, x + 1, Shard(1))
    torch.testing.assert_close(y.full_tensor(), x + 1)


def two_axes_on_one_dim(grid):
    x = torch.randn(7, 3)
    inner_first = _StridedShard(0, split_factor=2), Shard(0)
    y = fusion(placements=[inner_first])(lambda x: -x)(spread(x, grid, Shard(0), Shard(0)))
    dp, tp = grid.get_coordinate()
    torch.testing.assert_close(y.to_local(), -x.chunk(2)[tp].chunk(2)[dp])  # as FSDP cuts what TP has cut
    check(fusion(lambda x: -x)(y), x)


def partial_sums_in_and_out(line):
    x, w = torch.randn(3, 10), torch.randn(10, 5)
    matmul = fusion(placements=[[Partial()]])(lambda a, b: a @ b)
    product = matmul(spread(x, line, Shard(1)), spread(w, line, Shard(0)))
    assert product.placements == (Partial(),)
    torch.testing.assert_close(product.full_tensor(), x @ w)

    mean = DTensor.from_local(torch.full((3, 5), float(dist.get_rank())), line, [Partial("avg")])
    y, total = fusion(placements=[[Shard(0)], None])(lambda a, b: (a + b, mf.sum(b)))(product, mean)
    check(y, x @ w + 1.5, Shard(0))
    check(total, torch.tensor(22.5), Replicate())


def slices_and_permutations_of_the_world(grid):
    @fusion
    def whole_softmax(x, mesh):
        return mf.softmax(mf.reshard(x, [None], mesh=mesh), 0)

    x = torch.randn(5) + grid.get_coordinate()[1]  # each slice has its own data
    check(whole_softmax(spread(x, grid["dp"], Shard(0)), grid["dp"]), x.softmax(0))

    transposed = DeviceMesh("cpu", [[0, 2], [1, 3]])
    y = torch.randn(5, 3)
    moved = fusion(placements=[[Shard(1), Shard(0)]])(lambda y: y)(
        spread(y, transposed, Shard(0), Replicate())
    )
    check(moved, y, Shard(1), Shard(0))


def update_in_place(grid):
    w, grad = torch.randn(7, 3), torch.randn(7, 3)
    held = spread(w.clone(), grid, Shard(0), Shard(0))
    step = fusion(into=["w"])(lambda w, grad, rate: w - rate * grad)
    assert step(held, spread(grad, grid, Shard(1), Replicate()), 0.5) is held
    check(held, w - 0.5 * grad)
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    compiled(held, spread(grad, grid, Shard(1), Replicate()), 0.5)
    check(held, w - grad)


def update_an_average_in_place(line):
    def average():
        return DTensor.from_local(torch.full((3,), float(dist.get_rank())), line, [Partial("avg")])

    for placements in [(), [[Partial("avg")]]]:
        held = average()
        assert fusion(into=["a"], placements=placements)(lambda a: a * a + 1)(held) is held
        assert held.placements == (Partial("avg"),) and held.full_tensor().tolist() == [3.25] * 3
    with pytest.raises(mf.Error, match="must have its placements"):
        fusion(into=["a"], placements=[[Partial()]])(lambda a: a + 1)(average())


def strided_shards_that_views_make(grid, line):
    """DTensor's own `view` makes these in recent releases. They are spelled out so as to run in all."""

    def strided(runs):
        return _StridedShard(0, split_factor=runs)

    cases = [
        (line, (3, 8), [Shard(1)], [strided(3)]),
        (line, (3, 5), [Shard(1)], [strided(3)]),  # 2, 2, 1 and 0 of each run
        (grid, (4, 6), [Shard(0), Shard(1)], [Shard(0), strided(2)]),
        (grid, (6, 5), [Shard(1), Shard(0)], [strided(6), Shard(0)]),
        (grid, (3, 2, 5), [Shard(1), Shard(2)], [strided(3), strided(3)]),
    ]
    double = fusion(dynamic=True)(lambda x: x * 2)
    for mesh, shape, before, after in cases:
        whole = torch.randn(*shape, 3)
        flat = whole.flatten(0, -2)
        piece = spread(whole, mesh, *before).to_local().flatten(0, -2)
        x = DTensor.from_local(piece.clone(), mesh, after, shape=flat.shape, stride=flat.stride())
        check(double(x), flat * 2)
        if shape == (3, 5):  # which is folded
            leaf = x.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(double(leaf), leaf, spread(flat, mesh, Replicate()))
            assert gradient.placements == tuple(after) and torch.equal(gradient.to_local(), piece * 2)
        if torch.__version__ >= "2.16":
            viewed = spread(whole, mesh, *before).view(flat.shape)
            assert viewed.placements == tuple(after)
            check(double(viewed), flat * 2)

        back = fusion(placements=[after], dynamic=True)(lambda x: -x)(
            spread(flat, mesh, *[Replicate()] * mesh.ndim)
        )
        assert back.placements == tuple(after) and torch.equal(back.to_local(), -piece)
        assert fusion(into=["x"])(lambda x: x + 1)(x) is x
        assert torch.equal(x.to_local(), piece + 1)

    even = spread(torch.ones(24), line, strided(3))
    steps = fusion(into=["x"])(lambda x: x + 1).executor(even).planner.describe().steps
    assert [step.kind for step in steps] == ["kernel"]
    with pytest.raises(mf.Error, match="split factor does not cut dim 0 evenly"):
        fusion(placements=[[strided(3)]])(lambda x: x)(spread(torch.ones(8), line, Shard(0)))


def pieces_that_are_still_arriving(line):
    x = torch.randn(8, 3)
    gathered = spread(x, line, Shard(0)).redistribute(placements=[Replicate()], async_op=True)
    assert isinstance(gathered._local_tensor, AsyncCollectiveTensor)
    fusion(into=["x"])(lambda x: x + 1)(gathered)
    check(gathered, x + 1)

    fast = torch.compile(lambda x: x * 2, backend="meshfuse", fullgraph=True)
    for value in (torch.full((3,), 4.0), all_reduce(torch.ones(3), "sum", line)):
        assert fast(value).tolist() == [8] * 3


def gradients_lie_as_their_inputs(grid):
    @fusion(placements=[[Shard(0), Partial()]])
    def project(x, weights, scale, mesh, dtype):
        return mf.linear(mf.cast(mf.sin(x), dtype) * scale, weights[0], None)

    def loss(x, w, scale):
        return project(x, [w], scale, grid, mf.DType.F32).full_tensor().square().sum()

    wholes = [torch.randn(shape, requires_grad=True) for shape in [(5, 7), (3, 7), ()]]
    x, w, scale = wholes
    expected = torch.autograd.grad(F.linear(x.sin() * scale, w).square().sum(), wholes)
    placed = [(Shard(0), Replicate()), (Shard(0), Shard(1))]
    inputs = [*(spread(x, grid, *how) for x, how in zip(wholes, placed, strict=False)), scale]
    takes_a_mesh = torch.__version__ >= "2.16"  # an older Dynamo breaks its graph at one
    for function in (loss, torch.compile(loss, backend="meshfuse", fullgraph=takes_a_mesh)):
        of_x, of_w, of_scale = torch.autograd.grad(function(*inputs), inputs)
        check(of_x, expected[0], *placed[0])
        check(of_w, expected[1], *placed[1])
        torch.testing.assert_close(of_scale, expected[2])

    stale = loss(*inputs)
    with torch.no_grad():
        inputs[1].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def ranks_agree_on_random_numbers(line):
    noisy = fusion(lambda x: x * rand(x.shape))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        expected = noisy(torch.ones(5))
        torch.manual_seed(dist.get_rank())
        x = DTensor.from_local(torch.ones(5), line, [Partial("avg")]).requires_grad_()
        y = noisy(x)
    check(y, expected)
    check(torch.autograd.grad(y.sum(), x)[0], expected, Replicate())


def a_plain_model_with_uneven_shards(grid):
    """Its first weight is tied and sharded, its bias is a plain tensor, and it has dropout."""
    whole = torch.nn.Sequential(
        torch.nn.Embedding(7, 5, padding_idx=2), torch.nn.Dropout(), torch.nn.Linear(5, 7)
    )
    model = copy.deepcopy(whole)
    model[0].weight = model[2].weight = torch.nn.Parameter(spread(whole[0].weight, grid, Shard(1), Shard(0)))
    whole[2].weight = whole[0].weight
    tokens = torch.tensor([2, 6, 0])

    def loss_and_gradients(module, tokens, wrap):
        torch.manual_seed(1)
        loss = wrap(lambda tokens: F.cross_entropy(module(tokens), tokens))(tokens)
        return loss.detach(), *torch.autograd.grad(loss, list(module.parameters()))

    # Eager's dropout draws other numbers, so the reference for that is the same call on one device.
    for training, reference in [(False, lambda function: function), (True, distribute)]:
        expected = loss_and_gradients(whole.train(training), tokens, reference)
        batch = spread(tokens, grid, Shard(0), Replicate())
        loss, of_weight, of_bias = loss_and_gradients(model.train(training), batch, distribute)
        check(loss, expected[0], Replicate(), Replicate())
        check(of_weight, expected[1], Shard(1), Shard(0))
        torch.testing.assert_close(of_bias, expected[2])

    with torch.no_grad():
        logits = distribute(model.eval(), placements=[[Replicate(), Shard(0)]])(tokens)
        check(logits, whole.eval()(tokens), Replicate(), Shard(0))


def refusals(grid, line):
    add = fusion(lambda a, b: a + b)
    x = spread(torch.ones(4), line, Shard(0))
    with pytest.raises(mf.Error, match="'b' must be a DTensor"):
        add(x, torch.ones(4))
    with pytest.raises(mf.Error, match="one mesh"):
        add(x, spread(torch.ones(4), grid, Shard(0), Replicate()))
    with pytest.raises(mf.Error, match=r"'b' is placed as Partial\(max\)"):
        add(x, DTensor.from_local(torch.ones(4), line, [Partial("max")]))


def torch_compile_leaves_uneven_shards_to_pytorch(line):
    def function(x):
        return x.sin().redistribute(placements=[Replicate()]) * 2

    report = Report()
    x = torch.randn(7, 3)
    fast = torch.compile(function, backend="meshfuse", fullgraph=True, options={"report": report})
    check(fast(spread(x, line, Shard(0))), x.sin() * 2)
    assert report.fused["aten.sin.default"] == 1
    assert report.collectives_left and not report.collectives


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    line = init_device_mesh("cpu", (4,))
    norm_over_a_sharded_dim(grid)
    norm_through_peer_memory(line)
    resharding_with_an_empty_shard(line)
    two_axes_on_one_dim(grid)
    partial_sums_in_and_out(line)
    slices_and_permutations_of_the_world(grid)
    update_in_place(grid)
    update_an_average_in_place(line)
    strided_shards_that_views_make(grid, line)
    pieces_that_are_still_arriving(line)
    gradients_lie_as_their_inputs(grid)
    ranks_agree_on_random_numbers(line)
    a_plain_model_with_uneven_shards(grid)
    refusals(grid, line)
    torch_compile_leaves_uneven_shards_to_pytorch(line)
    dist.barrier()
    dist.destroy_process_group()
    print("all checks passed")


if __name__ == "__main__":
    main()
