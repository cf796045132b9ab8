"""The cache of traced graphs. `torch.compiler.reset` stands for a restart, except in the last test."""

import pytest
import torch
from compiling import DEVICE, check, compiled, randn
from torch._dynamo.utils import counters
from torch.fx.experimental.proxy_tensor import make_fx

import meshfuse as mf
from meshfuse.torch import Report
from meshfuse.torch.compiler.tracing import cache_key
from meshfuse.torch.compiler.tracing.cache import static_inputs_of
from meshfuse.torch.compiler.tracing.decompositions import decompositions
from meshfuse.torch.compiler.tracing.pickled_graph import pickle_graph, unpickle_graph


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def start(function, *arguments, **options):
    """Checks a first call against eager. Returns whether it hit, its report, and the compiled function."""
    torch.compiler.reset()
    counters.clear()
    report = Report()
    fast = compiled(function, report, **options)
    check(function, fast, *arguments)
    return counters["aot_autograd"]["autograd_cache_hit"] == 1, report, fast


def hits(function, *arguments, **options):
    return start(function, *arguments, **options)[0]


def square(x):
    return x * x


def test_a_hit_gives_the_same_fusions_and_report():
    def f(x):
        return (x * torch.tensor([1.0, 2.0, 3.0], device=DEVICE)).cumprod(0).sin()

    x = randn(2, 3, requires_grad=True)
    (first_hit, first, _), (second_hit, second, _) = start(f, x), start(f, x)
    assert (first_hit, second_hit) == (False, True)
    assert second.fused and second.unsupported and str(second) == str(first)
    assert [str(mf.Planner(x).describe()) for x in second.fusions] == [
        str(mf.Planner(x).describe()) for x in first.fusions
    ]


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
def test_a_pickled_graph_keeps_its_layouts_and_what_shares_memory(mode):
    def layouts(module):
        tensors = [x for node in module.graph.nodes if isinstance(x := node.meta.get("val"), torch.Tensor)]
        memories = [id(x.untyped_storage()) for x in tensors]
        return [
            str((x.dtype, x.device, x.shape, x.stride(), x.storage_offset(), memories.index(memory)))
            for x, memory in zip(tensors, memories, strict=True)
        ]

    module = make_fx(lambda x: (x[1:, ::2].t() > 0)[None], tracing_mode=mode)(randn(3, 6))
    assert layouts(unpickle_graph(pickle_graph(module))[0]) == layouts(module)


def test_a_backward_graph_is_stored_before_it_runs_and_compiled_when_it_does(report):
    x = randn(4, requires_grad=True)
    compiled(square, report)(x)
    assert len(report.fusions) == 1
    hit, report, fast = start(square, x)
    assert hit and len(report.fusions) == 2
    y = fast(x).sum()
    torch.testing.assert_close(*(torch.autograd.grad(y, x, retain_graph=True) for _ in range(2)))


def test_a_backward_graph_is_compiled_at_once_if_pytorch_is_told_so(report):
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        compiled(square, report)(randn(4, requires_grad=True))
    assert len(report.fusions) == 2


def test_a_graph_that_saves_a_tensor_of_its_own_may_be_retained():
    def f(x):
        return (x @ x).sin()

    x = randn(4, 4, requires_grad=True)
    for _ in range(2):
        y = start(f, x)[2](x).sum()
        torch.testing.assert_close(*(torch.autograd.grad(y, x, retain_graph=True) for _ in range(2)))


def test_a_hit_brings_back_the_guards_on_sizes():
    def f(x):
        return x[:, :4] * 2  # AOTAutograd's graph holds either for short rows or for long ones

    assert not hits(f, randn(3, 6, requires_grad=True), dynamic=True)
    hit, _, fast = start(f, randn(5, 9, requires_grad=True), dynamic=True)
    assert hit
    check(f, fast, randn(5, 2, requires_grad=True))
    assert counters["aot_autograd"]["autograd_cache_miss"] == 1
    assert hits(f, randn(7, 3, requires_grad=True), dynamic=True)


def test_a_hit_knows_which_inputs_a_cuda_graph_need_not_copy(monkeypatch):
    weight = torch.nn.Parameter(randn(4), requires_grad=False)
    seen = []
    monkeypatch.setattr(
        "meshfuse.torch.compiler.calls.cuda_graphs.why_not_recordable",
        lambda module: seen.append(static_inputs_of(module)) or "it is a test",
    )
    assert [hits(lambda x: x * weight, randn(4), cuda_graphs=True) for _ in range(2)] == [False, True]
    assert seen == [[1], [1]]


def test_nested_graphs_are_stored():
    layer = torch.compiler.nested_compile_region(lambda x: -x)

    def f(x):
        return layer(layer(x) * x)

    (first_hit, first, _), (second_hit, second, _) = start(f, randn(4)), start(f, randn(4))
    assert (first_hit, second_hit) == (False, True)
    assert second.fused["aten.neg.default"] and str(second) == str(first)


