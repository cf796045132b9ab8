"""Under torch.compile, sizes and ints that change between calls, and long chains."""

import pytest
import torch
import torch.nn.functional as F
from compiling import DEVICE, assert_all_fused, check, compiled, randn, tensor

import meshfuse as mf
from meshfuse.torch.compiler.fusing.program import Program


def write_every_third(x):
    y = x.clone()
    y[1::3] = 2 * x[1::3]
    return y


BOUNDS = {
    "stepped slice": lambda x: x[::2].sin(),
    "stepped write": write_every_third,
    "pad to a multiple": lambda x: F.pad(x, (0, -x.shape[0] % 4)).cos(),
    "pad or cut to a length": lambda x: F.pad(x, (0, 7 - x.shape[0])).cos(),
    "cut to a multiple": lambda x: x[: x.shape[0] // 4 * 4].cos(),
    "window at the end": lambda x: x[-6:].cos(),
}


@pytest.mark.parametrize("name", BOUNDS)
def test_a_bound_that_follows_the_length_may_change_its_case(name, report):
    fast = compiled(BOUNDS[name], report, dynamic=True)
    for length in (6, 7, 8, 5, 6):
        check(BOUNDS[name], fast, randn(length, requires_grad=True))
    assert report.fused and not report.handed_back


POSITIONS = {
    "stop": lambda x, n: x[:n] * 2,
    "select": lambda x, n: x[n] * 2,
    "pad": lambda x, n: F.pad(x, (n, 1)),
    "scatter": lambda x, n: x.slice_scatter(x[:1] * 2, 0, n, n + 1),
    "number and position": lambda x, n: x[n:] * n,
}


@pytest.mark.parametrize("name", POSITIONS)
def test_an_int_argument_may_be_a_position_of_either_sign(name, report):
    fast = compiled(POSITIONS[name], report, dynamic=True)
    for n in (2, -3, 3, -2):
        check(POSITIONS[name], fast, randn(7), n)
    assert_all_fused(report)


def test_an_int_argument_is_computed_as_python_does(report):
    fast = compiled(lambda x, n: x + n + n * n * n % 1000 + n // -2, report, dynamic=True)
    for n in (2, -3, 2**31 - 1, -(2**40)):
        assert fast(tensor([0]), n).item() == n + n**3 % 1000 + n // -2
    assert_all_fused(report)
    assert len(report.fusions) == 1


def test_an_int_argument_fills_bounds_and_counts(report):
    def function(x, n):
        steps = torch.arange(n, n + 3, device=DEVICE)
        return torch.full_like(x, n) + x.clamp(min=n) + torch.add(x, steps, alpha=n) + (x > n)

    fast = compiled(function, report, dynamic=True)
    for n in (5, -4, 2**53 + 1):
        check(function, fast, tensor([-9, 0, 9]), n)
    assert_all_fused(report)


def test_pytorch_takes_a_call_whose_int_is_past_64_bits(report):
    def function(x, n):
        y = x.sin()
        return y[1:].view(-1, 2) * (n * n) + torch.ones_like(y)[:2]

    fast = compiled(function, report, dynamic=True)
    check(function, fast, randn(7), 3)
    assert not report.handed_back
    check(function, fast, randn(9), 2**32 - 1)
    assert report.handed_back == {"a number is past 64 bits": 1}
    assert "1  calls handed back: a number is past 64 bits" in str(report)


def test_pytorch_takes_a_call_that_planning_refuses(report, monkeypatch):
    def refuse(*arguments):
        raise mf.Error("past a limit")

    def function(x):
        a, b = x.t().chunk(2)
        return (a * b).softmax(0) + torch.full_like(a.cos(), 3)

    monkeypatch.setattr(Program, "plan", refuse)
    check(function, compiled(function, report, dynamic=True), randn(3, 8, requires_grad=True))
    assert set(report.handed_back) == {"past a limit"}


def test_pytorch_takes_a_group_that_is_refused_as_a_whole(report, monkeypatch):
    def refuse(*arguments):
        raise mf.Error("past a limit")

    def function(x):
        return x.sin()[1:].cumprod(0) + torch.ones_like(x)[1:]

    monkeypatch.setattr(Program, "__init__", refuse)
    check(function, compiled(function, report), randn(5))
    assert not report.fused and report.unsupported["aten.sin.default", "past a limit"] == 1


def test_a_chain_of_views_longer_than_the_stack_is_deep(report):
    def function(x):
        for _ in range(1100):
            x = x[1:]
        return x * 2, x.cumprod(0)

    doubled, products = compiled(function, report)(torch.arange(1102.0, device=DEVICE))
    assert (doubled.tolist(), products.tolist()) == ([2200, 2202], [1100, 1100 * 1101])
    assert report.fused["aten.mul.Tensor"] == 1 and not report.handed_back


def test_a_chain_of_arithmetic_longer_than_the_stack_is_deep(report):
    def function(x):
        for _ in range(1100):
            x = x + 1
        return x

    assert compiled(function, report)(tensor([0, 5])).tolist() == [1100, 1105]
    assert_all_fused(report)
