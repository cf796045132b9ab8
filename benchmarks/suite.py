"""The cases that every benchmark runs, and the way to the compiled programs that measure them."""

import argparse
import json
import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).resolve().parent
BUILD = Path(os.environ.get("MESHFUSE_BUILD", FOLDER.parent / "build"))

Record = dict[str, Any]


@dataclass(frozen=True)
class Case:
    workload: str
    elements: int  # of the largest tensor
    necessary_bytes: int  # the large tensors, each read or written once
    small: Mapping[str, int]  # sizes for a rehearsal
    length: int | None = None  # of a row, in the sweep
    row_bytes: int = 0  # what a block must hold to read each row only once

    @property
    def name(self) -> str:
        return self.workload if self.length is None else f"{self.workload}:{self.length}"

    @property
    def path(self) -> Path:
        return FOLDER / "workloads" / f"{self.workload}.fusion"

    def sizes(self, rehearsal: bool = False) -> str:
        """In the form that the compiled programs take. Sizes left out keep the file's defaults."""
        sizes = dict(self.small) if rehearsal else {}
        if self.length is not None:
            sizes |= {"rows": 3 if rehearsal else self.elements // self.length, "length": self.length}
        return " ".join(f"{name} {value}" for name, value in sizes.items())


def _workload(name: str, elements: int, bytes_each: float, row_bytes: int = 0, **small: int) -> Case:
    return Case(name, elements, int(elements * bytes_each), small, row_bytes=row_bytes)


WORKLOADS = [
    _workload("bias_gelu", 16384 * 16384, 4, rows=8),
    _workload("swiglu", 16384 * 28672, 3, rows=4),
    _workload("rope", 4 * 8192 * 32 * 128, 4, positions=8),
    _workload("adamw", 67108867, 26, n=10003),
    _workload("transpose", 16384 * 16384, 4, n=256),
    _workload("quantize_fp8", 32768 * 7168, 3 + 4 / 128, rows=8),
    _workload("residual_rms_norm", 32768 * 4096, 8, rows=16),
    _workload("softmax", 32768 * 4096, 4, rows=16),
    _workload("cross_entropy", 4096 * 128256, 2, rows=3),
    _workload("rms_norm_backward", 32768 * 4096, 6, rows=16),
    _workload("bias_gradient", 65536 * 4096, 2, rows=64),
    _workload("gradient_norm", 268435459, 4, n=100003),
]

# A program or two for each thing that a kernel engineer would do by hand.
PATTERNS = [
    _workload("join_features", 65536 * 4096, 4, rows=8),
    _workload("repeat_heads", 131072 * 4096, 2.5, rows=8),
    _workload("geglu_backward", 8192 * 22016, 5, rows=4),
    _workload("embedding_gradient", 16384 * 4096, 10, words=16, rows=8),
    _workload("clipped_step", 2048 * 28 * 4096, 12, k=1),  # the gradients must be read twice
    _workload("cross_entropy_gradient", 4096 * 151936, 4, rows=2),
    _workload("distillation", 2048 * 131072, 6, rows=2),
    _workload("modulated_norm_backward", 16 * 4096 * 1536, 6, rows=4),
    _workload("quantize_both_ways", 32768 * 5120, 4, rows=64),
    _workload("channels_last", 512 * 3 * 336 * 336, 4, images=1),
    _workload("rope_pairs", 32768 * 40 * 128, 4, rows=8),
    _workload("unpack_int4", 32768 * 8192, 2.5, rows=8),
    _workload("causal_convolution", 2 * 16384 * 4096, 4, rows=8),
]

# The swept workloads, and the bytes of each element that wait on chip for the row's statistics.
_SWEPT = {"residual_rms_norm": 2, "softmax": 2, "rms_norm_backward": 4}
# Those of well-known models, from GPT-2 to the largest dense ones.
HIDDEN_SIZES = [768, 1280, 1536, 2304, 2560, 2880, 3072, 3584]
HIDDEN_SIZES += [4608, 5120, 6144, 6656, 7168, 12288, 14336, 18432]


def _swept(case: Case, length: int) -> Case:
    elements = case.elements // length * length
    necessary_bytes = case.necessary_bytes // case.elements * elements
    return Case(case.workload, elements, necessary_bytes, {}, length, _SWEPT[case.workload] * length)


SWEEP = [_swept(case, 2**power) for case in WORKLOADS if case.workload in _SWEPT for power in range(8, 18)]
HIDDEN_SWEEP = [
    _swept(case, length) for case in WORKLOADS if "rms_norm" in case.workload for length in HIDDEN_SIZES
]
GROUPS = {"workloads": WORKLOADS, "patterns": PATTERNS, "sweep": SWEEP, "hidden": HIDDEN_SWEEP}


def select(names: list[str]) -> list[Case]:
    """No names select everything; `workloads`, `patterns`, `sweep` and `hidden` stand for those groups."""
    known = GROUPS | {case.name: [case] for group in GROUPS.values() for case in group}
    if unknown := [name for name in names if name not in known]:
        raise SystemExit(f"error: no case is named {unknown[0]}; the names are {', '.join(known)}")
    return [case for name in names or GROUPS for case in known[name]]


def add_cases_option(parser: argparse.ArgumentParser) -> None:
    """Its values are for `select`."""
    examples = "such as softmax, softmax:256, workloads, patterns, sweep or hidden"
    parser.add_argument("--cases", nargs="+", default=[], help=examples)


def built(name: str) -> Path:
    path = BUILD / "benchmarks" / name
    if not path.exists():
        raise SystemExit(
            f"error: {path} is missing; run `tools/build benchmarks`, which needs the CUDA Toolkit"
        )
    return path


def run_program(name: str, *arguments: object, **environment: str) -> list[Record]:
    """Runs one of programs/, which print a JSON object a line."""
    command = [str(built(name)), *map(str, arguments)]
    result = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    if result.returncode != 0:
        raise RuntimeError(f"{' '.join(command)} exited with {result.returncode}:\n{result.stderr}")
    return [json.loads(line) for line in result.stdout.splitlines()]


def host_calls(on_gpu: bool) -> dict[str, Record]:
    """Without a GPU, through the stand-in driver with its launches turned off."""
    folders = [str(BUILD / "stand_ins"), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    environment = {} if on_gpu else {"LD_LIBRARY_PATH": ":".join(folders), "MESHFUSE_STAND_IN": "noop"}
    return {record["call"]: record for record in run_program("host_overhead", **environment)}
