"""Gradients, containers and factories of meshfuse.torch.fusion, in eager and under torch.compile."""

import pytest
import torch
from compiling import DEVICE, randn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import meshfuse as mf
from meshfuse.torch import arange, full, fusion, rand, record_plans


def leaves(*shapes):
    return [randn(shape, requires_grad=True) for shape in shapes]


def layer_body(x, weights, scale):
    y = mf.tanh(mf.linear(x, weights["up"])) * scale
    return {"y": y, "penalty": mf.sum(mf.sqrt(weights["gate"])), "best": mf.argmax(y, 1), "note": None}


layer = fusion(layer_body)


def eager_layer(x, weights, scale):
    y = (x @ weights["up"].T).tanh() * scale
    return {"y": y, "penalty": weights["gate"].sqrt().sum(), "best": y.argmax(1), "note": None}


def layer_inputs():
    x, up, unused = leaves((3, 4), (5, 4), (2,))
    gate = torch.tensor([0.0, 4.0], device=DEVICE, requires_grad=True)  # its slope at 0 is infinite
    return x, {"up": up, "gate": gate, "unused": unused}


@pytest.mark.parametrize("used", [["y"], ["penalty"], ["y", "penalty"]])
def test_only_the_results_that_are_used_give_gradients(used):
    x, weights = layer_inputs()

    def results_and_gradients(function):
        results = function(x, weights, 0.5)
        loss = sum(results[name].sum() for name in used)
        return results, torch.autograd.grad(loss, [x, *weights.values()], allow_unused=True)

    got = results_and_gradients(layer)
    assert_close(got, results_and_gradients(eager_layer))
    assert got[1][-1] is None and not got[0]["best"].requires_grad


def test_a_gradient_that_is_the_cotangent_and_a_result_that_is_detached():
    (x,) = leaves((3,))
    cotangent = randn(3)
    assert_close(torch.autograd.grad(fusion(lambda x: x + 1)(x), x, cotangent), (cotangent,))
    assert not fusion(lambda x: mf.detach(x) + 1)(x).requires_grad
    assert not fusion(lambda x: full(x.dtype, x.shape, 0))(x).requires_grad


@pytest.mark.parametrize("changed", ["argument", "result"])
def test_changing_a_saved_tensor_is_an_error(changed):
    x, weights = layer_inputs()
    x = x.clone()
    y = fusion(lambda x, w: mf.tanh(mf.linear(x, w)))(x, weights["up"])
    (x if changed == "argument" else y).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_saved_bytes_trades_memory_for_a_matmul():
    def matmuls_in_backward(**options):
        with torch._subclasses.FakeTensorMode(), record_plans() as plans:
            x, w = (torch.empty(512, 512, requires_grad=True) for _ in range(2))
            fusion(**options)(lambda x, w: mf.sum(mf.sin(x @ w)))(x, w).backward()
        return [step.kind for step in plans[1].steps].count("matmul")

    assert (matmuls_in_backward(), matmuls_in_backward(saved_bytes=0)) == (2, 3)


def test_what_has_no_derivative_says_so():
    (x,) = leaves((3,))
    with pytest.raises(mf.Error, match="no second derivative"):
        torch.autograd.grad(fusion(lambda x: x + 1)(x).sum(), x, create_graph=True)
    with pytest.raises(mf.Error, match=r"the body calls mf\.grad and 'x' requires grad"):
        fusion(lambda x: (x + 1, *mf.grad(mf.sum(mf.sin(x)), [x])))(x)
    with pytest.raises(mf.Error, match="cannot overwrite 'total'"):
        fusion(into=["total"])(lambda x, total: total + x)(x, randn(3))


@fusion(into=[None, "totals"])
def scale_and_count(x, totals):
    return x * totals[0], [total + mf.detach(x) for total in totals]


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_list_is_overwritten_beside_a_gradient(backend):
    (x,) = leaves((3,))
    totals = [randn(3), randn(3)]
    before = [total.clone() for total in totals]
    function = torch.compile(scale_and_count, backend=backend, fullgraph=True) if backend else scale_and_count
    y, returned = function(x, totals)
    y.sum().backward()
    assert_close((x.grad, totals, returned), (before[0], *2 * [[total + x.detach() for total in before]]))


def test_factories_and_random_numbers():
    @fusion
    def masked(x):
        positions = arange(torch.float32, x.shape[0]) + full(mf.DType.F32, [], 1)
        return mf.where(rand(x.shape) < 0.5, x * positions, 0), rand(x.shape) < 0.5

    x = torch.ones(64, device=DEVICE, requires_grad=True)
    torch.manual_seed(0)
    (y, other), (later, _) = masked(x), masked(x)
    kept = y != 0
    assert 16 < kept.sum() < 48 and not torch.equal(kept, other) and not torch.equal(y, later)
    assert_close(y, kept * torch.arange(1.0, 65, device=DEVICE))
    assert_close(torch.autograd.grad(y.sum(), x), (y,))
    torch.manual_seed(0)
    assert torch.equal(masked(x)[0], y)
    with pytest.raises(mf.Error, match="only inside the body"):
        arange(mf.DType.I64, 3)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="its Dynamo takes no None among the results")
@pytest.mark.parametrize("backend", ["eager", "inductor", "meshfuse"])
def test_inside_a_full_graph(backend):
    torch.compiler.reset()
    x, weights = layer_inputs()

    def model(function):
        return function(x, weights, 0.5)["y"]

    def with_gradients(y):
        return y, torch.autograd.grad(y, [x, weights["up"]], torch.ones_like(y))

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    assert_close(with_gradients(compiled(layer)), with_gradients(model(eager_layer)))


def test_a_full_graph_serves_new_sizes_and_scalars_but_not_another_function():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda f, x, scale: f(x, scale), backend=counter, fullgraph=True, dynamic=True)
    stepped = fusion(dynamic=True)(lambda x, scale: mf.sin(mf.slice(x, 0, 1, None, 2)) * scale)
    counts = []
    for length, scale in [(6, 0.5), (9, 1.5), (12, 2.5)]:
        (x,) = leaves((length,))
        got, expected = compiled(stepped, x, scale), x[1::2].sin() * scale
        assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in (got, expected)))
        counts.append(counter.frame_count)
    assert len(set(counts)) == 1
    assert_close(compiled(fusion(dynamic=True)(lambda x, scale: x + scale), x, 2.5), x + 2.5)


def test_a_retained_graph_runs_again():
    x, weights = layer_inputs()
    loss = layer(x, weights, 0.5)["y"].sum()
    first = torch.autograd.grad(loss, x, retain_graph=True)
    assert_close(torch.autograd.grad(loss, x), first)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()
