#!/usr/bin/env python3
"""Times meshfuse beside a device copy, torch.compile, eager PyTorch and JAX, and checks every result.

Without a GPU it rehearses at small sizes, on the emulator and the CPU, and shows no time or rate.
"""

import argparse
import contextlib
import functools
import importlib.metadata
import itertools
import json
import os
import statistics
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

import torch_peers
from meshfuse_program import DTYPES, Program
from on_gpu_tables import CONTENDERS, report
from suite import PATTERNS, Case, Record, add_cases_option, host_calls, select
from torch_patterns import Outputs

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
WARM_UPS, REPEATS = (6, 31) if ON_GPU else (1, 2)
INPUT_SETS = 2  # used in turn; the smallest is 256 MiB, five times an H100's L2
TOLERANCES = {"f32": 1e-4, "bf16": 1e-2, "f8e4m3": 2.5e-2}

InputSets = list[list[torch.Tensor]]


@dataclass(frozen=True)
class Contender:
    outputs: Callable[[], Outputs]  # for the first set of inputs
    enqueue: Callable[[int], object]  # makes the current stream's next event follow one more run


def median_seconds(enqueue: Callable[[int], object]) -> float:
    """Between events on a stream that never runs dry, so the host's time is left out."""
    events: list[Any] = []
    for run in range(WARM_UPS + REPEATS):
        enqueue(run % INPUT_SETS)
        events.append(torch.cuda.Event(enable_timing=True) if ON_GPU else HostEvent())
        events[-1].record()
    events[-1].synchronize()
    return (
        float(statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events[WARM_UPS - 1 :])))
        / 1e3
    )


class HostEvent:
    """What a rehearsal uses in place of a CUDA event."""

    def record(self) -> None:
        self.seconds = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "HostEvent") -> float:
        return 1e3 * (end.seconds - self.seconds)


def copy_rate() -> float:
    """Bytes read plus bytes written, a second."""
    sources = torch.randn(INPUT_SETS, 2**28 if ON_GPU else 2**10, device=DEVICE)
    target = torch.empty_like(sources[0])
    return 2 * target.nbytes / median_seconds(lambda i: target.copy_(sources[i]))


def random_inputs(program: Program) -> list[torch.Tensor]:
    def draw(declared: Record) -> torch.Tensor:
        shape, dtype = declared["shape"], DTYPES[declared["dtype"]]
        first_shape = program.inputs[0]["shape"]
        if limit := {"labels": first_shape[-1], "tokens": first_shape[0], "packed": 256}.get(
            declared["name"]
        ):
            return torch.randint(limit, shape, dtype=dtype, device=DEVICE)
        values = torch.randn(shape, dtype=dtype, device=DEVICE)
        return values.abs() + 0.1 if declared["name"] in ("variance", "inverse_rms") else values

    return [draw(declared) for declared in program.inputs]


def with_meshfuse(program: Program, sets: InputSets) -> Contender:
    memories = [program.memory_for(inputs) for inputs in sets]
    return Contender(lambda: program.run(memories[0]), lambda i: program.run(memories[i]))


def with_torch(function: Callable[..., Outputs], sets: InputSets) -> Contender:
    return Contender(lambda: function(*sets[0]), lambda i: function(*sets[i]))


def with_torch_compile(function: Callable[..., Outputs], sets: InputSets) -> Contender:
    torch.compiler.reset()
    # On a CPU, Inductor would spend minutes in the C++ compiler.
    backend = "inductor" if ON_GPU else "aot_eager"
    return with_torch(torch.compile(function, backend=backend, dynamic=False, fullgraph=True), sets)


def with_jax(workload: str, sets: InputSets) -> Contender:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # it shares the GPU's memory with PyTorch
    import jax

    import jax_peers

    function = jax_peers.function_of(workload)
    arguments = [[jax.numpy.from_dlpack(tensor) for tensor in inputs] for inputs in sets]
    running: deque[jax.Array] = deque()

    def outputs() -> Outputs:
        return tuple(from_dlpack(y.astype("float32")) for y in function(*arguments[0]))

    def enqueue(i: int) -> None:
        # JAX has a stream of its own, and exporting a result makes ours wait for that run. Exporting an
        # earlier one keeps the GPU busy even where that blocks the host.
        running.append(function(*arguments[i])[-1])
        if len(running) > 2:
            from_dlpack(running.popleft())

    return Contender(outputs, enqueue)


