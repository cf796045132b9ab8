"""PyTorch's own samples of every op that the backend fuses, against eager. --all-opinfos runs them all."""

import pytest
import torch
from compiling import DEVICE
from functorch.compile import aot_function
from torch import fx
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

from meshfuse.torch.compiler.backend import compile_graph
from meshfuse.torch.compiler.fusing.roles import Role, assign_roles
from meshfuse.torch.compiler.graph.sizes import Symbols
from meshfuse.torch.compiler.rules import RULES
from meshfuse.torch.compiler.settings import Settings
from meshfuse.torch.compiler.tracing.decompositions import decompositions

pytest.importorskip("expecttest")  # PyTorch's own test modules import it
from torch.testing._internal.common_methods_invocations import op_db

NAMES = """
    abs add amax amin any arange argmax argmin bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor cat ceil clamp clone constant_pad_nd cos cumsum div.floor_rounding
    div.no_rounding_mode div.trunc_rounding eq erf exp exp2 expand expm1 flip float floor floor_divide fmod
    full full_like gather ge gt index_add index_copy index_put index_select isinf isnan le log log10 log1p
    log2 log_softmax logical_and logical_not logical_or logical_xor logsumexp lt max.reduction_no_dim
    max.reduction_with_dim maximum mean min.reduction_no_dim min.reduction_with_dim minimum mul
    native_layer_norm ne neg nn.functional.embedding nn.functional.gelu nn.functional.relu nn.functional.silu
    permute pow reciprocal remainder repeat roll round rsqrt scalar_tensor scatter scatter_add select sigmoid
    sign sin slice slice_scatter softmax sort split_with_sizes sqrt squeeze sub sum tanh topk trunc unsqueeze
    var var_mean view where __getitem__ addmm bmm mm index_fill
""".split()  # noqa: SIM905
QUICK = {"add", "argmin", "cat", "index_put", "log_softmax", "nn.functional.gelu", "slice", "var_mean"}
QUICK |= {"cumsum", "mm", "scatter", "topk"}
QUICK_SAMPLES = 4

OPS = {op.full_name: op for op in op_db if op.full_name in NAMES}

# Some samples of these are left to PyTorch, for the reasons given. Their results are still compared.
LEFT_TO_PYTORCH = {
    "addmm": {"it adds more than a bias, which PyTorch does within the matmul"},
    "index_put": {"the index is a mask"},
    "nn.functional.embedding": {"meshfuse has no such op"},  # embedding_renorm, for max_norm
    "scatter": {"it multiplies elements, and meshfuse only adds to them or replaces them"},
}

# In bf16 these are compared with eager's f32 result, rounded once.
EAGER_ROUNDS_EARLY = {
    "log_softmax": "the CPU kernel rounds to bf16 midway",
    "native_layer_norm": "the CPU kernel gives 0.001 for a row of one element, where the answer is 0",
}


def stable_sort(x, dim=-1, descending=False, stable=None):
    return x.sort(dim=dim, descending=descending, stable=True)


def stable_topk(x, k, dim=-1, largest=True, sorted=True):
    return [y.narrow(dim, 0, k) if x.ndim else y for y in stable_sort(x, dim, largest)]


# Eager may give equal values in any order. meshfuse gives the stable one, which these ask eager for.
IN_STABLE_ORDER = {"sort": stable_sort, "topk": stable_topk}

translated = set()


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        names = NAMES if metafunc.config.getoption("all_opinfos") else sorted(QUICK)
        cases = [(name, dtype) for name in names for dtype in dtypes_of(OPS[name])]
        metafunc.parametrize(("name", "dtype"), cases, ids=str)


def dtypes_of(op):
    """The bitwise ops take no floats."""
    return [x for x in (torch.float32, torch.bfloat16) if op.supports_dtype(x, DEVICE)] or [torch.int32]


def run_compiled(function, tensors):
    """Its results, and why each op that meshfuse did not run was left, by reason."""
    left = {}

    def compiler(module, example_inputs):
        roles, reasons = assign_roles(module.graph, Symbols(module.graph))
        left.update({reason: node.target for node, reason in reasons.items()})
        translated.update(
            node.target for node, role in roles.items() if role not in (Role.EAGER, Role.EXTERNAL)
        )
        return compile_graph(module, example_inputs, Settings())

    return aot_function(function, compiler, decompositions=decompositions())(*tensors), left


def naming_no_place_twice(x, args, kwargs):
    """A sample of `scatter` with other indices: of two values for one place, either may win."""
    dim, index, source = args
    if x.ndim > 0 and "reduce" not in kwargs:
        lengths = [x.shape[dim] if d == dim % x.ndim else n for d, n in enumerate(index.shape)]
        places = torch.rand(lengths, device=x.device).argsort(dim)
        index = places.narrow(dim, 0, index.shape[dim]).to(index.dtype)
    return x, (dim, index, source), kwargs


