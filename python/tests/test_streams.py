"""Work goes to the stream that the caller chose."""

import ctypes

import pytest
import torch
from compiling import DEVICE, compiled, randn

import meshfuse as mf
from meshfuse.torch import fusion, open_device
from meshfuse.torch.tensors import BoundCalls

entered = []
seen = []


class LoggedStream(torch.Stream):
    """A stream of the CPU, whose `with` can be watched."""

    def __enter__(self):
        assert not any(stream is self for stream in entered), "a stream keeps only one stream to go back to"
        entered.append(self)

    def __exit__(self, *exception):
        entered.pop()


@torch.library.custom_op("meshfuse_test::observe", mutates_args=())
def observe(x: torch.Tensor) -> torch.Tensor:
    seen.append(id(entered[-1]) if entered else None)
    return x + 1


observe.register_fake(torch.empty_like)


def test_ops_in_a_with_block_run_on_its_stream(report):
    def function(x, outer, inner):
        x = observe(x.sin())
        with outer:
            x = observe(x * 2)
            with inner:
                x = observe(x).cos()
            x = observe(x)
        return observe(x)

    fast = compiled(function, report)
    x, outer, inner = torch.randn(3), LoggedStream(device="cpu"), LoggedStream(device="cpu")
    expected = function(x, outer, inner)
    for _ in range(2):
        seen.clear()
        assert torch.equal(fast(x, outer, inner), expected)
        assert seen == [None, id(outer), id(inner), id(outer), None]
    assert report.unsupported["sin", "its graph uses streams"] == 1


def test_the_body_of_a_condition_runs_on_its_streams(report):
    def function(x, outer, inner):
        def body(x):
            x = observe(x)
            with inner:
                return observe(x)

        with outer:
            return torch.cond(x.sum() > 0, body, torch.neg, (x,))

    outer, inner = LoggedStream(device="cpu"), LoggedStream(device="cpu")
    seen.clear()
    assert compiled(function, report)(torch.ones(2), outer, inner).tolist() == [3, 3]
    assert seen == [id(outer), id(inner)]


def test_a_tensor_that_another_stream_read_lasts_until_the_graph_ends(report):
    made, alive = [], []

    @torch.library.custom_op("meshfuse_test::watch", mutates_args=())
    def watch(x: torch.Tensor) -> torch.Tensor:
        alive.append([not storage.expired() for storage in made])
        made.append(torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage()))
        return x + 1

    watch.register_fake(torch.empty_like)

    def function(x, side):
        y = x * 2
        with side:
            z = watch(y)
        return watch(z)

    compiled(function, report)(torch.ones(3), LoggedStream(device="cpu"))
    assert alive == [[], [True]]


def test_each_call_takes_the_current_stream(monkeypatch):
    """PyTorch tells its stream through a table of C functions. A copy of that table tells these."""
    name, api = b"dlpack_exchange_api", ctypes.pythonapi
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    real = pointer_in(("PyCapsule_GetPointer", api))(torch.Tensor.__dlpack_c_exchange_api__, name)
    table = (ctypes.c_void_p * 7)(*(ctypes.c_void_p * 7).from_address(real))
    handles = iter([0x1000, 0x1000, 0x2000])  # to bind, and for each run

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))
    def current_stream(kind, ordinal, stream):
        stream[0] = next(handles)
        return 0

    table[6] = ctypes.cast(current_stream, ctypes.c_void_p)
    capsule = capsule_of(("PyCapsule_New", api))(table, name, None)
    monkeypatch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", capsule)

    seen = []
    f = mf.Fusion()
    note_stream = mf.ExternalOp("note_stream", "a->a", lambda call: seen.append(call.stream))
    f.output("y", note_stream(f.input("x", mf.DType.F32, [4]))[0])
    calls = BoundCalls(mf.Executor(f, open_device("cpu")))
    for _ in range(2):
        calls({"x": torch.ones(4)}, {}, {})
    assert seen == [0x1000, 0x2000]


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("how", ["fusion", "around the call", "inside the graph"])
def test_work_waits_for_a_busy_side_stream(how, report):
    side = torch.cuda.Stream()

    def double_on_side(x):
        with torch.cuda.stream(side):
            return x * 2

    double = fusion(lambda x: x * 2) if how == "fusion" else compiled(lambda x: x * 2, report)
    fast = compiled(double_on_side, report)
    x = randn(1024)
    for value in (1, 2):  # the first call compiles, which gives the stream time to drain
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
            x.fill_(value)
            y = None if how == "inside the graph" else double(x)
        y = fast(x) if y is None else y
        torch.cuda.synchronize()
        assert y.unique().tolist() == [2 * value]
