"""meshfuse.torch.distribute in one process. dtensor_ranks.py and the Llama example give it DTensors."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from compiling import DEVICE, randn, tensor
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import meshfuse as mf
from meshfuse.torch import distribute, record_plans


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_as_eager(function, *arguments, parameters=(), **tolerances):
    variables = [*parameters, *(x for x in arguments if isinstance(x, torch.Tensor) and x.requires_grad)]
    got, expected = distribute(function)(*arguments), function(*arguments)
    assert_close(got, expected, **tolerances)
    cotangent = torch.randn_like(expected)
    gradients = (torch.autograd.grad(y, variables, cotangent, allow_unused=True) for y in (got, expected))
    assert_close(*gradients, **tolerances)


def step_kinds(function, *shapes):
    """Of the forward pass, in bf16."""
    with FakeTensorMode(allow_non_fake_inputs=True), record_plans() as plans:
        function(*(torch.empty(shape, dtype=torch.bfloat16) for shape in shapes))
    return [step.kind for step in plans[0].steps]


def stopped_gradients(x):
    with torch.no_grad():
        scale = x.t().abs().sum()
    return x * x.detach()[0] * scale + x.data


def writes_in_place(x):
    y = torch.empty(3, 5, device=x.device)
    y[:, :4] = x
    y[:, 4] = tensor([1.0, 2.0, 3.0])
    y[0].mul_(2)
    return y.add_(1).relu_()


def clipped_behind_autograds_back(x):
    y = x * 2
    y.detach().clamp_(0, 1)
    return y


def group_norm(x):
    return F.group_norm(x, 1, x[0], x[1])


def at_corners(x):
    x = x * tensor([[0.0], [1.0], [200.0]])  # ties, a norm of 0, and values whose exp overflows
    return F.softplus(x) + F.elu(x) + x.norm(dim=1, keepdim=True) + x.max(1, keepdim=True).values


def padded_lookup(x):
    return F.embedding(tensor([0, 2, 2, 1]), x, padding_idx=1, scale_grad_by_freq=True)


def ignored_class(x):
    return F.cross_entropy(F.rms_norm(x, [4]).t()[None], tensor([[1, 3, 0]]), ignore_index=3)


@pytest.mark.parametrize(
    "function",
    [
        stopped_gradients,
        writes_in_place,
        clipped_behind_autograds_back,
        group_norm,
        at_corners,
        padded_lookup,
        ignored_class,
    ],
)
def test_gradients_are_eagers(function):
    assert_as_eager(function, randn(3, 4, requires_grad=True))


def test_a_mask_that_is_an_argument_is_spelled_out():
    def attend(q, k, mask):
        return F.scaled_dot_product_attention(q, k, k, mask, enable_gqa=True)

    mask = tensor([[True, False, True], [False, False, False]])
    with pytest.warns(UserWarning, match=r"test_distribute\.py:\d+ has dropout, or a mask"):
        assert_as_eager(
            attend, randn(1, 4, 2, 2, requires_grad=True), randn(1, 2, 3, 2, requires_grad=True), mask
        )


def test_a_checkpoint_is_taken_with_a_warning():
    with pytest.warns(UserWarning, match="limit what it keeps with saved_bytes"):
        assert_as_eager(lambda x: checkpoint(torch.sin, x, use_reentrant=False), randn(3, requires_grad=True))


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.mask = nn.Buffer(torch.ones(32, 32).tril())

    def forward(self, x):
        mask = torch.zeros(16, 16, dtype=x.dtype).masked_fill(self.mask[:16, :16] == 0, -torch.inf)
        return F.scaled_dot_product_attention(x, x, x, mask)


def test_a_causal_mask_keeps_the_fused_step_until_its_buffer_changes():
    model = distribute(Masked())
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert step_kinds(model, (2, 2, 16, 8)) == ["attention"]
    model.module.mask[0, 5] = 1
    with pytest.warns(UserWarning, match="not known to be causal"):
        assert "attention" not in step_kinds(model, (2, 2, 16, 8))


def test_pytorchs_own_transformer_layer_keeps_the_fused_step():
    layer = nn.TransformerEncoderLayer(16, 2, 8, dropout=0, batch_first=True, dtype=torch.bfloat16)
    assert step_kinds(distribute(layer), (2, 4, 16)).count("attention") == 1


def test_statistics_modes_and_frozen_weights_follow_eager():
    eager = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)).to(DEVICE)
    eager[2].weight = eager[0].weight
    model, x = distribute(copy.deepcopy(eager)), randn(6, 4)

    def state(module):
        module.zero_grad()
        y = module(x)
        y.sin().sum().backward()
        return y, [p.grad for p in module.parameters()], list(module.buffers())

    assert_close(state(model), state(eager))
    for module in (model, eager):
        list(module.eval().parameters())[1].requires_grad_(False)
    assert_close(state(model), state(eager))


def test_python_runs_again_only_for_what_is_new():
    runs, layer = [], nn.Linear(4, 4).to(DEVICE)

    def function(x, *, scale=1):
        runs.append(x.shape)
        return {"y": layer(x) * scale, "scale": scale}

    distributed, x = distribute(function), randn(3, 4)
    with torch.no_grad():
        for arguments, options in [
            ((x,), {}),
            ((x + 1,), {}),
            ((x,), {"scale": 2}),
            ((x[:2],), {}),
            ((x,), {}),
        ]:
            assert_close(distributed(*arguments, **options)["y"], layer(*arguments) * options.get("scale", 1))
        assert len(runs) == 3
        layer.bias = nn.Parameter(randn(4))
        assert_close(distributed(x), {"y": layer(x), "scale": 1})
    assert len(runs) == 4


def test_parameters_can_be_updated_under_no_grad():
    weight = nn.Parameter(tensor([1.0, 2.0]))
    with torch.no_grad():
        distribute(lambda rate: weight.mul_(rate).sum())(tensor(0.5))
    assert weight.tolist() == [0.5, 1]


def test_autocast_chooses_the_dtypes():
    layer = nn.Linear(4, 8).to(DEVICE)
    loss = torch.autocast(DEVICE, torch.bfloat16)(lambda x: F.cross_entropy(layer(x), tensor([0, 7, 2])))
    assert_as_eager(loss, randn(3, 4), parameters=list(layer.parameters()), rtol=0.02, atol=0.01)
    model = distribute(layer)
    with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16):
        assert model(randn(3, 4)).dtype == torch.bfloat16
    with torch.no_grad():
        assert model(randn(3, 4)).dtype == torch.float32


def test_random_numbers_have_their_distributions():
    def draw(x):
        return torch.stack([torch.randn_like(x), torch.empty_like(x).uniform_(-2, 4), torch.bernoulli(x)])

    samples = distribute(draw)(torch.full((4096,), 0.25, device=DEVICE))
    assert_close(samples.mean(1), tensor([0, 1, 0.25]), atol=0.1, rtol=0)
    assert_close(samples.var(1), tensor([1, 3, 0.1875]), atol=0, rtol=0.1)


def test_dropout_draws_anew_and_its_gradient_has_its_mask():
    model, x = distribute(nn.Dropout(0.75)), torch.ones(256, device=DEVICE, requires_grad=True)
    y = model(x)
    assert set(y.tolist()) == {0, 4} and 40 < y.count_nonzero() < 90 and not torch.equal(y, model(x))
    assert_close(torch.autograd.grad(y.sum(), x), (y,))
    assert torch.equal(model.eval()(x), x)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: -gradient)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda x: x.cumprod(0),
            r"aten\.cumprod at .*test_distribute\.py:\d+: meshfuse has no aten\.cumprod",
        ),
        (lambda x: x if x.sum() > 0 else -x, r"test_distribute\.py:\d+: a shape or Python's control flow"),
        (lambda x: x[x > 0], "would depend on a tensor's values"),
        (lambda x: Reversed.apply(x) + 1, r"autograd\.Function Reversed at .*test_distribute\.py"),
        (lambda x: x.to_sparse(), "not a dense tensor"),
        (lambda x: (x * 2).register_hook(print), "register_hook"),
        (nn.Sequential(nn.Identity(), nn.Conv1d(3, 1, 1)).to(DEVICE), r"aten\.convolution in 1 at"),
    ],
)
def test_what_cannot_be_taken_is_named(function, message):
    with pytest.raises(mf.Error, match=message):
        distribute(function)(randn(3, 4, requires_grad=True))


def test_no_fake_tensor_stays_in_a_module():
    class Remembering(nn.Module):
        last = None

        def forward(self, x):
            self.last = x + 1
            return self.last

    module = Remembering()
    with pytest.raises(mf.Error, match="assignment of a tensor to 'last'"):
        distribute(module)(randn(2))
    assert module.last is None
