#!/usr/bin/env python3
"""Rewrites the tables and charts of docs/performance.md and docs/benchmark_tables.md from results/."""

import json
from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt

import on_gpu_tables
import without_gpu_tables as targets
from suite import FOLDER, PATTERNS, SWEEP, WORKLOADS, Record, select
from tables import rewrite_blocks

DOCS = FOLDER.parent / "docs"
COLORS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7"]


def bars(
    name: str,
    unit: str,
    labels: Sequence[str],
    series: Mapping[str, Sequence[float]],
    marks: tuple[str, Sequence[float]],
    log: bool = False,
) -> None:
    """A group of bars for each label, with a mark across it for the target."""
    figure, axes = plt.subplots(
        figsize=(7.5, 1 + 0.17 * len(labels) * (len(series) + 0.5)), layout="constrained"
    )
    height, rows = 0.8 / len(series), range(len(labels))
    for i, (title, values) in enumerate(series.items()):
        axes.barh(
            [row + i * height for row in rows],
            values,
            height,
            align="edge",
            label=title,
            color=COLORS[i],
            log=log,
        )
    axes.vlines(marks[1], [row - 0.1 for row in rows], [row + 0.9 for row in rows], "black", label=marks[0])
    axes.set_yticks([row + 0.4 for row in rows], labels)
    axes.set(xlabel=unit, ylim=(len(labels), -0.2))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=5, frameon=False)
    figure.savefig(DOCS / "charts" / f"{name}.svg", metadata={"Date": None, "Creator": None})


def chart_code(code: Record) -> None:
    names = [case.name for case in WORKLOADS]
    budgets = [targets.instruction_budget(case) for case in WORKLOADS]
    shares = {
        title: [
            code[name].get(side, {}).get("instructions", 0) / budget
            for name, budget in zip(names, budgets, strict=True)
        ]
        for side, title in (("meshfuse", "meshfuse"), ("triton", "Triton"))
    }
    bars(
        "instructions",
        "instructions per element, over the budget",
        names,
        shares,
        ("budget", [1] * len(names)),
    )
    names += [case.name for case in PATTERNS + SWEEP]
    in_flight = {"meshfuse": [code[name]["meshfuse"]["bytes_in_flight"] / 1024 for name in names]}
    least = [targets.IN_FLIGHT_TARGET / 1024] * len(names)
    bars("in_flight", "KiB in flight per SM, from the machine code", names, in_flight, ("at least", least))


def chart_host(results: Record) -> None:
    compiled = results["compilation"]
    titles = {"cold": "meshfuse", "triton": "Triton", "from_disk": "meshfuse, from disk"}
    times = {title: [1e3 * row[key] for row in compiled.values()] for key, title in titles.items()}
    limits = [targets.COMPILATION_TARGET * time for time in times["Triton"]]
    bars("compilation", "CPU milliseconds from program to cubin", list(compiled), times, ("at most", limits))

    calls = {
        "bound": "BoundCall::run",
        "rebound": "new pointer and scalar",
        "run_into": "run_into",
        "new_size": "new size",
    }
    times = {"meshfuse": [1e6 * results["calls"][call]["seconds"] for call in calls]}
    bars(
        "calls",
        "microseconds, with a no-op driver",
        list(calls.values()),
        times,
        ("at most", [targets.CALL_TARGETS[call] for call in calls]),
        log=True,
    )

    rates = [rate / 1e6 for rate in results["emulator"].values()]
    least = [targets.EMULATOR_TARGET / 1e6] * len(rates)
    bars(
        "emulator",
        "M elements per CPU second",
        list(results["emulator"]),
        {"emulator": rates},
        ("at least", least),
    )

    by_ops = results["planning"]["by_ops"]
    linear = [by_ops["500"]["seconds"] * int(ops) / 500 for ops in by_ops]
    times = {"meshfuse": [record["seconds"] for record in by_ops.values()]}
    bars(
        "planning",
        "CPU seconds to plan",
        [f"{ops} ops" for ops in by_ops],
        times,
        ("linear from 500", linear),
    )


def gpu_blocks(results: Record | None) -> dict[str, str]:
    if results is None:
        return {"on_gpu": on_gpu_tables.targets(None), "on_gpu_by_case": "Not measured."}
    shares = [on_gpu_tables.shares(case, results) for case in select(list(results["cases"]))]
    series = {name: [share.get(name, 0) for share in shares] for name in on_gpu_tables.CONTENDERS}
    bars("on_gpu", "rate over a device copy's", list(results["cases"]), series, ("copy", [1] * len(shares)))
    return {
        "on_gpu": f"{on_gpu_tables.conditions(results)}\n\n{on_gpu_tables.targets(results)}",
        "on_gpu_by_case": f"{on_gpu_tables.by_case(results)}\n\n![Rates on a GPU](charts/on_gpu.svg)",
    }


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "meshfuse", "font.size": 9})
    (DOCS / "charts").mkdir(exist_ok=True)
    results = json.loads((FOLDER / "results/without_gpu.json").read_text())
    from_gpu = FOLDER / "results/on_gpu.json"
    chart_code(results["code"])
    chart_host(results)
    blocks = {
        name: render(results[part]) for part, each in targets.TABLES.items() for name, render in each.items()
    }
    blocks["machine"] = f"Measured on: {results['machine']}."
    blocks |= gpu_blocks(json.loads(from_gpu.read_text()) if from_gpu.exists() else None)
    for page in ("performance.md", "benchmark_tables.md"):
        rewrite_blocks(DOCS / page, blocks)


if __name__ == "__main__":
    main()
