"""Runs an executor on PyTorch's tensors, current stream and allocator."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

import meshfuse as mf
from meshfuse.torch.plain_memory import arrived, in_plain_memory

DTYPES = {
    torch.float64: mf.DType.F64,
    torch.float32: mf.DType.F32,
    torch.float16: mf.DType.F16,
    torch.bfloat16: mf.DType.BF16,
    torch.float8_e4m3fn: mf.DType.F8E4M3,
    torch.float8_e5m2: mf.DType.F8E5M2,
    torch.int64: mf.DType.I64,
    torch.int32: mf.DType.I32,
    torch.int16: mf.DType.I16,
    torch.int8: mf.DType.I8,
    torch.uint8: mf.DType.U8,
    torch.bool: mf.DType.Bool,
}
TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}

Layout = tuple[Sequence[int], Sequence[int]]  # a shape and its strides

_KEPT_CALLS = 256

# As `as_strided`, but from the tensor's own first element, unknown to autograd, and several times as fast.
reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]


def dtype_of(dtype: torch.dtype) -> mf.DType:
    if dtype not in DTYPES:
        raise mf.Error(f"meshfuse has no {dtype}")
    return DTYPES[dtype]


def open_device(device: torch.device | str) -> mf.Device:
    """The GPU of a CUDA device, or the emulator for the CPU."""
    device = torch.device(device)
    if device.type == "cpu":
        return _open(mf.DeviceKind.Emulator, -1)
    if device.type == "cuda":
        return _open(
            mf.DeviceKind.Cuda, torch.cuda.current_device() if device.index is None else device.index
        )
    raise mf.Error(f"meshfuse takes CUDA and CPU tensors, not those on {device}")


@functools.cache
def _open(kind: mf.DeviceKind, ordinal: int) -> mf.Device:
    return mf.Device.open(kind, ordinal)


def native_calls(device: mf.Device) -> mf.TorchCalls:
    """An empty cache of calls that run on PyTorch's current stream, and take their memory from PyTorch."""
    return mf.TorchCalls(device, TORCH_DTYPES, _KEPT_CALLS)


class BoundCalls:
    """Runs an executor on this rank's pieces, and keeps a bound call for each layout and size."""

    def __init__(self, executor: mf.Executor) -> None:
        self._executor = executor
        self._calls = native_calls(executor.device)
        self._inputs = dict.fromkeys(x.name for x in executor.planner.fusion.inputs)
        self._outputs = [output.name for output in executor.outputs]
        self._overwritten = {x.name: x.into for x in executor.outputs if x.into is not None}
        self._name_lists: dict[tuple[tuple[str, ...], ...], int] = {}

    def __call__(
        self,
        inputs: dict[str, torch.Tensor],
        sizes: Mapping[str, int],
        scalars: Mapping[str, float],
        layouts: Mapping[str, Layout] | None = None,
    ) -> dict[str, torch.Tensor]:
        """Empties `inputs`, so that a tensor that nothing else holds is freed after its last use.

        An output that overwrites an input is that input. One without a layout gets what suits the kernels.
        `layouts` must follow from the sizes and the inputs' shapes.
        """
        if not inputs.keys() <= self._inputs.keys():
            unknown, known = min(inputs.keys() - self._inputs.keys()), ", ".join(self._inputs)
            raise mf.Error(f"the program has no input named '{unknown}'; its inputs are [{known}]")
        overwritten = {output: inputs[name] for output, name in self._overwritten.items() if name in inputs}
        tensors: list[Any] = list(map(inputs.get, self._inputs))
        inputs.clear()
        names = tuple(sizes), tuple(scalars), tuple(layouts or ())
        key = self._name_lists.setdefault(names, len(self._name_lists)), *sizes.values()
        numbers = tuple(scalars.values())
        with torch._C._DisableAutocast():  # for the functions of external steps
            results = self._calls.run(tensors, key, numbers)
            if results is None:
                request = mf.TorchRequest(sizes, list(scalars), layouts or {})
                results = self._bind_and_run(tensors, key, numbers, request)
        if overwritten:
            torch.autograd.graph.increment_version(overwritten.values())
        return {
            name: x for name, x in zip(self._outputs, results, strict=True) if x is not None
        } | overwritten

    def _bind_and_run(
        self, tensors: list[Any], key: tuple[int, ...], scalars: tuple[float, ...], request: mf.TorchRequest
    ) -> list[Any]:
        targets = set(self._overwritten.values())
        written = []
        for i, name in enumerate(self._inputs):
            if tensors[i] is None:
                continue
            tensors[i] = arrived(tensors[i])
            if name in targets and tensors[i]._is_zerotensor():
                raise mf.Error(f"'{name}' is a zero tensor, which has no memory to overwrite")
            if name in targets:
                written.append((tensors[i], in_plain_memory(name, tensors[i])))
            tensors[i] = written[-1][1] if name in targets else in_plain_memory(name, tensors[i])
        results = self._calls.bind_and_run(tensors, key, scalars, self._executor, request)
        for given, plain in written:
            if plain is not given:
                given.copy_(plain)
            torch.autograd.graph.increment_version(given)
        return results


def run(
    executor: mf.Executor,
    inputs: Mapping[str, torch.Tensor],
    *,
    sizes: Mapping[str, int] | None = None,
    scalars: Mapping[str, float] | None = None,
) -> dict[str, torch.Tensor]:
    """Runs on this rank's pieces. An output that overwrites an input is that input.

    Nothing is copied, but for an input that is lazily negated or misaligned.
    """
    if torch.is_grad_enabled():
        for name, tensor in inputs.items():
            if tensor.requires_grad:
                raise mf.Error(
                    f"input '{name}' requires grad, and a fusion has no derivative: call it under "
                    "torch.no_grad() or in a torch.autograd.Function"
                )
    return BoundCalls(executor)(dict(inputs), sizes or {}, scalars or {})
