"""Steps, and the CPU time to plan and compile, of an optimizer's step over many sharded parameters.

python benchmarks/optimizer_step.py                   # after: tools/build benchmarks
python benchmarks/optimizer_step.py --print 300       # the program itself
"""

import argparse
import tempfile
from pathlib import Path

from suite import Record, run_program

# A transformer layer's parameters, in units of `k`: matrices, biases and gains. Some shards are uneven.
SHAPES = (
    "k * 3, 1024",
    "k * 3",
    "k, 1024",
    "k",
    "k * 4, 1024",
    "k * 4",
    "k, 4096",
    "1024",
    "1001",
    "k + 1, 257",
)


def clipped_adamw(tensors: int, devices: int = 8, distinct: bool = False) -> str:
    """Clips the gradients by their global norm, and updates parameters and moments in place with AdamW."""
    lines = [
        f"# AdamW over {tensors} sharded parameters, with gradients clipped by their global norm.",
        f"m = mesh(dp={devices})",
        "k = dim(1024)",
        "lr = scalar(0.001)",
    ]
    for i in range(tensors):
        shape = f"{1000 + 37 * i}, 128" if distinct else SHAPES[i % len(SHAPES)]
        shard = "dp, None" if "," in shape else "dp"
        lines += [f"{name}{i} = input(f32, [{shape}], shard=[{shard}])" for name in "wgmv"]
    lines.append("total0 = sum(g0 * g0)")
    lines += [f"total{i} = total{i - 1} + sum(g{i} * g{i})" for i in range(1, tensors)]
    lines += [
        f"norm = sqrt(total{tensors - 1})",
        "factor = clamp(1 / (norm + 1e-6), None, 1.0)",
        "output(norm)",
    ]
    for i in range(tensors):
        lines += [
            f"c{i} = g{i} * factor",
            f"nm{i} = 0.9 * m{i} + 0.1 * c{i}",
            f"nv{i} = 0.999 * abs(v{i}) + 0.001 * c{i} * c{i}",
            f"nw{i} = w{i} - lr * (nm{i} / (sqrt(nv{i}) + 1e-8) + 0.01 * w{i})",
        ]
        lines += [f"output(n{name}{i}, into={name}{i})" for name in "wmv"]
    return "\n".join(lines) + "\n"


def measure(program: str) -> Record:
    """With an empty kernel cache."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "step.fusion"
        path.write_text(program)
        return run_program("first_call", path, MESHFUSE_CACHE_DIR=folder)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--print", type=int, metavar="TENSORS")
    parser.add_argument("--tensors", type=int, nargs="+", default=[300, 5000])
    options = parser.parse_args()
    if options.print is not None:
        print(clipped_adamw(options.print), end="")
        return
    print("| Tensors | Shapes | Steps | Kernels compiled | Read, s | Plan, s | Compile, s | Total, s |")
    print("|---|---|---|---|---|---|---|---|")
    for distinct in (False, True):
        for tensors in options.tensors:
            figures = measure(clipped_adamw(tensors, distinct=distinct))
            seconds = [figures[f"{phase}_seconds"] for phase in ("read", "plan", "compile")]
            times = " | ".join(f"{value:.2f}" for value in (*seconds, sum(seconds)))
            shapes = tensors if distinct else min(tensors, len(SHAPES))
            counts = f"{tensors} | {shapes} | {figures['steps']} | {figures['distinct_kernels']}"
            print(f"| {counts} | {times} |", flush=True)


if __name__ == "__main__":
    main()
