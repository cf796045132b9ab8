"""`mode="reduce-overhead"`. Without a GPU, graphs of fake CUDA tensors show what PyTorch's trees are told."""

import inspect
import runpy

import pytest
import torch
from compiling import DEVICE, randn
from test_docs import blocks_of
from torch._inductor import cudagraph_trees
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import meshfuse as mf
from meshfuse.torch.compiler.calls.cuda_graphs import compilers_for, why_not_recordable
from meshfuse.torch.compiler.settings import Settings


def traced(function, *devices, names=()):
    """The function's graph, on a fake vector for each device."""
    with FakeTensorMode(shape_env=ShapeEnv()):
        module = make_fx(function, tracing_mode="fake")(
            *(torch.empty(4, device=device) for device in devices)
        )
    for node, name in zip(module.graph.nodes, names, strict=False):
        node.name = name
    return module


@pytest.fixture
def handed(monkeypatch):
    """What the trees are given for each graph, by the names of this PyTorch's parameters."""
    calls = []

    def cudagraphify_impl(*args, **kwargs):
        calls.append(inspect.signature(cudagraph_trees.cudagraphify).bind(*args, **kwargs).arguments)
        return lambda arguments: "replayed"

    monkeypatch.setattr(cudagraph_trees, "cudagraphify_impl", cudagraphify_impl)
    return calls


def compilers(report=None):
    return compilers_for(lambda *_: lambda arguments: "launched", Settings(report, cuda_graphs=True))


@pytest.mark.parametrize(
    ("mode", "records"),
    [
        ("default", False),
        ("reduce-overhead", True),
        ("max-autotune", True),
        ("max-autotune-no-cudagraphs", False),
    ],
)
def test_a_mode_uses_cuda_graphs_where_inductors_does(mode, records):
    assert Settings.read({}, mode).cuda_graphs == records
    assert torch._inductor.list_mode_options(mode).get("triton.cudagraphs", False) == records


def test_an_unknown_mode_is_refused():
    with pytest.raises(mf.Error, match="no mode 'fast'; it has default, reduce-overhead"):
        Settings.read({}, "fast")


def test_cpu_tensors_run_as_usual_and_the_log_says_why(report, caplog):
    x, w = torch.randn(4, 4), torch.randn(4, 4, requires_grad=True)
    y = torch.compile(lambda: x @ w, backend="meshfuse", mode="reduce-overhead")()
    torch.testing.assert_close(torch.autograd.grad(y, w, x)[0], x.t() @ x)
    said = [record.getMessage() for record in caplog.records if record.name.startswith("meshfuse")]
    assert len(said) == 2 and "forward graph" in said[0] and "backward graph" in said[1]
    assert all(line.endswith("is on cpu") for line in said)


@pytest.mark.parametrize(
    ("function", "devices", "reason"),
    [
        (lambda x, y: (x * y.sum(),), ["cuda:0", "cpu"], "y_1 is on cpu"),
        (lambda x, y: (x.sin(), y.sin()), ["cuda:0", "cuda:1"], "it uses 2 GPUs"),
        (lambda x: (x * x.sum().item(),), ["cuda:0"], "makes the host wait"),
        (lambda x: (x.nonzero(),), ["cuda:0"], "its size depends on data"),
    ],
)
def test_what_a_replay_would_get_wrong_is_not_recorded(function, devices, reason, handed, report):
    forward, _, _ = compilers(report)
    assert forward(traced(function, *devices), [])([]) == "launched"
    assert not handed and reason in next(iter(report.not_recorded))


def test_a_float_that_changes_is_not_recorded():
    module = traced(lambda x, y: (x.sin(),), "cuda:0", "cuda:0")
    assert why_not_recordable(module) is None
    module.graph.find_nodes(op="placeholder")[1].meta["val"] = ShapeEnv().create_unbacked_symfloat()
    assert "y_1 is a number on the host" in why_not_recordable(module)


def test_the_trees_learn_the_static_and_the_mutated_inputs(handed):
    def update(x, weight, total):
        torch.ops.aten.copy_(total.view(2, 2), (x * weight).view(2, 2))
        return (x.sin(),)

    updating, product = (traced(f, *["cuda:1"] * 3) for f in (update, lambda x, y, z: (x * y * z,)))
    updating.meta["static_inputs"] = product.meta["static_inputs"] = [1, 2]
    forward, backward, inference = compilers()
    assert inference(updating, [])([]) == "replayed"
    forward(product, [])
    backward(traced(lambda x, y: (x * y,), "cuda:1", "cuda:1", names=["saved", "tangents_1"]), [])
    names = "static_input_idxs", "mutated_input_idxs", "device_index", "is_inference", "is_backward"
    assert [[call[name] for name in names] for call in handed] == [
        [[1, 2], (2,), 1, True, False],
        [[1, 2], (), 1, False, False],
        [[0], (), 1, False, True],
    ]


def test_a_backward_graph_follows_a_forward_graph_that_is_not_recorded(handed):
    forward, backward, _ = compilers()
    forward(traced(lambda x: (x.nonzero(),), "cuda:0"), [])
    assert backward(traced(lambda x: (x.sin(),), "cuda:0"), [])([]) == "launched" and not handed


def test_the_trees_hear_of_a_backward_graph_that_is_not_recorded(handed, monkeypatch):
    heard = []
    manager = type("Manager", (), {"set_to_running_backward": lambda: heard.append("backward")})
    monkeypatch.setattr(cudagraph_trees, "get_manager", lambda *args, **kwargs: manager)
    forward, backward, _ = compilers()
    forward(traced(lambda x: (x.sin(),), "cuda:0"), [])
    assert backward(traced(lambda x: (x.nonzero(),), "cuda:0"), [])([]) == "launched"
    assert heard == ["backward"]


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU, and MESHFUSE_TEST_DEVICE=cuda")
def test_training_steps_are_replayed(report):
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 16)).cuda()

    def loss(x):
        return model(x).cumprod(0).square().mean()

    fast = torch.compile(loss, backend="meshfuse", options={"cuda_graphs": True, "report": report})
    for _ in range(5):
        x = randn(4, 16)
        torch.compiler.cudagraph_mark_step_begin()
        actual, expected = (torch.autograd.grad(f(x), list(model.parameters())) for f in (fast, loss))
        torch.testing.assert_close(actual, expected)
        with torch.no_grad():
            for parameter, gradient in zip(model.parameters(), expected, strict=True):
                parameter -= 0.1 * gradient
    manager = cudagraph_trees.get_manager(torch.cuda.current_device(), create_if_none_exists=False)
    assert not report.not_recorded and manager.new_graph_id().id == 2  # one of each pass, recorded once


def test_the_block_of_the_page(root, report, tmp_path):
    (block,) = blocks_of(root / "docs/torch_calls.md")
    script = tmp_path / "page.py"
    script.write_text(block)
    assert runpy.run_path(str(script), run_name="calls_page")["report"].not_recorded.total() == 1
