"""torch.compile(backend="meshfuse") on small functions."""

import pytest
import torch
import torch.nn.functional as F
from compiling import DEVICE, assert_all_fused, check, compiled, randn, tensor
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import meshfuse as mf
from meshfuse.torch.compiler.backend import compile_graph
from meshfuse.torch.compiler.settings import Settings


def test_one_compilation_serves_many_shapes(report):
    def function(x, w):
        y = F.layer_norm(x[1:], w.shape, w).flatten(0, 1) / x.shape[0] * x.shape[1] ** -0.5
        return torch.cat([y, torch.arange(y.shape[1], device=DEVICE).expand(2, -1)])

    fast = compiled(function, report, dynamic=True)
    counts = set()
    for a, b, c in [(4, 5, 6), (7, 3, 33), (3, 9, 8)]:
        check(function, fast, randn(a, b, c, requires_grad=True), randn(c, requires_grad=True))
        counts.add(report.fused.total())
    assert len(counts) == 1
    assert not report.unsupported


def test_unsupported_ops_are_listed_and_become_steps_of_the_fusion(report):
    def function(x):
        y = x.sin()
        return (y + y.cumprod(0)).atan() * y

    check(function, compiled(function, report), randn(5, 7))
    assert {op for op, _ in report.unsupported} == {"aten.cumprod.default", "aten.atan.default"}
    assert report.external == {"aten.cumprod.default": 1, "aten.atan.default": 1}
    assert len(report.fusions) == 1
    assert "aten.cumprod.default: meshfuse has no such op" in str(report)


def test_a_router_fuses_with_its_backward_pass(report):
    def function(logits):
        weights, experts = logits.softmax(-1).topk(2)
        gates = torch.zeros_like(logits).scatter(1, experts, weights).roll(1, 0)
        return gates.cumsum(0) + logits.sort(-1).values * logits.logsumexp(-1, keepdim=True)

    fast = compiled(function, report, dynamic=True)
    for rows in 5, 9:
        check(function, fast, randn(rows, 8, requires_grad=True))
    assert_all_fused(report)


def test_writes_by_index_are_left_when_they_must_be_deterministic(report):
    def function(x, i):
        return x.index_copy(0, i, x * 2) + x.scatter_add(0, i[:, None], x)

    torch.use_deterministic_algorithms(True)
    try:
        check(function, compiled(function, report), randn(3, 2), tensor([2, 0, 1]))
    finally:
        torch.use_deterministic_algorithms(False)
    assert {op for op, _ in report.unsupported} == {"aten.index_copy.default", "aten.scatter_add.default"}


def test_outputs_have_eagers_strides(report):
    def function(x):
        return x * 2, (x + 1).contiguous(), x.exp().permute(3, 0, 2, 1)[1:]

    check(function, compiled(function, report), randn(2, 3, 4, 5).to(memory_format=torch.channels_last))
    assert len(report.fusions) == 1


def test_views_alias_and_inputs_are_updated(report):
    def function(x, total):
        total += x.sum(0)
        y = x + 1
        return y, y[1], x.t()

    x, total = randn(3, 4), torch.ones(4, device=DEVICE)
    y, row, transposed = compiled(function, report)(x, total)
    assert (row.data_ptr(), transposed.data_ptr()) == (y[1].data_ptr(), x.data_ptr())
    torch.testing.assert_close((y, total), (x + 1, x.sum(0) + 1))


def test_masks_and_complex_numbers_are_left(report):
    def function(x):
        return x[x > 0].exp().sum() + (x * 1j).imag

    check(function, compiled(function, report), randn(9))
    reasons = {reason for _, reason in report.unsupported}
    assert "the size of its result depends on data" in reasons
    assert report.fused["aten.gt.Scalar"] == report.fused["aten.exp.default"] == 1


@pytest.mark.parametrize(
    "function",
    [lambda x, i: F.embedding(i, x), lambda x, i: x[i * 0, i], lambda x, i: x.scatter(1, i[:, None], 1.0)],
    ids=["embedding", "index", "scatter"],
)
def test_an_index_out_of_range_raises(function, report):
    fast = compiled(function, report)
    check(function, fast, randn(3, 3), tensor([2, 0, 1]))
    with pytest.raises(mf.Error, match="out of range"):
        result = fast(randn(3, 3), tensor([2, 3, 1]))
        if result.is_cuda:  # where the next run reports it
            torch.cuda.synchronize()
            fast(randn(3, 3), tensor([2, 0, 1]))


