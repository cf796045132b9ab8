"""The tables of docs/torch_benchmark.md. Results are keyed by "measure side model"."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tables import table, verdict

TITLES = {"gpt2": "GPT-2", "llama": "Llama", "experts": "Experts"}
KINDS = ("kernel", "library", "eager")

Figures = Mapping[str, Any]


def _steps(figures: Figures, *kinds: str) -> list[Any]:
    return [step for steps in figures.values() for step in steps if step[0] in kinds]


def _bytes(figures: Figures, *kinds: str) -> int:
    return sum(read + written for _, _, read, written in _steps(figures, *kinds))


@dataclass(frozen=True)
class _Row:
    title: str
    measure: str
    value: Callable[[Figures], float]
    format: str
    has_target: bool = True


_ROWS = [
    _Row("Launches", "steps", lambda x: len(_steps(x, *KINDS)), "d"),
    _Row("Bytes moved, GB", "steps", lambda x: _bytes(x, *KINDS) / 1e9, ".2f"),
    _Row("Collectives", "parallel_steps", lambda x: len(_steps(x, "collective")), "d"),
    _Row("Peak memory, MB", "run", lambda x: x["peak_bytes"] / 1e6, ".2f"),
    _Row("Host time, ms", "host", lambda x: x["seconds"] * 1e3, ".2f"),
    _Row("Compile time, cold, s", "run", lambda x: x["cold_seconds"], ".1f", has_target=False),
    _Row("Compile time, warm, s", "run", lambda x: x["compile_seconds"], ".1f"),
]


def _summary(results: Mapping[str, Figures]) -> str:
    rows = []
    for row in _ROWS:
        for model, title in TITLES.items():
            sides = [results.get(f"{row.measure} {side} {model}") for side in ("meshfuse", "inductor")]
            values = [row.value(figures) for figures in sides if figures]
            cells = [format(row.value(figures), row.format) if figures else "" for figures in sides]
            if len(values) == 2:
                ours, theirs = values
                cells += [f"{ours / theirs:.3f}", verdict(ours <= theirs) if row.has_target else ""]
            rows.append([row.title, title, *cells, *[""] * (4 - len(cells))])
    return table(["Measure", "Model", "meshfuse", "Inductor", "Ratio", "No worse"], rows)


def _by_kind(results: Mapping[str, Figures], measure: str, kinds: Mapping[str, str]) -> str:
    rows = [
        [title, name, *(f"{len(_steps(figures, k))} ({_bytes(figures, k) / 1e9:.2f})" for k in kinds)]
        for model, title in TITLES.items()
        for name in ("meshfuse", "Inductor")
        if (figures := results.get(f"{measure} {name.lower()} {model}"))
    ]
    return table(["Model", "Compiler", *kinds.values()], rows)


def blocks(results: Mapping[str, Figures]) -> dict[str, str]:
    kinds = {
        "kernel": "Generated kernels",
        "library": "Matmuls and attention",
        "eager": "Other ops and copies",
    }
    return {
        "summary": _summary(results),
        "steps": _by_kind(results, "steps", kinds),
        "parallel_steps": _by_kind(results, "parallel_steps", kinds | {"collective": "Collectives"}),
    }


def listing(figures: Figures) -> str:
    rows = [
        [graph, kind, f"{read / 1e6:.1f}", f"{written / 1e6:.1f}", name[:130]]
        for graph, steps in figures.items()
        for kind, name, read, written in steps
    ]
    return table(["Graph", "Kind", "Read, MB", "Written, MB", "Step"], rows)
