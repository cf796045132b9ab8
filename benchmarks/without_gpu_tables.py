"""The figures of without_gpu.py beside their targets."""

from collections.abc import Callable

from suite import GROUPS, Case, Record, select
from tables import table, verdict

IN_FLIGHT_TARGET = 32 * 1024
COMPILATION_TARGET = 0.65
CALL_TARGETS = {"bound": 1, "rebound": 1, "run_into": 1, "new_size": 30}  # microseconds
EMULATOR_TARGET = 40e6


def instruction_budget(case: Case) -> float:
    """Per element. An H100 issues about 35 instructions in the time that it moves 4 bytes."""
    return 35 / 4 * case.necessary_bytes / case.elements


def _meets_instruction_target(case: Case, sides: Record) -> bool:
    limit = max(instruction_budget(case), sides.get("triton", {}).get("instructions", 0))
    return bool(sides["meshfuse"]["instructions"] <= limit)


def _meets_resource_targets(code: Record) -> bool:
    return bool(
        code["local_bytes"] == code["bank_conflicts"] == 0 and code["bytes_in_flight"] >= IN_FLIGHT_TARGET
    )


def _measured_groups(results: Record) -> dict[str, list[Case]]:
    groups = {name: [case for case in cases if case.name in results] for name, cases in GROUPS.items()}
    return {name: cases for name, cases in groups.items() if cases}


def _count(met: list[bool]) -> str:
    return f"{sum(met)} of {len(met)}"


def instructions_by_group(results: Record) -> str:
    rows = []
    for group, cases in _measured_groups(results).items():
        measured = [results[case.name] for case in cases]
        share, fullest = max(
            (results[case.name]["meshfuse"]["instructions"] / instruction_budget(case), case.name)
            for case in cases
        )
        fewer = [
            sides["meshfuse"]["instructions"] < sides["triton"]["instructions"]
            for sides in measured
            if "triton" in sides
        ]
        met = [_meets_instruction_target(case, results[case.name]) for case in cases]
        rows.append([group, _count(met), f"{share:.0%}, {fullest}", _count(fewer) if fewer else ""])
    return table(["Group", "Meet the target", "Largest share of the budget", "Fewer than Triton"], rows)


def resources_by_group(results: Record) -> str:
    rows = []
    for group, cases in _measured_groups(results).items():
        measured = [results[case.name]["meshfuse"] for case in cases]
        rows.append(
            [
                group,
                _count([_meets_resource_targets(code) for code in measured]),
                f"{max(code['traffic'] for code in measured):.2f}",
                max(code["registers"] for code in measured),
                min(code["bytes_in_flight"] for code in measured) // 1024,
            ]
        )
    heading = ["Group", "Meet all three", "Most traffic", "Most registers", "Fewest KiB in flight per SM"]
    return table(heading, rows)


def instructions(results: Record) -> str:
    rows = []
    for case in select(list(results)):
        ours, theirs = results[case.name]["meshfuse"], results[case.name].get("triton", {})
        budget = instruction_budget(case)
        met = _meets_instruction_target(case, results[case.name])
        commonest = ", ".join(f"{name} {count:.1f}" for name, count in list(ours["opcodes"].items())[:4])
        counts = [f"{side['instructions']:.1f}" if side else "" for side in (ours, theirs)]
        if case.length is None or not met:
            rows.append([case.name, *counts, f"{budget:.1f}", verdict(met), commonest])
    heading = [
        "Instructions per element",
        "meshfuse",
        "Triton",
        "Budget",
        "At most either",
        "meshfuse's commonest",
    ]
    return table(heading, rows)


