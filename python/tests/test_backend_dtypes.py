"""Under torch.compile, the default dtype and fp8 behave as in the installed PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from compiling import DEVICE, assert_all_fused, compiled, tensor


@pytest.fixture(params=[torch.float64, torch.bfloat16], ids=str)
def default_dtype(request):
    torch.set_default_dtype(request.param)
    yield request.param
    torch.set_default_dtype(torch.float32)


def test_integers_become_floats_of_the_default_dtype(default_dtype, report):
    def function(i, j):
        functions = [i.sqrt(), i.log(), i.log10(), i.sin(), i.rsqrt(), (i > 3).exp(), i.reciprocal()]
        exact = [
            i / 3,
            i / j,
            i * 0.1,
            i + 0.5,
            i.clamp(min=1.5),
            i // 0.5,
            i % 2.5,
            torch.add(i, 0.5, alpha=2),
        ]
        tests = [i > 16777216.5, i == 16777216.0, i <= 256.5, torch.where(i > 3, 0.1, 0.7)]
        return [*functions, i**0.5, 1.5**j], exact + tests

    arguments = tensor([1, 257, 16777217, 123456789]), tensor([3, 7, 2, 5])
    (close, exact), (expected_close, expected) = compiled(function, report)(*arguments), function(*arguments)
    assert exact[0].dtype == default_dtype
    precision = torch.finfo(default_dtype).eps
    torch.testing.assert_close(close, expected_close, rtol=4 * precision, atol=0)
    # On a GPU, eager divides by a number by multiplying with its reciprocal.
    torch.testing.assert_close(exact, expected, rtol=precision if DEVICE == "cuda" else 0, atol=0)
    assert_all_fused(report)


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_every_way_into_fp8_overflows_as_eager_does(fp8, report):
    def function(x, small):
        written = small.clone()
        written[:] = x
        every_other = small.slice_scatter(x[::2].to(fp8), 0, step=2)
        sources = [x * 2, x.double(), x.bfloat16(), x.half(), x.nan_to_num(0, 0, 0).int()]
        wider = x.to(torch.float8_e5m2).to(fp8)
        counted = torch.arange(0, 90000, 10000, device=DEVICE).to(fp8)
        padded = F.pad(small, (1, 0), value=448)
        chosen = [torch.where(x > 0, small, x[6]), small.select_scatter(x[6], 0, 1)]
        compared = (x.to(fp8) == 1e9).to(fp8)
        others = [written, every_other, wider, counted, padded, *chosen, compared]
        return others + [source.to(fp8) for source in sources]

    x = tensor([100, 250, 464, 465, -1e4, 61440, -1e9, math.inf, math.nan])
    small = torch.ones_like(x).to(fp8)
    for actual, expected in zip(compiled(function, report)(x, small), function(x, small), strict=True):
        assert actual.dtype == fp8
        torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=0, equal_nan=True)
    assert_all_fused(report)


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_a_product_in_fp8_overflows_as_a_cast_does(fp8, report):
    x = tensor([2.0, 32, -320]).to(fp8)
    product = compiled(lambda x: x * x, report)(x)
    expected = (x.float() * x.float()).to(fp8)
    torch.testing.assert_close(product.float(), expected.float(), rtol=0, atol=0, equal_nan=True)
    assert_all_fused(report)