def test_fused_dropout_follows_the_seed_and_keeps_its_mask(report):
    fast = compiled(lambda x: F.dropout(x, 0.25), report, fuse_dropout=True)
    x = torch.ones(4000, device=DEVICE, requires_grad=True)
    torch.manual_seed(3)
    first, second = fast(x), fast(x)
    torch.manual_seed(3)
    assert torch.equal(fast(x), first)
    assert not torch.equal(second, first)
    assert first.unique().tolist() == [0, pytest.approx(4 / 3)]
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], first)
    assert report.fused["meshfuse.rand.default"] >= 1

    seed = tensor(5)
    draw = torch.ops.meshfuse.rand
    assert torch.equal(compiled(lambda seed: draw(seed, [3, 5]), report)(seed), draw(seed, [3, 5]))


def test_autocast(report):
    def function(x, w):
        with torch.autocast(DEVICE, torch.bfloat16):
            return F.relu(F.linear(x, w)) * 2

    check(function, compiled(function, report), randn(5, 8, requires_grad=True), randn(6, 8))
    assert report.library and not report.unsupported


def test_a_gpu_graph_takes_cpu_scalars_as_numbers(report):
    """Only compiles: fake tensors need no GPU."""
    with FakeTensorMode():
        arguments = torch.empty(4, 8, device="cuda"), torch.empty((), dtype=torch.float64)
    module = make_fx(lambda x, scale: torch.mul(x, torch.sqrt(scale)), tracing_mode="fake")(*arguments)
    compile_graph(module, arguments, Settings(report))
    assert list(report.unsupported) == [("aten.sqrt.default", "it runs on cpu")]
    (fusion,) = report.fusions
    assert (len(fusion.inputs), len(fusion.default_scalars)) == (1, 1)


def test_an_unknown_option_is_refused(report):
    with pytest.raises(Exception, match="fuse_droput"):
        compiled(torch.sin, report, fuse_droput=True)(torch.ones(2))


def test_fused_dropouts_draw_their_seeds_at_once_and_a_checkpoint_keeps_them(report):
    def layer(x):
        return F.dropout(x @ torch.eye(32, device=DEVICE), 0.25)

    def function(x):
        return checkpoint(layer, checkpoint(layer, x, use_reentrant=False), use_reentrant=False)

    x = torch.ones(64, 32, device=DEVICE, requires_grad=True)
    y = compiled(function, report, fuse_dropout=True)(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    assert (y != 0).float().mean().item() == pytest.approx(0.75**2, abs=0.04)
    assert report.unsupported == {("aten.randint.default", "meshfuse has no such op"): 1}
    assert len(report.fusions) == 2


@pytest.mark.parametrize("padding", [None, 2])
def test_an_embeddings_gradient_sums_in_f32_without_an_f32_table(padding, report):
    table, tokens = randn(4096, 16, dtype=torch.bfloat16, requires_grad=True), tensor([2, 7] * 300)
    y = compiled(lambda x: F.embedding(tokens, x, padding), report)(table)
    (gradient,) = torch.autograd.grad(y, table, torch.ones_like(y))
    # A sum in bf16 would stop at 256.
    assert gradient.float().sum(1)[[2, 7]].tolist() == [0 if padding else 4800, 4800]
    assert gradient.count_nonzero() == (16 if padding else 32)
    assert mf.Planner(report.fusions[-1]).describe().workspace_bytes < table.nbytes


@pytest.mark.parametrize("dim", [0, -1])
def test_a_cat_of_one_tensor_with_itself_is_a_repeat(dim, report):
    def function(x):
        y = x.t().cos()
        return torch.cat([y, y, y], dim)

    check(function, compiled(function, report), randn(3, 4, requires_grad=True))
    assert "aten.cat.default" not in report.fused


def test_the_backward_pass_is_given_tensors_and_makes_their_views_itself(report):
    def function(x, w):
        a, b = (x.flatten(0, 1).tanh() @ w.t()).chunk(2, -1)
        return a[1:].t() @ b[1:]

    x, w = randn(2, 3, 4, requires_grad=True), randn(6, 4, requires_grad=True)
    fast = compiled(function, report)
    check(function, fast, x, w)
    y = fast(x, w)
    assert {saved.shape for saved in y.grad_fn.saved_tensors} == {(6, 4), (6, 6)}
