"""The host's time for a compiled call, for meshfuse and for Inductor, without a GPU.

    python benchmarks/torch_host_time.py [--rounds N]

A call's host time is its wall time less the time of what a GPU would run, on both sides. For meshfuse that is
the emulator's kernels, matmuls and copies. For Inductor's CPU back end it is each generated kernel and each
matmul, from the call in its wrapper to the return, so PyTorch's dispatch of a matmul is taken out too. The
cost of those timers is measured and subtracted. Neither figure has a driver's or cuBLAS's time in it, and
both have all of the ops that PyTorch runs, such as attention.
"""

import argparse
import contextlib
import gc
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch._inductor.codecache import PyCodeCache
from torch._inductor.select_algorithm import extern_kernels

import meshfuse as mf

LINKS = 16
WIDTH = 8
NEW_SIZES = 100
_MATMULS = ("mm", "addmm", "bmm", "baddbmm")


class _InductorKernels:
    """Times the kernels of all that Inductor has compiled so far."""

    def __init__(self) -> None:
        self._inside = 0.0
        self._calls = 0
        self._timer_seconds = 0.0
        self._timer_seconds = min(self._cost_of_timer() for _ in range(21))

    def seconds(self) -> float:
        return self._inside + self._calls * self._timer_seconds

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        kernels: list[tuple[object, str]] = [(extern_kernels, name) for name in _MATMULS]
        kernels += [
            (m, name) for m in PyCodeCache.modules for name in vars(m) if name.startswith("cpp_fused")
        ]
        with contextlib.ExitStack() as patches:
            for owner, name in kernels:
                patches.enter_context(mock.patch.object(owner, name, self._timer(getattr(owner, name))))
            yield

    def _timer(self, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = kernel(*args, **kwargs)
            self._inside += time.perf_counter() - start
            self._calls += 1
            return result

        return timed

    def _cost_of_timer(self, repeats: int = 200) -> float:
        """What a timer adds outside the span that it measures."""
        timed, inside, start = self._timer(max), self._inside, time.perf_counter()
        for _ in range(repeats):
            timed(0, 1, 2)
        return (time.perf_counter() - start - (self._inside - inside)) / repeats


def host_seconds(
    calls: Mapping[str, Callable[[], object]], rounds: int = 20, calls_in_round: int = 10
) -> dict[str, float]:
    """The host time of each call, which may be a whole training step and of either backend.

    Each is warmed up first. They then take turns, so that a change in the machine's load meets them all. The
    least time counts, since on a busy machine most calls are interrupted.
    """
    for call in calls.values():
        call()
        call()
    kernels = _InductorKernels()
    samples: dict[str, list[float]] = {name: [] for name in calls}
    with kernels.timed(), _no_collections():
        for _ in range(rounds):
            for name, call in calls.items():
                for _ in range(calls_in_round):
                    before = mf.emulator_seconds() + kernels.seconds()
                    wall = _wall_seconds(call)
                    samples[name].append(wall - (mf.emulator_seconds() + kernels.seconds() - before))
    return {name: min(times) for name, times in samples.items()}


def _wall_seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def chain(backend: str, trains: bool) -> Callable[[], object]:
    """A call of 16 matmuls, each followed by a kernel, and if it trains of their backward pass."""
    weights = [torch.randn(WIDTH, WIDTH, requires_grad=trains) for _ in range(LINKS)]

    @torch.compile(backend=backend, fullgraph=True)
    def forward(x: torch.Tensor) -> torch.Tensor:
        for w in weights:
            x = torch.tanh(x @ w)
        return x

    x, upstream = torch.randn(WIDTH, WIDTH), torch.randn(WIDTH, WIDTH)
    return (lambda: torch.autograd.grad(forward(x), weights, upstream)) if trains else (lambda: forward(x))


def on_new_sizes(backend: str) -> Callable[[], object]:
    """A forward call of the chain, with a number of rows that no earlier call has had."""
    weights = [torch.randn(WIDTH, WIDTH) for _ in range(LINKS)]

    def forward(x: torch.Tensor) -> torch.Tensor:
        for w in weights:
            x = torch.tanh(x @ w)
        return x

    fast = torch.compile(forward, backend=backend, fullgraph=True)
    inputs = [torch.randn(rows, WIDTH) for rows in range(NEW_SIZES + 20, 17, -1)]
    torch._dynamo.mark_dynamic(inputs[0], 0)
    return map(fast, inputs).__next__


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=50)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    print(f"| Chain of {LINKS} | meshfuse | Inductor | Inductor, with its kernels |\n|---|---|---|---|")
    for title, trains in (("Forward", False), ("Forward and backward", True)):
        calls = {backend: chain(backend, trains) for backend in ("meshfuse", "inductor")}
        times = list(host_seconds(calls, rounds).values())
        times.append(min(_wall_seconds(calls["inductor"]) for _ in range(10 * rounds)))
        print(f"| {title} | {' | '.join(f'{1e6 * seconds:.0f} µs' for seconds in times)} |")
    calls = {backend: on_new_sizes(backend) for backend in ("meshfuse", "inductor")}
    ours, theirs = host_seconds(calls, rounds=NEW_SIZES // 10).values()
    print(f"| Forward, at a new dynamic size | {1e6 * ours:.0f} µs | {1e6 * theirs:.0f} µs | |")


if __name__ == "__main__":
    main()
