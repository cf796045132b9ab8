"""Dropout that fuses: PyTorch's generator draws one seed, and the kernel makes the mask from it."""

from collections.abc import Callable, Sequence

import torch

import meshfuse as mf
from meshfuse.torch.tensors import open_device, run

SEEDS = 2**62


@torch.library.custom_op("meshfuse::rand", mutates_args=())
def rand(seed: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Uniform f32 in [0, 1). This body runs only where the op is left out of every fusion."""
    fusion = mf.Fusion()
    values = fusion.rand(shape, fusion.input("seed", mf.DType.I64, []))
    fusion.output("values", values, order=range(len(shape)))
    return run(mf.Executor(fusion, open_device(seed.device)), {"seed": seed})["values"]


@rand.register_fake
def _rand_shape(seed: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return seed.new_empty(shape, dtype=torch.float32)


def scale_of_kept(p: float) -> float:
    """What keeps the mean as it was, when a share `p` of the elements is dropped."""
    return 1 / (1 - p) if p < 1 else 0.0


def dropout_from(
    uniform_like: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor, p: float, train: bool | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """`native_dropout`, with a mask made of the numbers that `uniform_like` draws."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = uniform_like(x) >= p
    return x * kept * scale_of_kept(p), kept


def philox_dropout(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    return dropout_from(lambda x: rand(torch.randint(SEEDS, (), device=x.device), x.shape), x, p, train)
