"""The native call: memory that comes and goes with the steps, and PyTorch's ops as steps without copies."""

import signal
import sys
import threading
import weakref

import pytest
import torch
from compiling import DEVICE, allocated_bytes, assert_all_fused, compiled, randn

import meshfuse as mf
from meshfuse.torch import open_device
from meshfuse.torch.external import pytorch_op
from meshfuse.torch.tensors import TORCH_DTYPES, BoundCalls

N = 16


def calls_of(build, *names):
    """Bound calls of a fusion of square matrices. `build` gives its outputs by name."""
    f = mf.Fusion()
    for name, y in build(*(f.input(name, mf.DType.F32, [N, N]) for name in names)).items():
        f.output(name, y)
    return BoundCalls(mf.Executor(f, open_device(DEVICE)))


def step(function, *operands, results=1):
    """An external step on square matrices, or numbers."""
    rule = ",".join("ab"[: x.rank] for x in operands) + "->" + ",".join(["ab"] * results)
    types = [(mf.DType.F32, [mf.Size(N), mf.Size(N)])] * results
    return pytorch_op("step", rule, function, types, whole="ab", strides=mf.ExternalStrides.Any)(*operands)


def allocations(call):
    """The signed sizes of what PyTorch's allocator gives and takes back, in units of a matrix."""
    return [size / (4 * N * N) for size in allocated_bytes(call)]


on_cpu = pytest.mark.skipif(
    DEVICE != "cpu", reason="a GPU runs in the background, and its matmuls take scratch"
)


@on_cpu
def test_a_chain_takes_turns_with_two_blocks():
    def chain(x, w):
        for _ in range(6):
            x = mf.matmul(x, w)
        return {"y": x}

    calls, x, w = calls_of(chain, "x", "w"), randn(N, N), randn(N, N) / 4
    torch.testing.assert_close(calls({"x": x, "w": w}, {}, {})["y"], x @ w @ w @ w @ w @ w @ w)
    assert allocations(lambda: calls({"x": x, "w": w}, {}, {})) == [1, 1, -1, 1, -1, -1]


@on_cpu
def test_each_input_goes_before_the_next_output_comes():
    calls = calls_of(lambda w, *xs: {f"y{i}": mf.matmul(x, w) for i, x in enumerate(xs)}, "w", "a", "b", "c")
    w = randn(N, N)

    def call():
        return calls({"w": w} | {name: torch.ones(N, N) for name in "abc"}, {}, {})

    assert allocations(call)[:9] == [1, 1, 1, 1, -1, 1, -1, 1, -1]  # the call that binds
    assert allocations(call)[:9] == [1, 1, 1, 1, -1, 1, -1, 1, -1]


def test_a_compiled_backward_pass_frees_what_was_saved_as_it_goes(report):
    weights = [(randn(N, N) / 5).requires_grad_() for _ in range(6)]

    def function(x):
        for w in weights:
            x = x @ w
        return x

    fast, x, upstream = compiled(function, report), randn(N, N), randn(N, N)

    def peak_of(function):
        held = peak = 0
        for change in allocations(lambda: torch.autograd.grad(function(x), weights, upstream)):
            held += change
            peak = max(peak, held)
        return peak

    torch.autograd.grad(fast(x), weights, upstream)
    if DEVICE == "cpu":
        assert peak_of(fast) <= peak_of(function)
    torch.testing.assert_close(*(torch.autograd.grad(f(x), weights, upstream) for f in (fast, function)))
    assert len(report.fusions) == 2


def test_a_warm_call_runs_no_python_for_each_tensor(report):
    def python_calls(count):
        torch.compiler.reset()
        weights = [randn(N, N) for _ in range(count)]
        fast = compiled(lambda x: [x @ w for w in weights], report)
        x, events = randn(N, N), []
        fast(x)
        sys.setprofile(
            lambda frame, event, _: (
                events.append(event) if "meshfuse/torch" in frame.f_code.co_filename else None
            )
        )
        try:
            fast(x)
        finally:
            sys.setprofile(None)
        return len(events)

    assert 0 < python_calls(2) == python_calls(12)


