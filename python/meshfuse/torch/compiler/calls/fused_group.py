"""One group of a compiled graph, at run time.

A fusion is built for the sizes that PyTorch traced, and may serve fewer sizes than PyTorch's graph does.
`F.pad(x, (0, -n % 4))` has a gradient that cuts `-n % 4` elements off. Traced at n = 6 that is a cut, and
the fusion refuses n = 8, where nothing is cut. The group then builds a second fusion, for n = 8, and each
later call takes the first fusion that accepts it. A call that no fusion can serve goes back to PyTorch.

A group that communicates may go back only for a reason that all ranks share, which is its sizes. Otherwise
the other ranks would wait in meshfuse's collectives for one that is in PyTorch's, so the call fails on all.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Hashable
from typing import Any

import sympy
import torch

import meshfuse as mf
from meshfuse.torch.compiler.debugging.cliffs import warn_of_ops
from meshfuse.torch.compiler.fusing.program import Program
from meshfuse.torch.compiler.fusing.region import Region
from meshfuse.torch.compiler.fusing.translation import Translation
from meshfuse.torch.compiler.graph.sizes import Symbols, check_64_bits
from meshfuse.torch.compiler.rules import UnsupportedError
from meshfuse.torch.plain_memory import in_plain_memory, overlapping
from meshfuse.torch.tensors import native_calls, open_device

_REMEMBERED_SIZES = 1024
_MOST_COUNTED_REASONS = 64  # some name the sizes of their call

_Plan = tuple[mf.Executor, mf.TorchRequest]


class FusedGroup(torch.nn.Module):
    """Takes values for its `dims`, `scalars` and `inputs`, and returns tensors with the traced strides.

    It empties the list of inputs, so that each can be freed after the last step that reads it.
    """

    def __init__(
        self, region: Region, symbols: Symbols, shared: dict[Program, Program], handed_back: Counter[str]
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
        # By sizes and strides. A string is why PyTorch runs them.
        self._plans: dict[Hashable, _Plan | str] = {}

    @functools.cached_property
    def _calls(self) -> mf.TorchCalls:
        return native_calls(open_device(self._region.device))

    def forward(
        self, sizes: tuple[int, ...], scalars: tuple[Any, ...], inputs: list[torch.Tensor]
    ) -> list[Any]:
        results = self._calls.run(inputs, sizes, scalars)
        return self._run_slowly(sizes, scalars, inputs) if results is None else results

    __call__ = forward  # nothing hooks into it, and looking for hooks takes time

    def _run_slowly(
        self, sizes: tuple[int, ...], scalars: tuple[Any, ...], inputs: list[torch.Tensor]
    ) -> list[Any]:
        """For the first call with these sizes and strides, and for unusual tensors."""
        try:
            check_64_bits(*sizes)
        except UnsupportedError as refusal:
            return self._hand_back(str(refusal), sizes, scalars, inputs)
        try:
            check_64_bits(*scalars)
            tensors = [in_plain_memory(name, x) for name, x in zip(self.inputs, inputs, strict=True)]
        except (UnsupportedError, mf.Error) as refusal:
            self._fail_if_ranks_would_wait(str(refusal))
            return self._hand_back(str(refusal), sizes, scalars, inputs)

        # Dynamo does not guard against inputs that overlap. A step must not see another's write early.
        overwritten = set(self.programs[0].overwritten)
        written = [i for i, name in enumerate(self.inputs) if name in overwritten]
        for i in overlapping(tensors).intersection(written) if written else ():
            tensors[i] = tensors[i].detach().clone()

        layout = sizes, *(x.stride() for x in tensors)
        plan = self._plans.get(layout)
        if plan is None:
            if len(self._plans) >= _REMEMBERED_SIZES:
                self._plans.clear()
            plan = self._plan(sizes, tensors)
            if isinstance(plan, str) and self._communicates_at(sizes, tensors):
                self._fail_if_ranks_would_wait(plan)
            self._plans[layout] = plan
        if isinstance(plan, str):
            return self._hand_back(plan, sizes, scalars, inputs)

        copies = [(inputs[i], tensors[i]) for i in written if tensors[i] is not inputs[i]]
        inputs.clear()
        results = self._calls.bind_and_run(tensors, sizes, scalars, *plan)
        for given, copy in copies:
            given.detach().copy_(copy)
        return results

    def _plan(self, sizes: tuple[int, ...], inputs: list[torch.Tensor]) -> _Plan | str:
        if (ranks := self.programs[0].ranks) is not None:
            ranks.communicator()  # that it cannot be set up is an error, and no reason to hand back
        named = dict(zip(self.dims, sizes, strict=True))
        for program in self.programs:
            with contextlib.suppress(mf.Error):
                return program.executor, program.plan(named, self._calls, inputs)
        try:
            program = self._share(self._region.translate(self._symbols, self._symbol_values(sizes)))
            plan = program.executor, program.plan(named, self._calls, inputs)
        except (UnsupportedError, mf.Error) as refusal:
            return str(refusal)
        self.programs.append(program)
        return plan

    def _communicates_at(self, sizes: tuple[int, ...], inputs: list[torch.Tensor]) -> bool:
        """Whether another rank, whose tensors lie as usual, runs a fusion with collectives at these sizes."""
        if self.programs[0].ranks is None:
            return False
        return not isinstance(self._plan(sizes, [x.new_empty(x.shape) for x in inputs]), str)

    def _fail_if_ranks_would_wait(self, reason: str) -> None:
        if (ranks := self.programs[0].ranks) is None:
            return
        message = (
            f"rank {ranks.group.rank()} cannot run a fusion that has collectives, since {reason}. "
            'The option collectives="pytorch" leaves them to PyTorch'
        )
        ranks.communicator().abort(message)
        raise mf.Error(message)

    def _share(self, translation: Translation) -> Program:
        program = Program(translation, self._region)
        return self._shared.setdefault(program, program)

    def _symbol_values(self, sizes: tuple[int, ...]) -> dict[sympy.Symbol, int]:
        return dict(zip(self.dims.values(), sizes, strict=True))

    def _hand_back(
        self, reason: str, sizes: tuple[int, ...], scalars: tuple[Any, ...], inputs: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        is_counted = reason in self._handed_back or len(self._handed_back) < _MOST_COUNTED_REASONS
        self._handed_back[reason if is_counted else "other reasons"] += 1
        warn_of_ops(self._region.nodes, reason)
        arguments = dict(
            zip([*self.scalars.values(), *self.inputs.values()], [*scalars, *inputs], strict=True)
        )
        return self._region.run_in_pytorch(arguments, self._symbol_values(sizes))