def check(program: Program, outputs: Outputs, expected: Outputs) -> None:
    for declared, output, reference in zip(program.outputs, outputs, expected, strict=True):
        if output.shape != reference.shape:
            raise RuntimeError(f"{declared['name']} has shape {output.shape}, not {reference.shape}")
        wanted, tolerance = reference.float(), TOLERANCES[declared["dtype"]]
        error = output.float() - wanted
        overall, worst = float(error.norm() / wanted.norm()), float(error.abs().max() / wanted.abs().max())
        if not (overall <= tolerance and worst <= 4 * tolerance):
            raise RuntimeError(
                f"{declared['name']} is wrong: relative error {overall:.2g}, at worst {worst:.2g}"
            )


@dataclass(frozen=True)
class Ledger:
    """The figures so far. Each is saved as None before it is measured, so that after a crash or a hang
    another process can go on from the next one."""

    results: Record
    files: list[Path]

    def save(self) -> None:
        for path in self.files:
            unfinished = path.with_name(path.name + ".part")
            unfinished.write_text(json.dumps(self.results, indent=1) + "\n")
            unfinished.replace(path)

    def enter(self, figures: Record, key: str, label: str, measure: Callable[[], object]) -> None:
        """The lines in brackets are those that tools/gpu_check follows."""
        if key in figures:
            return
        figures[key] = None
        self.save()
        print(f"[started] {label}", file=sys.stderr, flush=True)
        try:
            figures[key] = measure()
        except Exception:
            traceback.print_exc(limit=-3)
            if ON_GPU:
                torch.cuda.synchronize()  # raises after a fault, which would fail all that follows
        self.save()
        print(f"[{'failed' if figures[key] is None else 'passed'}] {label}", file=sys.stderr, flush=True)


def measure(case: Case, contender_name: str) -> float:
    function = torch_peers.function_of(case.workload)
    with contextlib.closing(Program(case, ON_GPU)) as program:
        torch.manual_seed(0)  # the same for every contender, but afresh: an optimizer changes its inputs
        sets = [random_inputs(program) for _ in range(INPUT_SETS)]
        expected = function(
            *(x.to(torch.float32, copy=True) if x.is_floating_point() else x for x in sets[0])
        )
        contenders: dict[str, Callable[[], Contender]] = {
            "meshfuse": lambda: with_meshfuse(program, sets),
            "torch.compile": lambda: with_torch_compile(function, sets),
            "eager": lambda: with_torch(function, sets),
            "JAX": lambda: with_jax(case.workload, sets),
        }
        contender = contenders[contender_name]()
        check(program, contender.outputs(), expected)
        return median_seconds(contender.enqueue)


def empty_results() -> Record:
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    versions = ", ".join(f"{name} {installed.get(name, 'missing')}" for name in ("torch", "triton", "jax"))
    machine = f"{torch.cuda.get_device_name() if ON_GPU else 'no GPU'}; {versions}"
    return {"machine": machine, "rehearsal": not ON_GPU, "copy_rate": copy_rate(), "cases": {}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_cases_option(parser)
    parser.add_argument("--contenders", nargs="*", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no case after this long")
    parser.add_argument(
        "--json", type=Path, help="write the figures here after each case; not in a rehearsal"
    )
    parser.add_argument("--progress", type=Path, help="keep the figures here, and skip those that it has")
    options = parser.parse_args()
    start, cases = time.monotonic(), select(options.cases)
    if ON_GPU:
        torch.cuda.set_stream(torch.cuda.Stream())
    resumes = options.progress is not None and options.progress.exists()
    results = json.loads(options.progress.read_text()) if resumes else empty_results()
    ledger = Ledger(results, [path for path in (options.progress, options.json if ON_GPU else None) if path])
    ledger.enter(results, "calls", "host time of a call", lambda: host_calls(ON_GPU))
    for case in cases:
        if time.monotonic() - start > options.seconds:
            break
        seconds = results["cases"].setdefault(case.name, {})
        for name in options.contenders:
            if name == "JAX" and case in PATTERNS:
                continue
            ledger.enter(seconds, name, f"{case.name} with {name}", functools.partial(measure, case, name))
    print(report(results))
    if unreached := [case.name for case in cases if case.name not in results["cases"]]:
        raise SystemExit(f"error: time ran out before {' '.join(unreached)}")
    if results["calls"] is None or any(None in results["cases"][case.name].values() for case in cases):
        raise SystemExit("error: some runs failed or were wrong")


if __name__ == "__main__":
    main()