def test_sizes_that_depend_on_data_are_stored():
    def f(x):
        a, b = x.split([counts[0].item(), counts[1].item()])
        return x[x > 0] * 2 + a.sum() * b.sum()

    counts = torch.tensor([3, 5])
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        (first_hit, first, _), (second_hit, second, _) = start(f, randn(8)), start(f, randn(8))
    assert (first_hit, second_hit) == (False, True)
    assert second.fused and str(second) == str(first)


def test_whatever_changes_the_graph_is_a_miss(monkeypatch):
    def f(x):
        return torch.mm(x, x) + torch.ones(2, device=DEVICE)

    x = randn(2, 2)
    assert [hits(f, x) for _ in range(2)] == [False, True]
    assert not hits(f, x, fuse_dropout=True)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast(DEVICE, dtype):
            assert not hits(f, x)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert not hits(f, x)
    try:
        torch.set_default_dtype(torch.float64)
        assert not hits(f, x)
        torch.set_default_dtype(torch.float32)
        torch.use_deterministic_algorithms(True)
        assert not hits(f, x)
    finally:
        torch.set_default_dtype(torch.float32)
        torch.use_deterministic_algorithms(False)
    with monkeypatch.context() as patch:
        patch.delitem(decompositions(False), torch.ops.aten.ones.default)
        assert not hits(f, x)
    with monkeypatch.context() as patch:
        patch.setattr(cache_key, "_MESHFUSE", "edited")
        assert not hits(f, x)
    assert hits(f, x)


def test_arguments_that_overlap_in_another_way_are_a_miss(report):
    def f(a, b):
        a.mul_(2)
        return b + 1

    for pick in [lambda x: (x[:4], x[1:5].clone()), lambda x: (x[:4], x[1:5]), lambda x: (x[2:], x[1:5])]:
        torch.compiler.reset()
        x = randn(6)
        torch.testing.assert_close(compiled(f, report)(*pick(x.clone())), f(*pick(x)))


def test_equal_ops_from_another_line_do_not_take_its_origins():
    def other(x):
        return x * x

    x = randn(4)
    assert not hits(square, x)
    hit, report, _ = start(other, x)
    (step,) = mf.Planner(report.fusions[0]).describe().steps
    assert not hit and step.origins == [f"aten.mul at {__file__}:{other.__code__.co_firstlineno + 1}"]


def test_the_derivative_of_a_custom_op_is_never_stale():
    @torch.library.custom_op("cache_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    for slope in (2, 3):
        twice.register_autograd(lambda context, gradient, slope=slope: gradient * slope)
        assert not hits(lambda x: twice(x), randn(4, requires_grad=True))


@pytest.mark.parametrize(
    "switch",
    [
        lambda: torch.compiler.config.patch(force_disable_caches=True),
        lambda: torch._functorch.config.patch(enable_autograd_cache=False),
        lambda: torch._inductor.config.patch(fx_graph_cache=False),
    ],
)
@pytest.mark.filterwarnings("ignore:dynamo_pgo force disabled")
def test_pytorchs_switches_turn_it_off(switch, folder):
    with switch():
        assert [hits(square, randn(4)) for _ in range(2)] == [False, False]
    assert not list(folder.glob("aotautograd/*/*"))


def test_a_damaged_entry_is_a_miss(folder):
    x = randn(4)
    assert not hits(square, x)
    (entry,) = folder.glob("aotautograd/*/*")
    whole = entry.read_bytes()
    in_graph = whole.index(b"\x78\x01") + 200  # zlib's header
    flipped = whole[:in_graph] + bytes([whole[in_graph] ^ 1]) + whole[in_graph + 1 :]
    for damaged in (b"", whole[: len(whole) // 2], flipped):
        for file in entry.parent.iterdir():
            file.write_bytes(damaged)
        assert [hits(square, x) for _ in range(2)] == [False, True]


RANKS = """
import sys, torch, torch.distributed as dist
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

mesh = init_device_mesh("cpu", (2,))
whole = torch.arange(4.0)
x = distribute_tensor(whole, mesh, [Replicate()]).requires_grad_()
# Each rank's graph cuts out another half.
y = torch.compile(lambda x: (x * x).redistribute(mesh, [Shard(0)]), backend="meshfuse", fullgraph=True)(x)
y.sum().backward()
torch.testing.assert_close(y.full_tensor(), whole * whole)
torch.testing.assert_close(x.grad.full_tensor(), 2 * whole)
sys.stdout.write(f"hits: {counters['aot_autograd']['autograd_cache_hit']}\\n")
dist.destroy_process_group()
"""


@pytest.mark.skipif(torch.__version__ < "2.16", reason="its cache declines this graph of DTensors")
def test_ranks_share_a_folder_across_a_restart(torchrun, tmp_path, folder):
    script = tmp_path / "ranks.py"
    script.write_text(RANKS)
    assert torchrun(script, 2).count("hits: 0") == 2
    assert len(list(folder.glob("aotautograd/*"))) == 2
    assert torchrun(script, 2).count("hits: 1") == 2
