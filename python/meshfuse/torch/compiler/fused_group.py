"""One group of a compiled graph, at run time.

A fusion is built for the sizes that PyTorch traced, and may serve fewer sizes than PyTorch's graph does.
`F.pad(x, (0, -n % 4))` has a gradient that cuts `-n % 4` elements off. Traced at n = 6 that is a cut, and
the fusion refuses n = 8, where nothing is cut. The group then builds a second fusion, for n = 8, and each
later call takes the first fusion that accepts it. A call that no fusion can serve goes back to PyTorch.
"""

import contextlib
from collections import Counter
from collections.abc import Hashable
from typing import Any

import sympy
import torch

import meshfuse as mf
from meshfuse.torch.compiler.program import Call, Program
from meshfuse.torch.compiler.region import Region
from meshfuse.torch.compiler.rules import UnsupportedError
from meshfuse.torch.compiler.sizes import Symbols, check_64_bits
from meshfuse.torch.compiler.translation import Translation
from meshfuse.torch.plain_memory import arrived, in_plain_memory
from meshfuse.torch.tensors import open_device, run_into

_REMEMBERED_SIZES = 1024


class FusedGroup(torch.nn.Module):
    """Takes sizes, scalars and tensors by name, and returns tensors with the strides PyTorch expects."""

    def __init__(
        self, region: Region, symbols: Symbols, shared: dict[Hashable, Program], handed_back: Counter[str]
    ) -> None:
        """`shared` has the programs of the whole graph. `handed_back` counts PyTorch's calls, by reason."""
        super().__init__()
        self._region = region
        self._symbols = symbols
        self._shared = shared
        self._handed_back = handed_back
        translation = region.translate(symbols, symbols.examples)
        self.dims, self.scalars, self.inputs = translation.dims, translation.scalars, translation.inputs
        self.programs = [self._share(translation)]
        self._calls: dict[tuple[int, ...], Call | str] = {}  # by sizes; a string is why PyTorch runs them

    def forward(
        self, sizes: dict[str, int], scalars: dict[str, Any], inputs: dict[str, torch.Tensor]
    ) -> list[torch.Tensor]:
        numbers = {name: x.item() if isinstance(x, torch.Tensor) else x for name, x in scalars.items()}
        try:
            check_64_bits(*sizes.values(), *numbers.values())
            tensors = {name: in_plain_memory(name, arrived(x)) for name, x in inputs.items()}
        except (UnsupportedError, mf.Error) as refusal:
            return self._hand_back(str(refusal), sizes, scalars, inputs)

        key = tuple(sizes.values())
        call = self._calls.get(key)
        if call is None:
            if len(self._calls) >= _REMEMBERED_SIZES:
                self._calls.clear()
            call = self._calls[key] = self._plan(sizes, tensors)
        if isinstance(call, str):
            return self._hand_back(call, sizes, scalars, inputs)

        outputs = call.allocate_outputs()
        run_into(call.program.executor, tensors, outputs, call.dims, numbers)
        for name in call.program.overwritten:
            if tensors[name] is not inputs[name]:
                inputs[name].copy_(tensors[name])
        return list(outputs.values())

    def _plan(self, sizes: dict[str, int], inputs: dict[str, torch.Tensor]) -> Call | str:
        open_device(self._region.device)  # that there is no driver is an error, and no reason to hand back
        for program in self.programs:
            with contextlib.suppress(mf.Error):
                return program.plan(sizes, inputs)
        try:
            examples = self._symbol_values(sizes)
            program = self._share(self._region.translate(self._symbols, examples))
            call = program.plan(sizes, inputs)
        except (UnsupportedError, mf.Error) as refusal:
            return str(refusal)
        self.programs.append(program)
        return call

    def _share(self, translation: Translation) -> Program:
        program = Program(translation, self._region)
        return self._shared.setdefault(program.key(), program)

    def _symbol_values(self, sizes: dict[str, int]) -> dict[sympy.Symbol, int]:
        return {symbol: sizes[name] for name, symbol in self.dims.items()}

    def _hand_back(
        self, reason: str, sizes: dict[str, int], scalars: dict[str, Any], inputs: dict[str, torch.Tensor]
    ) -> list[torch.Tensor]:
        self._handed_back[reason] += 1
        arguments = {node: scalars[name] for name, node in self.scalars.items()}
        arguments |= {node: inputs[name] for name, node in self.inputs.items()}
        return self._region.run_in_pytorch(arguments, self._symbol_values(sizes))