def test_outputs_are_ordinary_tensors_in_the_layout_that_is_asked_for():
    calls = calls_of(lambda x: {"y": mf.matmul(x, x)}, "x")
    x = randn(N, N)
    y = calls({"x": x}, {}, {}, {"y": ([N, N], [1, N])})["y"]
    assert y.stride() == (1, N) and y._base is None
    torch.testing.assert_close(y, x @ x)
    y.untyped_storage().resize_(0)  # as FSDP does


def test_other_strides_and_alignments_bind_other_calls():
    calls = calls_of(lambda x: {"y": mf.matmul(x, x)}, "x")
    memory = randn(N * N + 1)
    for _ in range(2):
        for x in (memory[:-1].view(N, N), memory[:-1].view(N, N).t(), memory[1:].view(N, N)):
            torch.testing.assert_close(calls({"x": x}, {}, {})["y"], x @ x)
    assert len(calls._calls) == 3
    with pytest.raises(mf.Error, match="'x' must be f32"):
        calls({"x": memory[:-1].view(N, N).view(torch.int32)}, {}, {})
    with pytest.raises(mf.Error, match="no input named 'z'"):
        calls({"z": x}, {}, {})


def test_the_least_recently_used_call_is_evicted():
    f = mf.Fusion()
    x = f.input("x", mf.DType.F32, [f.dim("n"), N])
    f.output("y", mf.matmul(x, f.input("w", mf.DType.F32, [N, N])))
    executor = mf.Executor(f, open_device(DEVICE))
    calls, w = mf.TorchCalls(executor.device, TORCH_DTYPES, 2), randn(N, N)
    for n in (2, 3, 2, 4):
        calls.bind_and_run([randn(n, N), w], (), (), executor, mf.TorchRequest({}, [], {}))
    assert [calls.run([randn(n, N), w], (), ()) is not None for n in (2, 3, 4)] == [True, False, True]


def test_scalars_change_from_run_to_run():
    seen = []

    def note(x, number):
        seen.append(number)
        return x.clone()

    f = mf.Fusion()
    f.output("y", step(note, f.input("x", mf.DType.F32, [N, N]), f.scalar("s", 1.0))[0])
    calls = BoundCalls(mf.Executor(f, open_device(DEVICE)))
    for number in (2.0, 0.0, -0.0, torch.tensor(3.0)):
        calls({"x": randn(N, N)}, {}, {"s": number})
    assert list(map(str, seen)) == ["2.0", "0.0", "-0.0", "3.0"]


def test_an_overwritten_input_that_overlaps_another_is_written_last(report):
    def function(a, b):
        y = a @ a
        a.copy_(y)
        return y @ b

    fast = compiled(function, report)
    fast(randn(N, N), randn(N, N))
    memory = randn(N + 1, N)
    a, b = memory[:-1].clone(), memory[1:].clone()
    torch.testing.assert_close(fast(memory[:-1], memory[1:]), a @ a @ b)
    torch.testing.assert_close(memory[:-1], a @ a)
    assert_all_fused(report)


def test_the_results_of_a_step_are_the_tensors_that_it_returns():
    returned, read = [], []

    def first(x):
        results = x.cumprod(0), x.cummax(0).values
        returned[:] = [y.data_ptr() for y in results]
        return results

    def second(x):
        read[:] = [x.data_ptr()]
        return x + 1

    def build(x):
        product, largest = step(first, x, results=2)
        return {"product": product, "sum": step(second, largest)[0]}

    x = randn(N, N)
    outputs = calls_of(build, "x")({"x": x}, {}, {})
    torch.testing.assert_close(outputs, {"product": x.cumprod(0), "sum": x.cummax(0).values + 1})
    assert returned == [outputs["product"].data_ptr(), *read]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x, x + 1),
        lambda x: ((x + 1).t(), x + 1),
        lambda x: [x + 1] * 2,
        lambda x: (torch.cat([x[0, :1], x.flatten()])[1:].view(N, N), x.double()),
        lambda x: (torch._neg_view(x + 1), x[:1].expand(N, N)),
    ],
    ids=["an operand", "other strides", "one tensor twice", "misaligned or f64", "negated or expanded"],
)
def test_a_result_that_does_not_fit_is_copied(function):
    calls, x = (
        calls_of(lambda x: dict(zip("ab", step(function, x, results=2), strict=True)), "x"),
        randn(N, N),
    )
    outputs = calls({"x": x}, {}, {})
    torch.testing.assert_close(list(outputs.values()), list(function(x)), check_dtype=False)
    assert len({y.data_ptr() for y in (x, *outputs.values())}) == 3
    assert all(y.is_contiguous() and not y.is_neg() and y.data_ptr() % 32 == 0 for y in outputs.values())


