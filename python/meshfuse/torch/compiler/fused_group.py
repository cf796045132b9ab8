"""One group of a compiled graph, at run time."""

import functools
from typing import Any

import torch

import meshfuse as mf
from meshfuse.torch.compiler.translation import Translation, results_of
from meshfuse.torch.tensors import open_device, run_into


class FusedGroup(torch.nn.Module):
    """Takes sizes, scalars and tensors by name, and returns tensors with the strides PyTorch expects."""

    def __init__(self, translation: Translation, outputs: list[torch.fx.Node]) -> None:
        super().__init__()
        self.fusion = translation.fusion
        self.device = translation.device
        self._outputs = {}
        for i, node in enumerate(outputs):
            (like,) = results_of(node)
            self.fusion.output(f"y{i}", translation.value(node))
            self._outputs[f"y{i}"] = (
                like.dtype,
                translation.sizes(like.shape),
                translation.sizes(like.stride()),
            )
        self._layouts = functools.lru_cache(maxsize=64)(self._evaluate_layouts)

    @functools.cached_property
    def executor(self) -> mf.Executor:
        return mf.Executor(self.fusion, open_device(self.device))

    def key(self) -> tuple[torch.device, str, str]:
        """Equal for groups that can stand in for each other, as those of a model's layers do."""
        return self.device, mf.write_program(self.fusion), repr(self._outputs)

    def forward(
        self, sizes: dict[str, int], scalars: dict[str, Any], inputs: dict[str, torch.Tensor]
    ) -> list[torch.Tensor]:
        outputs = {
            name: torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
            for name, dtype, shape, strides in self._layouts(*sizes.items())
        }
        numbers = {name: x.item() if isinstance(x, torch.Tensor) else x for name, x in scalars.items()}
        run_into(self.executor, inputs, outputs, sizes, numbers)
        return list(outputs.values())

    def _evaluate_layouts(
        self, *sizes: tuple[str, int]
    ) -> list[tuple[str, torch.dtype, list[int], list[int]]]:
        values = dict(sizes)
        return [
            (name, dtype, [n.evaluate(values) for n in shape], [n.evaluate(values) for n in strides])
            for name, (dtype, shape, strides) in self._outputs.items()
        ]
