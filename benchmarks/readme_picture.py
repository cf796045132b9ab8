#!/usr/bin/env python3
"""Draws the README's picture from the plans of the README's own example.

Every time in it is predicted. Nothing runs. It needs the Python package, as with PYTHONPATH=build/python.
"""

from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

import meshfuse as mf

ROOT = Path(__file__).resolve().parents[1]
PICTURE = ROOT / "docs/charts/readme.svg"
COLORS = {"generated kernel": "#009e73", "matmul": "#0072b2", "communication": "#e69f00"}
SHORTEST_LABELLED_MS = 0.25


def readme_program() -> str:
    return (ROOT / "README.md").read_text().partition("```python\n")[2].partition("```")[0]


def titled_plans() -> dict[str, mf.PlanDescription]:
    fusion = mf.read_program(readme_program())
    plans = {}
    for name, peer_memory in {"The default plan": False, "With --peer-memory": True}.items():
        plan = mf.Planner(fusion, peer_memory=peer_memory).describe()
        time, waiting = plan.estimated_seconds * 1e3, plan.exposed_share
        plans[f"{name}: {time:.2f} ms predicted, {waiting:.0%} of it waiting for communication"] = plan
    return plans


def draw_plan(axes: Axes, title: str, plan: mf.PlanDescription) -> None:
    for step in plan.steps:
        family = {"kernel": "generated kernel", "matmul": "matmul"}.get(step.kind, "communication")
        row = int(family == "communication")
        start, length = step.predicted_start * 1e3, (step.predicted_end - step.predicted_start) * 1e3
        axes.barh(row, length, 0.9, start, color=COLORS[family], edgecolor="white", linewidth=0.6)
        if length >= SHORTEST_LABELLED_MS:
            label = step.kind.replace("_", "-")
            axes.text(start + length / 2, row, label, ha="center", va="center", color="k" if row else "w")
    axes.set_yticks([0, 1], ["compute", "communication"])
    axes.set_ylim(1.6, -0.5)
    axes.tick_params(left=False)
    axes.set_title(title, loc="left", fontsize=10)
    axes.spines[["top", "right", "left"]].set_visible(False)


def draw() -> Figure:
    """On a white card of its own, so that it reads on a dark page too."""
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "meshfuse", "font.size": 9})
    plt.rcParams.update({"figure.constrained_layout.w_pad": 0.12, "figure.constrained_layout.h_pad": 0.07})
    plans = titled_plans()
    figure, panels = plt.subplots(len(plans), figsize=(8, 2.4), sharex=True, layout="constrained")
    for axes, (title, plan) in zip(panels, plans.items(), strict=True):
        draw_plan(axes, title, plan)
    panels[-1].set(xlabel="milliseconds on one of 8 H100s: predicted, not measured", xlim=(0, None))
    legend = [Patch(color=color, label=name) for name, color in COLORS.items()]
    panels[-1].legend(handles=legend, loc="lower right", frameon=False, labelspacing=0.2, borderaxespad=0)
    return figure


if __name__ == "__main__":
    draw().savefig(PICTURE, metadata={"Date": None, "Creator": None})