def resources(results: Record) -> str:
    rows = []
    for name, sides in results.items():
        ours = sides["meshfuse"]
        met = _meets_resource_targets(ours)
        counts = [
            ours[key] for key in ("kernels", "registers", "resident_threads", "local_bytes", "bank_conflicts")
        ]
        rows.append([name, f"{ours['traffic']:.2f}", *counts, ours["bytes_in_flight"] // 1024, verdict(met)])
    heading = [
        "Case",
        "Traffic",
        "Kernels",
        "Registers",
        "Threads per SM",
        "Spills and local bytes",
        "Bank conflicts",
    ]
    return table([*heading, "KiB in flight per SM", "0, 0, at least 32"], rows)


def compilation(results: Record) -> str:
    rows = []
    for name, seconds in results.items():
        cold, cached = seconds["cold"] / seconds["triton"], seconds["from_disk"] / seconds["cold"]
        triton_ms, cold_ms, disk_ms = (1e3 * seconds[key] for key in ("triton", "cold", "from_disk"))
        shares = (
            f"{cold:.2f} {verdict(cold <= COMPILATION_TARGET)}",
            f"{cached:.3f} {verdict(cached <= 0.05)}",
        )
        rows.append([name, f"{triton_ms:.0f}", f"{cold_ms:.0f}", shares[0], f"{disk_ms:.1f}", shares[1]])
    heading = ["Program to cubin", "Triton, ms", "Cold, ms", f"Over Triton, at most {COMPILATION_TARGET}"]
    return table([*heading, "From disk, ms", "Over cold, at most 0.05"], rows)


def calls(results: Record) -> str:
    def row(call: str, label: str, may_allocate: bool = False) -> list[str]:
        record, limit = results[call], CALL_TARGETS[call]
        met = record["seconds"] * 1e6 <= limit and (may_allocate or record["allocations"] == 0)
        target = f"{limit:g} us" + ("" if may_allocate else ", no allocation")
        reused = record["plans"] == results["bound"]["plans"]
        return [
            label,
            f"{record['seconds'] * 1e6:.2f}",
            f"{record['allocations']:.3g}",
            target,
            verdict(met and reused),
        ]

    rows = [
        ["The stand-in's `cuLaunchKernel` alone", f"{results['raw']['seconds'] * 1e6:.2f}", "", "", ""],
        row("bound", "`BoundCall::run`"),
        row("rebound", "The same, with a new pointer and scalar"),
        row("run_into", "`Executor::run_into`"),
        row("new_size", "The same, with a new size that reuses its kernel", may_allocate=True),
    ]
    return table(["Call, with a no-op driver", "us", "Heap allocations", "At most", ""], rows)


def emulator(results: Record) -> str:
    rows = [[name, f"{rate / 1e6:.0f}", verdict(rate >= EMULATOR_TARGET)] for name, rate in results.items()]
    return table(["Emulator, all checks on", "M elements per CPU second", "At least 40"], rows)


def planning_by_ops(results: Record) -> str:
    rows = []
    for ops, record in results["by_ops"].items():
        ratio = record["seconds"] / results["by_ops"]["500"]["seconds"]
        judged = f"at most 15: {verdict(ratio <= 15)}" if ops == "5000" else ""
        rows.append([ops, record["steps"], f"{record['seconds']:.2f}", f"{ratio:.1f}", judged])
    return table(["Ops planned", "Steps", "Seconds", "Over 500 ops", "Target"], rows)


def planning_at_scale(results: Record) -> str:
    rows = []
    for rank, record in results["by_rank"].items():
        seconds, megabytes = record["seconds"], record["peak_bytes"] / 1e6
        rows.append(
            [
                rank,
                record["steps"],
                f"{seconds:.2f}",
                f"{megabytes:.0f}",
                verdict(seconds < 1 and megabytes < 200),
            ]
        )
    return table(["Rank of 16,384", "Steps", "Seconds", "Peak MB", "Under 1 s and 200 MB"], rows)


def planning_by_layers(results: Record) -> str:
    rows = []
    for layers, record in results["by_layers"].items():
        seconds, megabytes = record["seconds"], record["peak_bytes"] / 1e6
        ratio = seconds / results["by_layers"]["10"]["seconds"]
        met = verdict(seconds < 10 and megabytes < 300 and ratio <= 12)
        judged = f"under 10 s, 300 MB and 12 times: {met}" if layers == "80" else ""
        rows.append([layers, record["steps"], f"{seconds:.2f}", f"{megabytes:.0f}", f"{ratio:.1f}", judged])
    return table(["Llama layers", "Steps", "Seconds", "Peak MB", "Over 10 layers", "Target"], rows)


# By part of the results, then by the table's name in docs/performance.md or docs/benchmark_tables.md.
TABLES: dict[str, dict[str, Callable[[Record], str]]] = {
    "code": {
        "instructions": instructions,
        "instructions_by_group": instructions_by_group,
        "resources": resources,
        "resources_by_group": resources_by_group,
    },
    "compilation": {"compilation": compilation},
    "calls": {"calls": calls},
    "emulator": {"emulator": emulator},
    "planning": {
        "planning_by_ops": planning_by_ops,
        "planning_at_scale": planning_at_scale,
        "planning_by_layers": planning_by_layers,
    },
}
