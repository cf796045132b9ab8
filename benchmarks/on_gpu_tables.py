"""The figures of on_gpu.py beside their targets. As a script, it prints those of a JSON file."""

import json
import statistics
import sys
from pathlib import Path

from suite import PATTERNS, Case, Record, select
from tables import table, verdict

CONTENDERS = ["meshfuse", "torch.compile", "eager", "JAX"]
_BLOCK_MEMORY = 227 * 1024
_TARGETS = [
    ("Rate over a device copy's, geometric mean", "at least 0.92"),
    ("Its lowest", "at least 0.80"),
    ("Its lowest for rows too long for a block's memory", "at least 0.65"),
    ("Lowest speed-up over torch.compile", "at least 0.97"),
    ("The same where torch.compile is under 0.85 of the copy", "at least 1.10"),
    ("Host time of a warm call, over a raw `cuLaunchKernel`", "at most 2 us more"),
    ("Patterns: rate over a device copy's, geometric mean", "at least 0.92"),
    ("Patterns: its lowest", "at least 0.80"),
    ("Patterns: speed-up over torch.compile, geometric mean", "at least 1.15"),
]


def shares(case: Case, results: Record) -> dict[str, float]:
    """Necessary bytes / time / the copy's rate, for each contender that ran correctly."""
    seconds = results["cases"][case.name]
    return {
        name: case.necessary_bytes / time / results["copy_rate"] for name, time in seconds.items() if time
    }


def _measured_cases(results: Record) -> list[tuple[Case, dict[str, float]]]:
    return [(case, shares(case, results)) for name in results["cases"] for case in select([name])]


def _judge(results: Record) -> list[tuple[str, str]]:
    def lowest(values: list[float], least: float) -> tuple[str, str]:
        return (f"{min(values):.2f}", verdict(min(values) >= least)) if values else ("not measured", "")

    def mean(values: list[float], least: float) -> tuple[str, str]:
        return lowest([statistics.geometric_mean(values)] if values else [], least)

    measured = [(case, share) for case, share in _measured_cases(results) if "meshfuse" in share]
    cases = [(case, share) for case, share in measured if case not in PATTERNS]
    patterns = [share for case, share in measured if case in PATTERNS]
    ours = [share["meshfuse"] for _, share in cases]
    pairs = [(share["meshfuse"], share["torch.compile"]) for _, share in cases if "torch.compile" in share]
    calls = results.get("calls")
    extra = 1e6 * (calls["run_into"]["seconds"] - calls["raw"]["seconds"]) if calls else None
    return [
        mean(ours, 0.92),
        lowest([share["meshfuse"] for case, share in cases if case.row_bytes <= _BLOCK_MEMORY], 0.80),
        lowest([share["meshfuse"] for case, share in cases if case.row_bytes > _BLOCK_MEMORY], 0.65),
        lowest([share / peer for share, peer in pairs], 0.97),
        lowest([share / peer for share, peer in pairs if peer < 0.85], 1.10),
        (f"{extra:.2f} us", verdict(extra <= 2)) if extra is not None else ("not measured", ""),
        mean([share["meshfuse"] for share in patterns], 0.92),
        lowest([share["meshfuse"] for share in patterns], 0.80),
        mean(
            [share["meshfuse"] / share["torch.compile"] for share in patterns if "torch.compile" in share],
            1.15,
        ),
    ]


def targets(results: Record | None) -> str:
    judged = _judge(results) if results else []  # in a rehearsal too, which is there to run this code
    if not results or results["rehearsal"]:
        judged = [("not measured", "")] * len(_TARGETS)
    rows = [[*target, *outcome] for target, outcome in zip(_TARGETS, judged, strict=True)]
    return table(["On a GPU", "Target", "Result", ""], rows)


def by_case(results: Record) -> str:
    def cell(value: float | None, style: str) -> str:
        return "FAILED" if value is None else "ran" if results["rehearsal"] else format(value, style)

    rows = []
    for case, share in _measured_cases(results):
        tried = results["cases"][case.name]
        seconds, peer = tried.get("meshfuse"), share.get("torch.compile")
        speed_up = share["meshfuse"] / peer if seconds and peer else None
        rates = [cell(share.get(name), ".2f") if name in tried else "" for name in CONTENDERS]
        time = cell(1e6 * seconds, ".1f") if seconds else ""
        rows.append([case.name, time, *rates, cell(speed_up, ".2f") if speed_up else ""])
    return table(["Rate over the copy's", "meshfuse, us", *CONTENDERS, "Speed-up over torch.compile"], rows)


def conditions(results: Record) -> str:
    heading = (
        "REHEARSAL at small sizes, on the emulator and the CPU. Results were checked; nothing was measured."
        if results["rehearsal"]
        else f"A device copy moves {results['copy_rate'] / 1e9:.0f} GB/s, counting bytes read and written."
    )
    return f"{heading} ({results['machine']})"


def report(results: Record) -> str:
    return "\n\n".join([conditions(results), by_case(results), targets(results)])


if __name__ == "__main__":
    print(report(json.loads(Path(sys.argv[1]).read_text())))
