"""The measures of one compiler on one model. Each needs a process of its own."""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import fx
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import meshfuse as mf
from torch_host_time import host_seconds
from training_step import inductor_steps, meshfuse_steps, models
from training_step.fake_gpu import with_gpu_attention
from training_step.steps import Sizes, Step

RANKS = 4


class _Counted(BaseException):
    """Ends a call between compiling and running. Dynamo would wrap an Exception."""


def steps_of(function: Callable[[], object], side: str, from_data: int) -> list[list[Step]]:
    """By graph. The function is compiled and not run, and each size that depends on data is `from_data`."""
    compiler = meshfuse_steps if side == "meshfuse" else inductor_steps
    graphs: list[list[Step]] = []

    def count(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        graphs.extend(compiler.compile_to_steps(module, inputs, Sizes(from_data)))
        raise _Counted

    both_passes = torch._functorch.config.patch(force_non_lazy_backward_lowering=True)
    with both_passes, with_gpu_attention(), contextlib.suppress(_Counted):
        torch.compile(function, backend=count, fullgraph=True)()
    return graphs


def _listing(side: str, model: str, mesh: DeviceMesh | None) -> dict[str, Any]:
    shape = models.FULL[model]
    loss, tokens = models.loss_of(models.full_size(model, mesh)), _batch(shape)
    graphs = steps_of(lambda: loss(tokens), side, shape.tokens_per_expert)
    return {
        name: [dataclasses.astuple(step) for step in steps]
        for name, steps in zip(("forward", "backward"), graphs, strict=True)
    }


def steps(side: str, model: str) -> dict[str, Any]:
    return _listing(side, model, None)


def parallel_steps(side: str, model: str) -> dict[str, Any]:
    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    return _listing(side, model, init_device_mesh("cpu", (RANKS,)))


def _cpu_seconds() -> float:
    """With those of the compilers that have been called."""
    return sum(os.times()[:4])


def peak_bytes(call: Callable[[], object]) -> int:
    """The most that the call holds at once of PyTorch's allocator."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as trace:
        call()
    profile: Any = trace.profiler
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def _training_step(side: str, model: str, shape: models.Shape) -> Callable[[torch.Tensor], object]:
    torch.manual_seed(0)
    module = models.MODELS[model](shape)
    loss = models.compiled(models.loss_of(module), side)
    parameters = list(module.parameters())
    return lambda tokens: torch.autograd.grad(loss(tokens), parameters)


def _batch(shape: models.Shape) -> torch.Tensor:
    return torch.randint(shape.vocabulary, (shape.batch, shape.length))


def run(side: str, model: str) -> dict[str, Any]:
    """With the caches that the environment names. All calls have one batch, so only the first compiles."""
    step = functools.partial(_training_step(side, model, models.SMALL), _batch(models.SMALL))
    start = _cpu_seconds()
    step()
    middle = _cpu_seconds()
    step()
    first, second = middle - start, _cpu_seconds() - middle
    return {"compile_seconds": first - second, "peak_bytes": peak_bytes(step)}


def host(model: str) -> dict[str, float]:
    """By side. The emulator does nothing, so that it leaves the CPU's caches as a GPU would."""
    mf.skip_emulation(True)
    batch = _batch(models.TINY)
    calls = {
        side: functools.partial(_training_step(side, model, models.TINY), batch) for side in models.OPTIONS
    }
    with _random_routing(models.TINY):
        return host_seconds(calls)


@contextlib.contextmanager
def _random_routing(shape: models.Shape) -> Iterator[None]:
    """With no kernels there are no masks. So on both sides, `nonzero` gives each expert random tokens."""
    choices = torch.randint(models.EXPERTS, (97, shape.batch * shape.length, models.EXPERTS_PER_TOKEN))
    routings = itertools.cycle([(chosen == 0).nonzero() for chosen in choices])
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("nonzero", lambda mask: next(routings), "CPU")
        yield
