"""Tensors whose values do not simply lie at their address, under torch.compile and in `fusion`."""

import pytest
import torch
from compiling import DEVICE, assert_all_fused, compiled, randn, tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._pytree import tree_map_only

import meshfuse as mf
from meshfuse.torch import fusion


class Arriving(AsyncCollectiveTensor):
    """Its memory is filled only when it is waited for."""

    def trigger_wait(self):
        if not self.completed:
            self.elem.copy_(tensor([-2.0, -4.0]))
            self.completed = True
        return self.elem


class Boxed(torch.Tensor):
    """A subclass with no memory of its own."""

    def __new__(cls, inner):
        box = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        box.inner = inner
        return box

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(Boxed, lambda box: box.inner, (args, kwargs or {}))
        return op(*args, **kwargs)


def negated():
    return tensor([1 + 2j, 3 + 4j]).conj().imag


def misaligned():
    """Always on the CPU, as in a checkpoint that is mapped into memory."""
    x = torch.frombuffer(bytearray(9), dtype=torch.float32, offset=1)
    return x.copy_(torch.tensor([-2.0, -4.0]))


def arriving():
    return Arriving(tensor([0.0, 0.0]))


def zeros_without_storage():
    return torch._efficientzerotensor(2, device=DEVICE)


@pytest.mark.parametrize("make", [negated, misaligned, arriving])
def test_a_fusion_reads_and_overwrites_it(make):
    assert fusion(lambda a: a + 1)(make()).tolist() == [-1, -3]
    x = make()
    assert fusion(into=["a"])(lambda a: a * 10)(x) is x
    assert (x + 0).tolist() == [-20, -40]


def test_a_fusion_reads_a_zero_tensor_and_cannot_overwrite_it():
    assert fusion(lambda a: a + 1)(zeros_without_storage()).tolist() == [1, 1]
    with pytest.raises(mf.Error, match="'a' is a zero tensor"):
        fusion(into=["a"])(lambda a: a + 1)(zeros_without_storage())


def test_a_fusion_names_a_tensor_that_it_cannot_read():
    increment = fusion(lambda a: a + 1)
    with pytest.raises(mf.Error, match="'a' is a Boxed"):
        increment(Boxed(randn(2)))
    with pytest.raises(mf.Error, match="'a' has no dense memory"):
        increment(randn(2).to_sparse())
    with pytest.raises(mf.Error, match="'a' has no dense memory"):
        torch.vmap(increment)(randn(3, 2))


@pytest.mark.parametrize("make", [negated, misaligned])
def test_the_backend_reads_and_updates_it(make, report):
    def function(x):
        y = x[1:] + 1
        x *= 10
        return y

    x = make()
    assert compiled(function, report)(x).tolist() == [-3]
    assert (x + 0).tolist() == [-20, -40]
    assert report.fused and not report.handed_back


@pytest.mark.parametrize(
    ("make", "expected"), [(negated, [-4, -8]), (arriving, [-4, -8]), (zeros_without_storage, [0, 0])]
)
def test_the_backend_takes_it_as_a_gradient(make, expected, report):
    x = randn(2, requires_grad=True)
    (gradient,) = torch.autograd.grad(compiled(lambda x: x * 2, report)(x), x, make())
    assert (gradient + tensor(0.0)).tolist() == expected
    assert_all_fused(report)


def test_the_backend_hands_back_a_batch_of_gradients(report):
    x = randn(2, requires_grad=True)
    y = compiled(lambda x: x * 2, report)(x)
    (jacobian,) = torch.autograd.grad(y, x, torch.eye(2, device=DEVICE), is_grads_batched=True)
    assert jacobian.tolist() == [[2, 0], [0, 2]]
    assert report.handed_back.total() == 1


def test_the_backend_reads_a_conjugate_that_is_made_in_the_graph(report):
    assert compiled(lambda z: z.conj().imag * 2, report)(tensor([1 + 2j, 3 + 4j])).tolist() == [-4, -8]
    assert report.fused["aten.mul.Tensor"] == 1
