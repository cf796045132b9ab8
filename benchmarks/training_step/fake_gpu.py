"""An H100 that is not there, for compiling without running.

Autograd cannot trace CUDA tensors without a driver, even fake ones. So a step is traced on the CPU, with the
GPU's attention op. meshfuse always plans for a GPU. Inductor does once its graph's fake tensors are on one.
"""

import contextlib
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves

_DEVICE = torch.device("cuda", 0)
_H100 = SimpleNamespace(
    name="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
)


def _cudnn_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
    return torch.ops.aten._scaled_dot_product_cudnn_attention(
        query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale
    )[0]


@contextlib.contextmanager
def with_gpu_attention() -> Iterator[None]:
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("scaled_dot_product_attention", _cudnn_attention, "AutogradCPU")
        yield


@contextlib.contextmanager
def on_fake_gpu(module: fx.GraphModule, inputs: Sequence[Any]) -> Iterator[None]:
    """Rewrites `module` for good. The fake tensors go back, since AOTAutograd still needs them."""
    for node in module.graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda x: _DEVICE if isinstance(x, torch.device) else x
        )
    module.recompile()
    values = tree_leaves([list(inputs), [node.meta.get("val") for node in module.graph.nodes]])
    tensors = [x for x in values if isinstance(x, FakeTensor)]
    for x in tensors:
        x.fake_device = _DEVICE
    with (
        mock.patch("torch.cuda.get_device_properties", return_value=_H100),
        mock.patch("torch.cuda.current_device", return_value=0),
        mock.patch("torch._dynamo.device_interface.CudaInterface.get_device_properties", return_value=_H100),
        mock.patch("torch._inductor.compile_fx._check_triton_bf16_support"),
        mock.patch("torch._inductor.scheduler.has_triton", return_value=True),
    ):
        yield
    for x in tensors:
        x.fake_device = torch.device("cpu")
