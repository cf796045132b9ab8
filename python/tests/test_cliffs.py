"""What would be slow is compiled, handed to Inductor, or warned of by name."""

import warnings
from unittest import mock

import pytest
import torch
from compiling import check, compiled, randn, tensor
from torch._higher_order_ops import scan
from torch.nn.attention import flex_attention as flex

from meshfuse.torch import SlowPathWarning
from meshfuse.torch.compiler.debugging import cliffs
from meshfuse.torch.compiler.passes.higher_order import compile_higher_order_ops

COMPILED = "meshfuse compiles its graphs"


@pytest.fixture(autouse=True)
def no_other_warning(monkeypatch):
    monkeypatch.setattr(cliffs, "_warned", set())
    with warnings.catch_warnings():
        warnings.simplefilter("error", SlowPathWarning)
        yield


def test_both_branches_of_a_condition_are_fused(report):
    def function(x, flag):
        return torch.cond(flag, lambda x: x.sin() * 2, lambda x: x.exp() + 1, (x,))

    fast = compiled(function, report)
    for flag in (True, False):
        x = randn(4, requires_grad=True)
        check(lambda x, flag: x.sin() * 2 if flag else x.exp() + 1, fast, x, tensor(flag))
    assert report.higher_order == {("cond", COMPILED): 2}
    assert {"aten.sin.default", "aten.exp.default", "aten.cos.default"} <= report.fused.keys()
    assert not report.unsupported, str(report)


def test_the_bodies_of_loops_are_fused(report):
    def function(x):
        _, x = torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x.sin()), (x.new_zeros(()), x))
        return scan(lambda total, row: (total + row, total.tanh()), x[0].clone(), x)[1]

    x = randn(3, 2)
    rows = x.sin().sin().sin()
    torch.testing.assert_close(compiled(function, report)(x), (rows[0] + rows.cumsum(0) - rows).tanh())
    assert report.higher_order == {("while_loop", COMPILED): 1, ("scan", COMPILED): 1}
    assert {"aten.sin.default", "aten.tanh.default"} <= report.fused.keys()


def test_a_repeated_region_is_fused_once(report):
    @torch.compiler.nested_compile_region
    def layer(x):
        return x.sin() + 1

    def function(x):
        return layer(layer(x))

    check(function, compiled(function, report), randn(4))
    assert report.higher_order == {("invoke_subgraph", COMPILED): 2}
    assert report.fused["aten.sin.default"] == 1


def attend(q, k, v, slope):
    return flex.flex_attention(q.sin(), k, v, lambda score, b, h, i, j: score + slope[h] * (j - i)) * 2


def attend_plainly(q, k, v, slope):
    places = torch.arange(q.shape[2], device=q.device)
    bias = slope[:, None, None] * (places - places[:, None])
    return torch.nn.functional.scaled_dot_product_attention(q.sin(), k, v, bias) * 2


def test_flex_attention_goes_to_inductor(report):
    arguments = [randn(1, 2, 16, 16) for _ in range(3)] + [tensor([0.5, 0.25])]
    fast = compiled(attend, report)
    torch.testing.assert_close(fast(*arguments), attend_plainly(*arguments))
    with torch.profiler.profile() as trace:
        fast(*arguments)
    assert not any("softmax" in event.name for event in trace.events())
    assert report.higher_order == {("flex_attention", "Inductor compiles it"): 1}
    assert {"aten.sin.default", "aten.mul.Tensor"} <= report.fused.keys()


def test_the_backward_pass_of_flex_attention_goes_to_inductor(report, monkeypatch):
    """Inductor has no such kernel for the CPU, so a stand-in takes the graphs, and runs them as they are."""
    handed = []

    def stand_in(module, prefix):
        regions = [x for name, x in module.named_children() if name.startswith(prefix)]
        ops = [x.target for region in regions for x in region.graph.nodes if x.op == "call_function"]
        handed.extend(op.__name__ for op in ops if op.__name__ != "getitem")
        return module

    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)
    monkeypatch.setattr("torch.fx.passes.regional_inductor._compile_submod", stand_in)
    arguments = [randn(1, 2, 16, 16, requires_grad=True) for _ in range(3)]
    slope = tensor([0.5, 0.25])
    gradients = [
        torch.autograd.grad(f(*arguments, slope).square().sum(), arguments)
        for f in (compiled(attend, report), attend_plainly)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert handed == ["flex_attention", "flex_attention_backward"]


def test_a_custom_op_that_writes_to_a_copy_is_named_once(report):
    @torch.library.custom_op("cliffs::double", mutates_args=["x"])
    def double(x: torch.Tensor) -> None:
        x *= 2

    def twice(x):
        y = x + 1
        double(y)
        double(y)
        return y

    x = tensor([1.0, 2.0])
    with pytest.warns(SlowPathWarning, match="cliffs.double.*copied") as caught:
        y = compiled(twice, report)(x)
    assert [w.category for w in caught].count(SlowPathWarning) == 1
    assert y.tolist() == [8, 12] and "cliffs.double" in str(report)


def test_a_graph_with_streams_is_warned_of(report):
    def function(x, stream):
        with stream:
            return x + 1

    with pytest.warns(SlowPathWarning, match="streams"):
        compiled(function, report)(randn(2), torch.Stream(device=randn(1).device))


def test_a_call_that_is_handed_back_is_warned_of(report):
    fast = compiled(lambda x, n: x.sin() * n, report, dynamic=True)
    fast(randn(2), 3)
    with pytest.warns(SlowPathWarning, match="aten.sin.*past 64 bits"):
        fast(randn(2), 2**63)


def test_a_size_that_cannot_be_computed_is_warned_of(report):
    fast = compiled(lambda x: x[: int(x.shape[0] ** 0.5)].sin(), report, dynamic=True)
    with pytest.warns(SlowPathWarning, match="integer arithmetic"):
        assert fast(randn(9)).shape == (3,)


def test_a_triton_kernel_is_named():
    """No such kernel runs without a GPU, so the graph is written here."""
    from torch._higher_order_ops import triton_kernel_wrap as wrap

    graph = torch.fx.Graph()
    kernel = mock.Mock(fn=attend)
    index = wrap.kernel_side_table.add_kernel(kernel)
    graph.output(graph.call_function(wrap.triton_kernel_wrapper_functional, (), {"kernel_idx": index}))
    with pytest.warns(SlowPathWarning, match="the Triton kernel attend"):
        compile_higher_order_ops(torch.fx.GraphModule({}, graph), lambda body: body)
