"""Sizes that depend on data are dims of a fusion, as other symbolic sizes are."""

import pytest
import torch
from compiling import check, compiled, randn, tensor

import meshfuse as mf
from meshfuse.torch.compiler.fusing.region import Region


def assert_fused_but(report, *makers):
    assert {op for op, _ in report.unsupported} == set(makers), str(report)
    assert report.fused and not report.handed_back, str(report)


def experts(x, chosen, *weights):
    y = torch.zeros_like(x)
    for number, weight in enumerate(weights):
        (token,) = torch.where(chosen == number)
        y.index_add_(0, token, (x[token] @ weight).sin() * x[token, chosen[token], None])
    return y


def test_experts_are_fused_for_any_routing(report, monkeypatch):
    fast = compiled(experts, report)
    x, weights = randn(6, 4, requires_grad=True), [randn(4, 4, requires_grad=True) for _ in range(3)]
    check(experts, fast, x, tensor([0, 1, 2, 1, 0, 2]), *weights)
    assert_fused_but(report, "aten.nonzero.default")
    # Sizes of several experts in one fusion would be planned again for each new combination.
    for fusion in report.fusions:
        assert mf.write_program(fusion).count("= dim(") <= 1

    monkeypatch.setattr(Region, "translate", lambda *_: pytest.fail("a new size built a new fusion"))
    for chosen in ([0, 1, 1, 1, 1, 2], [1] * 6):
        check(experts, fast, x, tensor(chosen), *weights)
    assert not report.handed_back


def test_experts_add_to_one_total_in_place(report):
    x, weights = randn(6, 4, dtype=torch.bfloat16), randn(3, 4, 4, dtype=torch.bfloat16)
    chosen = tensor([0, 1, 2, 1, 0, 2])
    torch.testing.assert_close(*(f(x, chosen, *weights) for f in (compiled(experts, report), experts)))
    totals = [y.dtype for fusion in report.fusions for y in fusion.outputs if y.into is not None]
    assert totals == [mf.DType.F32], "the second and third expert share one fusion, which writes in place"


def test_a_total_that_is_read_on_the_way_is_not_overwritten(report):
    def function(x, chosen):
        totals = [x]
        for number in range(3):
            (token,) = torch.where(chosen == number)
            totals.append(totals[-1].index_add(0, token, x[token].exp()))
        return totals[1], totals[3], x

    arguments = randn(4, 2), tensor([0, 1, 2, 1])
    expected = [y.clone() for y in function(*arguments)]
    torch.testing.assert_close(list(compiled(function, report)(*arguments)), expected)


def test_rows_picked_by_a_mask(report):
    def function(x):
        rows = x[x[:, 0] > 0]
        return (rows - rows.mean(0)).t().contiguous().exp()

    fast = compiled(function, report)
    for positive in (3, 1, 0):
        x = -randn(5, 3).abs()
        x[:positive] *= -1
        torch.testing.assert_close(fast(x), function(x))
    assert_fused_but(report, "aten.index.Tensor")


def test_counts_that_must_add_up(report):
    def function(x, counts):
        a, b = x.split(counts.tolist())
        return torch.cat([a.sin(), b.exp()]) * x

    fast = compiled(function, report)
    x = randn(6, 2, requires_grad=True)
    for counts in ([2, 4], [6, 0], [1, 5]):
        check(function, fast, x, tensor(counts))
    assert_fused_but(report)
    with pytest.raises(RuntimeError, match=r"assertion failed .*u\d+ \+ u\d+"):
        fast(x, tensor([2, 3]))


def test_a_number_from_data_as_a_position_and_a_length(report):
    def function(x, n):
        n = n.sum().item()
        return x[:n].sin().sum() + x[n].cos().sum() + n

    fast = compiled(function, report)
    x = randn(5, 2)
    for n in (3, 0, -2):
        torch.testing.assert_close(fast(x, tensor([n])), function(x, tensor([n])))
    assert_fused_but(report)


def test_an_op_of_pytorchs_is_a_step_at_such_a_size(report):
    def function(x):
        return (x[:, x[0] > 0] * 2).cumprod(1) + 1

    fast = compiled(function, report)
    for first_row in ([1.0, 2.0, -1.0], [-1.0, -1.0, -1.0]):
        x = tensor([first_row, [3.0, 4.0, 5.0]])
        torch.testing.assert_close(fast(x), function(x))
    assert report.external == {"aten.cumprod.default": 1}, str(report)


def test_what_tracing_assumed_of_a_number_is_still_asserted(report):
    def function(x, n):
        n = n.sum().item()
        torch._check(n == 2)  # after which PyTorch traces a 2 in its place
        return x + n

    fast = compiled(function, report)
    check(function, fast, randn(3), tensor([2]))
    with pytest.raises(RuntimeError, match="assertion failed"):
        fast(randn(3), tensor([5]))


def test_a_size_is_not_found_before_a_write_that_changes_it(report):
    @torch.library.custom_op("sizes_from_data::clear_first", mutates_args=["x"])
    def clear_first(x: torch.Tensor) -> None:
        x[0] = 0

    def function(x):
        before = x.nonzero() * 2
        clear_first(x)
        return before, x.nonzero() * 2

    torch.testing.assert_close(*(f(tensor([1, 0, 1])) for f in (compiled(function, report), function)))
