"""What a compiled training step holds at once."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from compiling import DEVICE, check, compiled, peak_bytes, randn
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="the profiler is asked for the CPU's memory")


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_checkpointed_layers_are_computed_again_one_at_a_time(dropout, report):
    x = randn(256, 8)
    wide = 16 * x.nbytes

    def peak_of(depth):
        layers = [
            nn.Sequential(nn.RMSNorm(8), nn.Linear(8, 128), nn.SiLU(), nn.Dropout(dropout), nn.Linear(128, 8))
            for _ in range(depth)
        ]

        def loss(x):
            for layer in layers:
                x = x + checkpoint(layer, x, use_reentrant=False)
            return x.sum()

        fast = compiled(loss, report)
        return peak_bytes(lambda: fast(x).backward())

    assert peak_of(5) - peak_of(2) < wide / 2


def test_a_loss_holds_the_logits_or_their_gradient_and_never_both(report):
    x, w = randn(64, 8, dtype=torch.bfloat16), randn(2048, 8, dtype=torch.bfloat16, requires_grad=True)
    labels = torch.randint(2048, (64,))
    loss = compiled(lambda: F.cross_entropy(F.linear(x, w).float(), labels), report)
    logits = 64 * 2048 * 2
    assert logits < peak_bytes(lambda: torch.autograd.grad(loss(), w)) < 1.05 * logits + w.nbytes


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x.float().log_softmax(-1).gather(-1, i),
        lambda x, i: x.float().logsumexp(-1, keepdim=True) - x.gather(1, i),
    ],
    ids=["log_softmax", "logsumexp"],
)
def test_gathering_the_labels_needs_no_wide_gradient(function, report):
    logits, labels = randn(32, 2048, dtype=torch.bfloat16, requires_grad=True), torch.randint(2048, (32, 1))
    fast = compiled(function, report)

    def gradient(run):
        return torch.autograd.grad(run(logits, labels).sum(), logits)

    torch.testing.assert_close(gradient(fast), gradient(function))
    assert peak_bytes(lambda: gradient(fast)) < 1.1 * logits.nbytes


def test_a_saved_tensor_that_is_still_held_is_not_written_over(report):
    def function(x, w):
        h = x @ w
        return h.sin().sum(), h.detach()[1:]

    x, w = randn(128, 4), randn(4, 128, requires_grad=True)
    fast = compiled(function, report)
    (expected,) = torch.autograd.grad(function(x, w)[0], w)

    loss, kept = fast(x, w)
    torch.testing.assert_close((torch.autograd.grad(loss, w)[0], kept), (expected, (x @ w)[1:]))

    loss = fast(x, w)[0]
    for retain in True, False:
        torch.testing.assert_close(torch.autograd.grad(loss, w, retain_graph=retain)[0], expected)


def test_memory_that_pytorch_does_not_own_is_not_written_over(report):
    array = np.ones((128, 128), np.float32)
    # The emulator writes in place only to aligned memory.
    array = array.ravel()[-array.ctypes.data % 32 // 4 :][: 127 * 128].reshape(127, 128)
    w = randn(127, 128, requires_grad=True)
    loss = compiled(lambda x: (x * w).sum() * 3, report)(torch.from_numpy(array))
    loss.backward()
    assert (array == 1).all() and (w.grad == 3).all()


def test_gradients_that_are_written_in_place_are_right(report):
    def function(x, w):
        return F.layer_norm(F.gelu(x @ w) @ w, [128]).softmax(-1) @ w

    x, w = randn(96, 128, requires_grad=True), (randn(128, 128) / 11).requires_grad_()
    check(function, compiled(function, report), x, w)


def test_an_incoming_gradient_is_not_written_over(report):
    x, addresses = randn(128, 128, requires_grad=True), []
    y = compiled(lambda x: x * 2, report)(x)
    y.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
    (gradient,) = torch.autograd.grad(y.sin().sum(), x)
    assert gradient.data_ptr() != addresses[0]
