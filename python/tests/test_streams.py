"""Work goes to the stream that the caller chose."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from compiling import DEVICE, compiled, randn

import meshfuse as mf
from meshfuse.torch import fusion, run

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
    executor = Mock(device=SimpleNamespace(kind=mf.DeviceKind.Cuda, ordinal=1), outputs=[])
    for handle in (0x1000, 0x2000):
        current_stream = Mock(return_value=SimpleNamespace(cuda_stream=handle))
        monkeypatch.setattr(torch.cuda, "current_stream", current_stream)
        run(executor, {})
        current_stream.assert_called_once_with(torch.device("cuda", 1))
        assert executor.run.call_args.kwargs["stream"] == handle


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
