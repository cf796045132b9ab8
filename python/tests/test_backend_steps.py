"""Under torch.compile, matmuls and PyTorch's own ops are steps of one fusion."""

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_all_fused, check, compiled, randn, steps_of, tensor
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from meshfuse.torch.compiler.backend import compile_graph, to_fusions
from meshfuse.torch.compiler.settings import Settings
from meshfuse.torch.compiler.tracing.decompositions import decompositions


def attention_block(x, w, b, mask=None):
    q, k, v = F.linear(x, w, b).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
    y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
    return y.transpose(1, 2).flatten(2) @ w[:16] + x


@pytest.mark.parametrize("masked", [False, True])
def test_attention_between_matmuls_is_one_fusion_each_way(masked, report):
    fast = compiled(attention_block, report, dynamic=True)
    for length in 5, 7:
        x, w, b = (randn(*shape).div(4).requires_grad_() for shape in [(3, length, 16), (48, 16), (48,)])
        check(attention_block, fast, x, w, b, randn(length, length) if masked else None)
    assert_all_fused(report)
    forward, backward = report.fusions
    # Neither the slices of the projection nor the heads of the result are copied.
    assert steps_of(forward) == ["matmul", "external", "matmul", "kernel"]
    assert steps_of(backward).count("external") == 1


def test_a_step_sees_the_strides_that_were_traced(report):
    def function(x, w):
        y = F.conv2d(x.sin(), w, padding=1).relu()
        values, places = F.max_pool2d(y[:, 1:], 2, return_indices=True)
        return values * places

    x = randn(2, 3, 6, 6).to(memory_format=torch.channels_last)
    check(function, compiled(function, report), x.requires_grad_(), randn(4, 3, 3, 3, requires_grad=True))
    assert len(report.fusions) == 2
    assert report.external["aten.convolution.default"] == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: torch.atan2((x * 2).t()[1:], x[0].expand(3, 4)) + 1,
        lambda x, n: torch.atan2(x[::2] * 2, x[1::2]) + 1,
        lambda x, n: (x * 2)[:0].cumprod(0).sum(0) + x.sum().atan(),
        lambda x, n: (x * 2).kthvalue(n).indices + 1,
        lambda x, n: torch.addmm(x * 2, x, x, beta=0.5) + 1,
    ],
    ids=["transposed and expanded", "gaps", "empty and rank 0", "an int and one result", "added matrix"],
)
def test_operands_and_results_of_every_kind(function, report):
    fast = compiled(function, report, dynamic=True)
    for n in 2, 3:
        check(function, fast, randn(4, 4), n)
    assert report.external and not report.handed_back
    assert len(report.fusions) == 1


def test_steps_that_differ_only_in_a_constant_do_not_share_a_program(report):
    def function(x):
        for dim in 0, 1:
            x = F.dropout(x.sin().cumprod(dim).cos(), 0.5)
        return x

    x = randn(4, 4)
    torch.manual_seed(1)
    actual = compiled(function, report)(x)
    torch.manual_seed(1)
    torch.testing.assert_close(actual, function(x))
    assert len(report.fusions) == 2


def test_random_numbers_and_custom_ops_run_between_fusions_in_their_order(report):
    calls = []

    @torch.library.custom_op("meshfuse_tests::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(len(calls))
        return x + len(calls)

    counted.register_fake(torch.empty_like)

    def function(x):
        return counted(x @ x) * torch.rand_like(x) - counted(x * 2) * torch.rand_like(x)

    results = []
    x = randn(3, 3)
    for run in compiled(function, report), function:
        calls.clear()
        torch.manual_seed(2)
        results.append(run(x))
    torch.testing.assert_close(*results)
    assert not report.external


def test_a_scaled_matmul_is_a_step(report):
    def function(a, b, scale):
        a, b = ((x / scale).to(torch.float8_e4m3fn) for x in (a, b))
        return torch._scaled_mm(a, b.t(), scale, scale, out_dtype=torch.float32).relu()

    check(function, compiled(function, report), randn(16, 32), randn(16, 32), tensor(0.5))
    assert report.library == {"aten._scaled_mm.default": 1} and not report.external
    assert len(report.fusions) == 1


def compile_for_a_gpu(function, report, *arguments):
    """Only compiles: fake tensors need no GPU."""
    with FakeTensorMode():
        tensors = [torch.empty(shape, dtype=dtype, device="cuda") for shape, dtype in arguments]
    module = make_fx(function, decompositions(), tracing_mode="fake")(*tensors)
    compile_graph(module, tensors, Settings(report))


def test_pytorch_multiplies_where_tf32_is_allowed(report):
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        compile_for_a_gpu(lambda x: torch.mm(x.sin(), x).cos(), report, ((8, 8), torch.float32))
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
    assert steps_of(report.fusions[0]) == ["kernel", "external", "kernel"]


def flash(q):
    aten = torch.ops.aten
    y, sums, _, _, queries, keys, seed, offset, _ = aten._scaled_dot_product_flash_attention(q, q, q)
    return aten._scaled_dot_product_flash_attention_backward(
        y.sin(), q, q, q, y, sums, None, None, queries, keys, 0.0, False, seed, offset
    )


def efficient(q):
    aten = torch.ops.aten
    y, sums, seed, offset = aten._scaled_dot_product_efficient_attention(q, q, q, None, True)
    return aten._scaled_dot_product_efficient_attention_backward(
        y.sin(), q, q, q, None, y, sums, seed, offset, 0.0, [True, True, True, False]
    )


def cudnn(q):
    aten = torch.ops.aten
    y, sums, _, _, queries, keys, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(
        q, q, q, None, True
    )
    return aten._scaled_dot_product_cudnn_attention_backward(
        y.sin(), q, q, q, y, sums, seed, offset, None, None, None, queries, keys, 0.0, False
    )


@pytest.mark.parametrize("kernels", [flash, efficient, cudnn])
def test_the_gpus_attention_kernels_are_steps(kernels, report):
    def function(x):
        return kernels(x.cos().transpose(1, 2))[0].exp()

    compile_for_a_gpu(function, report, ((2, 32, 4, 16), torch.bfloat16))
    (fusion,) = report.fusions
    assert steps_of(fusion) == ["kernel", "external", "kernel", "external", "kernel"]


def test_each_gpu_has_fusions_of_its_own(report):
    def function(x, y):
        return x.sin(), torch.full([4], 1.0, device="cuda:1").cos(), y.sin(), torch.ones_like(x)

    with FakeTensorMode():
        tensors = [torch.empty(4, device=f"cuda:{i}") for i in range(2)]
    module = make_fx(function, decompositions(), tracing_mode="fake")(*tensors)
    groups = to_fusions(module, Settings(report)).children()
    assert [(x.programs[0].device.index, len(x.programs[0].outputs)) for x in groups] == [
        (0, 1),
        (1, 2),
        (0, 1),
    ]
    assert_all_fused(report)
