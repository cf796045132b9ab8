#!/usr/bin/env python3
"""Measures all that needs no GPU, and prints each figure against its target."""

import argparse
import json
import os
import platform
import re
import resource
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import triton

import machine_code
from sharded_models import llama_layers
from suite import FOLDER, WORKLOADS, Case, Record, add_cases_option, host_calls, run_program, select
from triton_kernels import LAUNCHES, Launch, Pointer
from without_gpu_tables import TABLES

# Of each timing, of which the least counts. They go round the cases, since a shared machine is slow for
# seconds at a time.
REPEATS = 15


def code_figures(case: Case, kernels: list[machine_code.Kernel]) -> Record:
    figures = [machine_code.study(kernel) for kernel in kernels]
    traffic = sum(each.moved_bytes for each in figures) / case.necessary_bytes
    if traffic < 0.9:
        raise RuntimeError(f"{case.name}: the path followed moves only {traffic:.2f} of the necessary bytes")
    main = max(figures, key=lambda each: each.moved_bytes)
    opcodes: Counter[str] = Counter()
    for each in figures:
        opcodes.update(each.opcodes)
    return {
        "instructions": round(opcodes.total() / case.elements, 2),
        "opcodes": {name: round(count / case.elements, 2) for name, count in opcodes.most_common(8)},
        "traffic": round(traffic, 2),
        "registers": main.registers,
        "resident_threads": round(main.resident_threads),
        "bytes_in_flight": round(main.bytes_in_flight),
    }


def meshfuse_code(case: Case, folder: Path) -> Record:
    launches = run_program("kernel_facts", case.path, case.sizes(), folder)
    kernels = [
        machine_code.Kernel(
            folder / f"{launch['name']}.cubin",
            (folder / f"{launch['name']}.ptx").read_text(),
            launch["grid"],
            launch["block"],
            launch["shared_bytes"],
            [parameter["value"] for parameter in launch["parameters"]],
            [parameter["tensor_bytes"] for parameter in launch["parameters"]],
            frozenset(i for i, parameter in enumerate(launch["parameters"]) if parameter["holds_indices"]),
            tuple(launch["first_blocks"]),
        )
        for launch in launches
    ]
    logs = "".join((folder / f"{launch['name']}.log").read_text() for launch in launches)
    local = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", logs)
    if not local:
        raise RuntimeError(f"{case.name}: ptxas said nothing of spills:\n{logs}")
    return code_figures(case, kernels) | {
        "kernels": len(launches),
        "local_bytes": sum(map(int, local)),
        "bank_conflicts": sum(launch["bank_conflicts"] for launch in launches),
    }


def triton_code(case: Case, launch: Launch, folder: Path) -> Record:
    compiled = launch.compile()
    cubin = folder / "triton.cubin"
    cubin.write_bytes(compiled.asm["cubin"])
    kernel = machine_code.Kernel(
        cubin,
        compiled.asm["ptx"],
        list(launch.grid),
        [32 * compiled.metadata.num_warps, 1, 1],
        compiled.metadata.shared,
        [argument if isinstance(argument, int) else 0 for argument in launch.arguments],
        [argument.bytes if isinstance(argument, Pointer) else 0 for argument in launch.arguments],
    )
    return code_figures(case, [kernel])


def measure_code(cases: list[Case], folder: Path) -> Record:
    results = {}
    for case in cases:
        print(f"  {case.name}", file=sys.stderr)
        results[case.name] = {"meshfuse": meshfuse_code(case, folder)}
        if launch := LAUNCHES.get(case.name):
            results[case.name]["triton"] = triton_code(case, launch, folder)
    return results


def triton_compile_seconds(launch: Launch) -> float:
    def cpu_seconds() -> float:  # ptxas is a child process
        return sum(
            sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
        )

    with triton.knobs.compilation.scope():
        triton.knobs.compilation.always_compile = True
        start = cpu_seconds()
        launch.compile()
        return cpu_seconds() - start


