#!/usr/bin/env python3
"""Sets meshfuse beside Inductor on a training step, and rewrites the tables of docs/torch_benchmark.md.

python benchmarks/beside_inductor.py                                   # everything
python benchmarks/beside_inductor.py --side meshfuse                   # keeps Inductor's figures
python benchmarks/beside_inductor.py --side meshfuse --model llama --measure steps
python benchmarks/beside_inductor.py --list --model llama              # the recorded steps, with their bytes
"""

import argparse
import fcntl
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tables import rewrite_blocks
from training_step import page

FOLDER = Path(__file__).resolve().parent
SIDES = ["meshfuse", "inductor"]
MEASURES = ["steps", "parallel_steps", "run", "host"]


def in_new_process(*call: str, caches: str | None = None) -> dict[str, Any]:
    """Calls one of training_step/measures.py, with the compilers' caches in the given folder."""
    environment = {
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # the time of a pool's workers would not be counted
        "OMP_NUM_THREADS": "1",
    }
    if caches is not None:
        environment |= {
            "MESHFUSE_CACHE_DIR": f"{caches}/meshfuse",
            "TORCHINDUCTOR_CACHE_DIR": f"{caches}/torch",
            "TMPDIR": caches,  # Inductor keeps its precompiled headers there
        }
    command = [sys.executable, __file__, "--child", *call]
    done = subprocess.run(
        command, env=os.environ | environment, check=True, stdout=subprocess.PIPE, text=True
    )
    figures: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return figures


def take(measure: str, model: str, sides: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The figures by side. Host time is always taken of both, since it depends on the machine's load."""
    if measure == "host":
        yield from ((side, {"seconds": x}) for side, x in in_new_process(measure, model).items())
        return
    for side in sides:
        with tempfile.TemporaryDirectory() as caches:
            figures = in_new_process(measure, side, model, caches=caches)
            if measure == "run":
                cold = figures["compile_seconds"]
                figures = in_new_process(measure, side, model, caches=caches) | {"cold_seconds": cold}
        yield side, figures


def record(path: Path, key: str, figures: dict[str, Any]) -> None:
    """A line for each measure, so that a diff shows what was taken again."""
    with path.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        results = json.loads(file.read() or "{}") | {key: figures}
        lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(results.items())]
        file.truncate(0)
        file.write("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--side", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--model", nargs="+", choices=list(page.TITLES), default=list(page.TITLES))
    parser.add_argument("--measure", nargs="*", choices=MEASURES, help="with none, only writes the page")
    parser.add_argument("--list", action="store_true", help="measures nothing, and prints the steps")
    parser.add_argument("--results", type=Path, default=FOLDER / "results/beside_inductor.json")
    parser.add_argument("--page", type=Path, default=FOLDER.parent / "docs/torch_benchmark.md")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        from training_step import measures  # only a child needs PyTorch

        print(json.dumps(getattr(measures, options.child[0])(*options.child[1:])))
        return
    if options.list:
        results = json.loads(options.results.read_text())
        for key in itertools.product(options.measure or ["steps"], options.side, options.model):
            print(f"\n{' '.join(key)}\n\n{page.listing(results[' '.join(key)])}")
        return
    wanted = MEASURES if options.measure is None else options.measure
    for measure, model in itertools.product(wanted, options.model):
        print(measure, model, file=sys.stderr, flush=True)
        for side, figures in take(measure, model, options.side):
            record(options.results, f"{measure} {side} {model}", figures)
    blocks = page.blocks(json.loads(options.results.read_text()))
    rewrite_blocks(options.page, blocks)
    print(*blocks.values(), sep="\n\n")


if __name__ == "__main__":
    main()
