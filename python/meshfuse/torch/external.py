"""Functions of PyTorch tensors as the functions of external ops."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

import meshfuse as mf


def on_tensors(
    function: Callable[..., torch.Tensor | Sequence[torch.Tensor]],
) -> Callable[[mf.ExternalCall], None]:
    """An `ExternalOp`'s `run` or `reference`, from a function that maps the operands to the results.

    It runs on the call's stream, without autograd or autocast, and what it returns is copied. It must not
    keep its arguments, whose memory is only lent.
    """

    def run(call: mf.ExternalCall) -> None:
        kind, ordinal = call.results[0].__dlpack_device__()
        on_gpu = kind != torch.utils.dlpack.DLDeviceType.kDLCPU
        with (
            torch.cuda.stream(_stream(call.stream, ordinal)) if on_gpu else contextlib.nullcontext(),
            torch.no_grad(),
            torch.autocast("cuda" if on_gpu else "cpu", enabled=False),
        ):
            returned = function(
                *(torch.from_dlpack(x) if x.number is None else x.number for x in call.operands)
            )
            values = [returned] if isinstance(returned, torch.Tensor) else list(returned)
            # `copy_` would broadcast, and so hide a rule that does not fit the function.
            got, wanted = [list(x.shape) for x in values], [x.shape for x in call.results]
            if got != wanted:
                raise mf.Error(f"it must return tensors of the shapes {wanted}, and returned {got}")
            for result, value in zip(call.results, values, strict=True):
                torch.from_dlpack(result).copy_(value)

    return run


def pytorch_op(
    name: str,
    rule: str,
    function: Callable[..., Sequence[torch.Tensor]],
    result_types: Sequence[tuple[mf.DType, list[mf.Size]]],
    *,
    whole: str = "",
    flops: float = 0,
    strides: mf.ExternalStrides = mf.ExternalStrides.RowMajor,
) -> mf.ExternalOp:
    """An op for one place in one fusion, whose function returns new tensors of the given types.

    In a call from PyTorch those tensors become the step's results as they are. One is copied only if it has
    other strides than the plan chose, or shares memory with an operand or another result.
    """
    run: Any = on_tensors(function)
    run.returning_new_tensors = function  # the native call looks for this, and calls it in place of `run`
    return mf.ExternalOp(
        name,
        rule,
        run,
        whole=whole,
        result_types=lambda operands: list(result_types),
        strides=strides,
        flops=flops,
    )


def _stream(handle: int, ordinal: int) -> torch.cuda.Stream:
    """PyTorch would take a new stream from its pool for the handle 0."""
    if handle == 0:
        return torch.cuda.default_stream(ordinal)
    return torch.cuda.ExternalStream(handle, ordinal)
