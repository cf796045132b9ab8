"""Runs an executor on PyTorch's tensors, current stream and allocator."""

import functools
from collections.abc import Mapping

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


def capsules_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, object]:
    return {name: torch.to_dlpack(tensor) for name, tensor in tensors.items()}


class _Launch:
    """PyTorch's stream and memory for one call."""

    def __init__(self, executor: mf.Executor) -> None:
        on_gpu = executor.device.kind == mf.DeviceKind.Cuda
        self.executor = executor
        self.device = torch.device("cuda", executor.device.ordinal) if on_gpu else torch.device("cpu")
        self.stream = torch.cuda.current_stream(self.device).cuda_stream if on_gpu else 0
        self.blocks: dict[int, torch.Tensor] = {}

    def allocate(self, size: int) -> object:
        block = torch.empty(size, dtype=torch.uint8, device=self.device)
        self.blocks[block.data_ptr()] = block
        return torch.to_dlpack(block)

    def own(self, view: mf.DeviceTensor) -> torch.Tensor:
        """An ordinary tensor on the block that `view` was allocated in."""
        dtype = TORCH_DTYPES[view.dtype]
        if 0 in view.shape:
            return torch.empty(view.shape, dtype=dtype, device=self.device)
        storage = self.blocks[view.address].untyped_storage()
        return torch.empty(0, dtype=dtype, device=self.device).set_(storage, 0, view.shape, view.strides)

    def finish(self) -> None:
        # The emulator has run already, so it costs nothing to raise a bad index now, as PyTorch would.
        if self.device.type == "cpu":
            self.executor.synchronize()


def run_into(
    executor: mf.Executor,
    inputs: Mapping[str, torch.Tensor],
    outputs: Mapping[str, torch.Tensor],
    sizes: Mapping[str, int],
    scalars: Mapping[str, float],
) -> None:
    """All the tensors must be in plain memory."""
    launch = _Launch(executor)
    executor.run_into(
        capsules_of(inputs),
        capsules_of(outputs),
        sizes=sizes,
        scalars=scalars,
        stream=launch.stream,
        allocator=launch.allocate,
    )
    launch.finish()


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
    outputs = executor.outputs
    given = {name: arrived(x) for name, x in inputs.items()}
    for output in outputs:
        if output.into in given and given[output.into]._is_zerotensor():
            raise mf.Error(f"'{output.into}' is a zero tensor, which has no memory to overwrite")
    plain = {name: in_plain_memory(name, x) for name, x in given.items()}
    launch = _Launch(executor)
    views = executor.run(
        capsules_of(plain),
        sizes=sizes or {},
        scalars=scalars or {},
        stream=launch.stream,
        allocator=launch.allocate,
    )
    results = {}
    for output in outputs:
        if output.name not in views:
            continue
        if output.into is None:
            results[output.name] = launch.own(views[output.name])
            continue
        if plain[output.into] is not given[output.into]:
            given[output.into].copy_(plain[output.into])
        results[output.name] = inputs[output.into]
        torch.autograd.graph.increment_version([inputs[output.into], given[output.into]])
    launch.finish()
    return results
