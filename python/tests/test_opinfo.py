"""PyTorch's own samples of every op that the backend fuses, against eager. --all-opinfos runs them all."""

import collections

import torch
from functorch.compile import aot_function
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from meshfuse.torch import Report
from meshfuse.torch.compiler.backend import compile_graph
from meshfuse.torch.compiler.decompositions import decompositions

NAMES = """
    abs add amax amin any arange argmax argmin bitwise_and bitwise_not bitwise_or bitwise_xor cat ceil clamp
    clamp_min clone constant_pad_nd cos div.floor_rounding div.no_rounding_mode div.trunc_rounding eq erf exp
    exp2 expand expm1 flip float floor floor_divide fmod full full_like gather ge gt index_add index_put
    index_select isinf isnan le log log10 log1p log2 log_softmax logical_and logical_not logical_or
    logical_xor lt max.reduction_no_dim max.reduction_with_dim maximum mean min.reduction_no_dim
    min.reduction_with_dim minimum mul native_layer_norm ne neg nn.functional.embedding nn.functional.gelu
    nn.functional.relu nn.functional.silu permute pow reciprocal remainder repeat round rsqrt scalar_tensor
    scatter select sigmoid sign sin slice slice_scatter softmax split_with_sizes sqrt squeeze sub sum tanh
    trunc unsqueeze var var_mean view __getitem__
""".split()  # noqa: SIM905
QUICK = {"add", "argmin", "cat", "index_put", "log_softmax", "nn.functional.gelu", "slice", "var_mean"}
QUICK_SAMPLES = 4

OPS = {op.full_name: op for op in op_db if op.full_name in NAMES}

# For each OpInfo with samples that are left to PyTorch, the reasons allowed. Their results are still compared.
LEFT_TO_PYTORCH = {}

fused_ops = collections.Counter()


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        names = NAMES if metafunc.config.getoption("all_opinfos") else sorted(QUICK)
        cases = [(name, dtype) for name in names for dtype in dtypes_of(OPS[name])]
        metafunc.parametrize(("name", "dtype"), cases, ids=str)


def dtypes_of(op):
    """The bitwise ops take no floats."""
    return [x for x in (torch.float32, torch.bfloat16) if op.supports_dtype(x, "cpu")] or [torch.int32]


def run_compiled(function, tensors, report):
    def compiler(module, example_inputs):
        return compile_graph(module, example_inputs, report)

    return aot_function(function, compiler, decompositions=decompositions())(*tensors)


def test_samples_match_eager(name, dtype, request):
    op = OPS[name]
    torch.manual_seed(0)
    samples = [(s.input, s.args, s.kwargs) for s in op.sample_inputs("cpu", dtype)]
    if not request.config.getoption("all_opinfos"):
        samples = samples[:: max(len(samples) // QUICK_SAMPLES, 1)][:QUICK_SAMPLES]

    def all_samples(*tensors):
        given = iter(tensors)
        filled = tree_map_only(torch.Tensor, lambda _: next(given), samples)
        results = [op(first, *args, **kwargs) for first, args, kwargs in filled]
        # PyTorch would make a bare view itself; the copy makes a kernel read through it.
        return [x.clone() if x._is_view() else x for x in tree_leaves(results)]

    tensors = [x for x in tree_leaves(samples) if isinstance(x, torch.Tensor)]
    report = Report()
    actual = run_compiled(all_samples, tensors, report)
    expected = all_samples(*tensors)

    for i, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        torch.testing.assert_close(got, wanted, equal_nan=True, msg=lambda text, i=i: f"result {i}: {text}")
    assert report.fused.total() > 0
    assert {reason for _, reason in report.unsupported} <= LEFT_TO_PYTORCH.get(name, set()), str(report)
    fused_ops.update(report.fused)
    request.node.user_properties.append(("samples", len(samples)))