def test_a_step_with_the_wrong_results_is_named():
    with pytest.raises(mf.Error, match=r"function of step must have the shape \[16, 16\], and has \[1, 16\]"):
        calls_of(lambda x: {"y": step(lambda x: x[:1] + 1, x)[0]}, "x")({"x": randn(N, N)}, {}, {})
    with pytest.raises(mf.Error, match="must return 1 tensors, and returned 2"):
        calls_of(lambda x: {"y": step(lambda x: (x + 1, x + 2), x)[0]}, "x")({"x": randn(N, N)}, {}, {})


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_an_error_midway_keeps_its_type_and_leaks_nothing(error):
    failures = [error]

    def flaky(x):
        if failures:
            raise failures.pop()
        return x + 1

    calls = calls_of(lambda x, w: {"y": mf.matmul(step(flaky, mf.matmul(x, x))[0], w)}, "x", "w")
    x, w = randn(N, N), randn(N, N)
    inputs = {"x": x, "w": w.clone()}
    unread = weakref.ref(inputs["w"])
    with pytest.raises(error) as raised:
        calls(inputs, {}, {})
    assert "(step of" in raised.value.__notes__[0] and unread() is None
    torch.testing.assert_close(calls({"x": x, "w": w}, {}, {})["y"], (x @ x + 1) @ w)
    assert len(calls._calls) == 1


def test_a_step_may_enter_the_same_call_again():
    depths = [2, 1]

    def again(x):
        return calls({"x": x}, {}, {})["y"] if depths and depths.pop() else x + 1

    calls, x = calls_of(lambda x: {"y": mf.matmul(step(again, x)[0], x)}, "x"), randn(N, N) / 4
    torch.testing.assert_close(calls({"x": x}, {}, {})["y"], (x + 1) @ x @ x @ x)


def test_threads_are_in_one_call_at_once():
    meeting, results = threading.Barrier(3, timeout=60), {}

    def meet(x):
        meeting.wait()
        return x + 1

    calls = calls_of(lambda x: {"y": mf.matmul(step(meet, mf.matmul(x, x))[0], x)}, "x")
    inputs = [randn(N, N) for _ in range(3)]

    def work(i):
        for _ in range(5):
            results[i] = calls({"x": inputs[i]}, {}, {})["y"]

    threads = [threading.Thread(target=work, args=(i,)) for i in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close([results[i] for i in range(3)], [(x @ x + 1) @ x for x in inputs])
    assert len(calls._calls) == 3


def test_a_weight_is_saved_in_place_of_its_transpose(report):
    x, w = randn(N, N, requires_grad=True), randn(N, N)
    y = compiled(lambda x: x @ w, report)(x)
    assert [saved is w for saved in y.grad_fn.saved_tensors] == [True]
    torch.testing.assert_close(torch.autograd.grad(y, x, x)[0], x @ w.t())


def test_a_saved_weight_must_not_change(report):
    x, w = randn(N, N, requires_grad=True), randn(N, N)
    y = compiled(lambda x: x @ w, report)(x)
    w.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(y)


def test_a_batch_of_gradients_is_viewed_as_traced(report):
    def function(w):
        return x @ w.view(N, N).t()

    x, w, upstream = randn(N, N), randn(N * N, requires_grad=True), randn(3, N, N)
    torch.testing.assert_close(
        *(
            torch.autograd.grad(f(w), w, upstream, is_grads_batched=True)
            for f in (compiled(function, report), function)
        )
    )
    assert report.handed_back


@on_cpu
def test_a_signal_ends_a_long_call_and_the_next_one_runs():
    f = mf.Fusion()
    x = f.input("x", mf.DType.F32, [f.dim("n")] * 2)
    f.output("y", mf.matmul(x, x))
    calls, large = BoundCalls(mf.Executor(f, open_device(DEVICE))), torch.ones(6000, 6000)
    usual = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            calls({"x": large}, {}, {})
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, usual)
    assert calls({"x": torch.ones(2, 2)}, {}, {})["y"].tolist() == [[2, 2], [2, 2]]