def measure_compilation(cases: list[Case], folder: Path) -> Record:
    """Each side first compiles something that is not counted, so neither pays for loading its compiler."""
    cases = [case for case in cases if case.name in LAUNCHES]
    warm_up = folder / "warm_up.fusion"
    warm_up.write_text("x = input(f32, [1024])\ny = x + 1\noutput(y)\n")
    triton_compile_seconds(LAUNCHES["softmax"])
    times: dict[str, dict[str, list[float]]] = {case.name: {} for case in cases}
    for repeat in range(REPEATS):
        environment = {"MESHFUSE_CACHE_DIR": str(folder / f"cache{repeat}"), "MESHFUSE_CACHE_MB": "64"}
        for state in ("cold", "from_disk"):
            records = run_program(
                "planning_time", "cubin", 0, warm_up, *(case.path for case in cases), **environment
            )
            for case, record in zip(cases, records[1:], strict=True):
                times[case.name].setdefault(state, []).append(record["seconds"])
        for case in cases:
            times[case.name].setdefault("triton", []).append(triton_compile_seconds(LAUNCHES[case.name]))
    return {name: {key: min(seconds) for key, seconds in each.items()} for name, each in times.items()}


def measure_calls(_: list[Case], __: Path) -> Record:
    runs = [host_calls(on_gpu=False) for _ in range(REPEATS)]
    return {call: min((run[call] for run in runs), key=lambda record: record["seconds"]) for call in runs[0]}


def measure_emulator(_: list[Case], __: Path) -> Record:
    """Elements a second, counting those of the result."""
    runs = {"bias_gelu": ("rows 256", 256 * 16384), "swiglu": ("rows 256", 256 * 14336)}
    runs |= {"rope": ("positions 256", 256 * 16384), "adamw": ("n 4000003", 4000003)}
    paths = {case.name: case.path for case in WORKLOADS}
    rates = dict.fromkeys(runs, 0.0)
    for _repeat in range(REPEATS):
        for name, (sizes, elements) in runs.items():
            seconds = run_program("emulator_rate", paths[name], sizes)[0]["seconds"]
            rates[name] = max(rates[name], elements / seconds)
    return rates


def residual_network(ops: int) -> str:
    """Layers of ten ops, each with a norm, a matmul and a residual connection."""
    lines = [
        "t = dim(4096)",
        "x0 = input(bf16, [t, 1024])",
        "g = input(bf16, [1024])",
        "w = input(bf16, [1024, 1024])",
    ]
    for i in range(ops // 10):
        lines += [
            f"h{i} = linear(rms_norm(x{i}, g, 1e-6), w)",
            f"x{i + 1} = x{i} + (silu(h{i} + g) * h{i} - mean(h{i}, -1, keepdim=True)) * tanh(h{i})",
        ]
    return "\n".join([*lines, f"output(x{ops // 10})", ""])


def measure_planning(_: list[Case], folder: Path) -> Record:
    def least(path: Path, rank: int = 0) -> Record:
        runs = [run_program("planning_time", "plan", rank, path)[0] for _ in range(3)]
        return min(runs, key=lambda record: record["seconds"])

    by_ops = {}
    for ops in (500, 1000, 2000, 5000):
        path = folder / f"residual{ops}.fusion"
        path.write_text(residual_network(ops))
        by_ops[str(ops)] = least(path)
    by_rank = {str(rank): least(FOLDER / "transformer_block.fusion", rank) for rank in (0, 16383)}
    by_layers = {}
    for layers in (10, 20, 40, 80):
        path = folder / f"llama{layers}.fusion"
        path.write_text(llama_layers(layers))
        by_layers[str(layers)] = least(path)
    return {"by_ops": by_ops, "by_rank": by_rank, "by_layers": by_layers}


PARTS: dict[str, Callable[[list[Case], Path], Record]] = {
    "code": measure_code,
    "compilation": measure_compilation,
    "calls": measure_calls,
    "emulator": measure_emulator,
    "planning": measure_planning,
}


def machine() -> str:
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    return f"{processor[0]}, {os.cpu_count()} cores; Triton {triton.__version__}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_cases_option(parser)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--json", type=Path, help="write the figures here, keeping those of parts not run")
    options = parser.parse_args()
    cases = select(options.cases)
    results: dict[str, Any] = (
        json.loads(options.json.read_text()) if options.json and options.json.exists() else {}
    )
    results["machine"] = machine()
    print(f"No GPU is used. {results['machine']}")
    for part in options.parts:
        print(f"measuring: {part}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            results[part] = PARTS[part](cases, Path(folder))
        for render in TABLES[part].values():
            print("\n" + render(results[part]), flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
