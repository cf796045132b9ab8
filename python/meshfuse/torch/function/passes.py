"""One fusion of a program, run on this rank's pieces."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import is_fake

import meshfuse as mf
from meshfuse.torch.function.call import example_of
from meshfuse.torch.function.graph_op import call_in_graph
from meshfuse.torch.process_group import connect
from meshfuse.torch.tensors import BoundCalls, open_device

# Not a context variable, since autograd runs a GPU's backward pass on a thread of its own.
_recordings: dict[object, tuple[int | None, list[mf.PlanDescription]]] = {}


@contextlib.contextmanager
def record_plans(rank: int | None = None) -> Iterator[list[mf.PlanDescription]]:
    """Lists the plan of each pass that a fused function or a distributed module runs meanwhile.

    It is that of `rank` in the mesh's group, by default this one. Fake tensors will do, so a model of any
    size can be planned without its memory or its other ranks.
    """
    key = object()
    _recordings[key] = rank, []
    try:
        yield _recordings[key][1]
    finally:
        del _recordings[key]


@dataclass(frozen=True)
class Place:
    """Where a program runs, and the options that it is planned with."""

    device: torch.device
    group: dist.ProcessGroup | None
    options: Mapping[str, Any]

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()


class Pass:
    def __init__(self, fusion: mf.Fusion, place: Place) -> None:
        self.fusion = fusion
        self.place = place
        self.inputs = [x.name for x in fusion.inputs]

    @functools.cached_property
    def executor(self) -> mf.Executor:
        device, group = self.place.device, self.place.group
        on = open_device(device) if group is None else connect(device, group)
        return mf.Executor(self.fusion, on, **self.place.options)

    @functools.cached_property
    def calls(self) -> BoundCalls:
        return BoundCalls(self.executor)

    @functools.cached_property
    def planner(self) -> mf.Planner:
        """Needs no device, unlike the executor's."""
        return mf.Planner(self.fusion, **self.place.options)

    def __call__(
        self, pieces: dict[str, torch.Tensor], sizes: Mapping[str, Any], scalars: Mapping[str, Any]
    ) -> dict[str, torch.Tensor]:
        """Empties `pieces`, so that a tensor that nothing else holds is freed after its last use."""
        is_traced = any(map(is_fake, pieces.values()))
        inputs = {name: pieces[name] for name in self.inputs}
        pieces.clear()
        if not is_traced:
            self.record(sizes)
            return self.calls(inputs, sizes, scalars)
        if not torch.compiler.is_compiling():  # a graph records when it runs
            self.record({name: example_of(n) for name, n in sizes.items()})
        return call_in_graph(self, inputs, sizes, scalars)

    def record(self, sizes: Mapping[str, int]) -> None:
        for rank, plans in _recordings.values():
            asked = self.place.rank if rank is None else rank
            plans.append(self.planner.describe(asked, sizes=sizes, links=self.place.options["links"]))