def test_samples_match_eager(name, dtype, request):
    op = OPS[name]
    torch.manual_seed(0)
    samples = [(s.input, s.args, s.kwargs) for s in op.sample_inputs(DEVICE, dtype)]
    if name == "__getitem__":  # a mask makes the result's shape depend on data, which only Dynamo traces
        samples = [
            s for s in samples if not any(getattr(x, "dtype", None) == torch.bool for x in tree_leaves(s))
        ]
    if name == "scatter":
        samples = [naming_no_place_twice(*sample) for sample in samples]
    if not request.config.getoption("all_opinfos"):
        samples = samples[:: max(len(samples) // QUICK_SAMPLES, 1)][:QUICK_SAMPLES]

    def all_samples(*tensors, op=op):
        given = iter(tensors)
        filled = tree_map_only(torch.Tensor, lambda _: next(given), samples)
        results = [op(first, *args, **kwargs) for first, args, kwargs in filled]
        # PyTorch would make a bare view itself; the copy makes a kernel read through it.
        return [x.clone() for x in tree_leaves(results)]

    tensors = [x for x in tree_leaves(samples) if isinstance(x, torch.Tensor)]
    actual, left = run_compiled(all_samples, tensors)
    expected = all_samples(*tensors, op=IN_STABLE_ORDER.get(name, op))
    if name in EAGER_ROUNDS_EARLY:
        exact = all_samples(*(x.float() if x.dtype == dtype else x for x in tensors))
        expected = [x.to(like.dtype) for x, like in zip(exact, expected, strict=True)]

    for i, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        torch.testing.assert_close(got, wanted, equal_nan=True, msg=lambda text, i=i: f"result {i}: {text}")
    assert left.keys() <= LEFT_TO_PYTORCH.get(name, set()), left
    request.node.user_properties.append(("samples", len(samples)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_overloads_that_no_sample_reaches(dtype):
    """Gradients and decompositions use these."""
    aten = torch.ops.aten
    others = (aten.pow.Scalar, aten.index_fill.int_Scalar)  # which do not take a tensor and then a number
    with_numbers = [op for op in RULES if op.name().endswith("Scalar") and op not in others]

    def all_ops(x, index):
        return [
            *(op(index if "bitwise" in op.name() or "shift" in op.name() else x, 2) for op in with_numbers),
            aten.pow.Scalar(2, x),
            *(op.Scalar_Tensor(37, index) for op in (aten.bitwise_left_shift, aten.bitwise_right_shift)),
            *(op.Tensor(index - 9, index) for op in (aten.__lshift__, aten.__rshift__)),
            x.view(torch.int32 if dtype == torch.float32 else torch.int16) + 1,
            aten.clamp.default(x, -1, 2.5),
            aten.copy.default(x, index),
            aten.scatter.value(x, 1, index, 7),
            aten.alias.default(x) + torch.tensor([1.0, 2.0, 3.0], device=x.device),
            torch.ops.prims.convert_element_type.default(x, torch.float16),
        ]

    arguments = [torch.arange(-4, 5, dtype=dtype).view(3, 3), torch.tensor([[2], [0], [1]])]
    arguments = [x.to(DEVICE) for x in arguments]
    actual, left = run_compiled(all_ops, arguments)
    torch.testing.assert_close(actual, all_ops(*arguments))
    assert not left


def test_rules_that_tracing_a_sample_does_not_reach():
    """Their ops are decomposed, lack a CPU kernel, or are put in a graph by Dynamo or by a pass."""
    aten = torch.ops.aten
    torch.manual_seed(0)
    x, w = torch.randn(2, 16, 16, device=DEVICE)
    bias, scale = torch.randn(16, device=DEVICE), torch.tensor(0.5, device=DEVICE)
    x16, w16, x8, w8 = (y.to(dtype) for dtype in (torch.bfloat16, torch.float8_e4m3fn) for y in (x, w))
    product16, product8 = x16.float() @ w16.float(), x8.float() @ w8.float().t()
    cases = [
        (aten._softmax.default, (x, 1, False), x.softmax(1)),
        (aten._log_softmax.default, (x, 1, False), x.log_softmax(1)),
        (aten.addmm.default, (bias, x, w), x @ w + bias),
        (aten.linear.default, (x, w, bias), x @ w.t() + bias),
        (aten.mm.dtype, (x16, w16, torch.float32), product16),
        (aten.bmm.dtype, (x16[None], w16[None], torch.float32), product16[None]),
        (aten._scaled_mm.default, (x8, w8.t(), scale, scale, None, None, torch.float32), product8 / 4),
        (torch.ops.prims.fma.default, (x, 0.25, w), x * 0.25 + w),
        (aten.copy_.default, (torch.zeros_like(x), bias), bias.expand(16, 16)),
    ]
    graph, mode, tensors, results = fx.Graph(), FakeTensorMode(), [], []

    def placeholder(tensor):
        tensors.append(tensor)
        node = graph.placeholder(f"x{len(tensors)}")
        node.meta["val"] = mode.from_tensor(tensor)
        return node

    operands = [tree_map_only(torch.Tensor, placeholder, args) for _, args, _ in cases]
    for (op, _, expected), args in zip(cases, operands, strict=True):
        results.append(graph.call_function(op, args))
        results[-1].meta["val"] = mode.from_tensor(expected.contiguous())
    graph.output(results)

    roles, reasons = assign_roles(graph, Symbols(graph))
    assert not reasons
    translated.update(node.target for node in roles)
    actual = compile_graph(fx.GraphModule({}, graph), tensors, Settings())(tensors.copy())
    torch.testing.assert_close(list(actual), [expected for _, _, expected in cases])


def test_every_rule_was_sampled(request):
    if not request.config.getoption("all_opinfos"):
        pytest.skip("needs --all-opinfos")
    # meshfuse's own ops are for dropout, collectives and `distribute`, and are tested with those.
    assert not [op for op in RULES.keys() - translated if op.namespace in ("aten", "prims")]
