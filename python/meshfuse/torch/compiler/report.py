"""What the backend fused, and what it left to PyTorch."""

from collections import Counter

import torch
from torch import fx

import meshfuse as mf
from meshfuse.torch.compiler.calls.fused_group import FusedGroup
from meshfuse.torch.compiler.fusing.grouping import Group, Step, is_library_call
from meshfuse.torch.compiler.graph.effects import is_view
from meshfuse.torch.compiler.graph.nodes import results_of


class Report:
    """Counts the ATen ops of every graph that is compiled with `options={"report": report}`.

    Views, size arithmetic and factories that no kernel stores are free either way, and are not counted.
    A backward graph is added when it is compiled: at its first run, or at once if its sizes are dynamic.
    """

    def __init__(self) -> None:
        self.fused: Counter[str] = Counter()
        self.library: Counter[str] = Counter()  # matmul and attention, which call a library
        self.unsupported: Counter[tuple[str, str]] = Counter()  # by op and reason
        self.external: Counter[str] = Counter()  # of those two, PyTorch's ops that are steps of a fusion
        self.collectives: Counter[str] = Counter()  # that are steps of a fusion, by kind
        self.collectives_left: Counter[str] = Counter()  # to PyTorch, by reason
        self.higher_order: Counter[tuple[str, str]] = Counter()  # such as `cond`, by name and what is done
        self.not_recorded: Counter[str] = Counter()  # graphs that cannot be CUDA graphs, by reason
        self.fusions: list[mf.Fusion] = []
        self.handed_back: Counter[str] = Counter()  # calls of a fusion that PyTorch ran instead, by reason

    @property
    def fused_share(self) -> float:
        """Of the ops that are neither matmul nor attention."""
        return self.fused.total() / max(self.fused.total() + self.unsupported.total(), 1)

    def add(self, steps: list[Step], reasons: dict[fx.Node, str], compiled: fx.GraphModule) -> None:
        programs = [group.programs[0] for group in compiled.children() if isinstance(group, FusedGroup)]
        self.fusions += {program.work: program.fusion for program in programs}.values()
        for step in steps:
            for node in step.members if isinstance(step, Group) else [step]:
                refusal = reasons.get(node, step.refusal if isinstance(step, Group) else None)
                if (
                    not isinstance(node.target, torch._ops.OpOverload)
                    or not results_of(node)
                    or is_view(node)
                ):
                    continue
                if is_library_call(node):
                    self.library[str(node.target)] += 1
                elif refusal is not None:
                    self.unsupported[str(node.target), refusal] += 1
                elif isinstance(step, Group):
                    self.fused[str(node.target)] += 1
                if isinstance(step, Group) and step.refusal is None and node in reasons:
                    self.external[str(node.target)] += 1

    def add_whole(self, module: fx.GraphModule, reason: str) -> None:
        """Counts a graph of Dynamo's that PyTorch runs as it is. Its ops have their Python names."""
        for node in module.graph.nodes:
            if node.op.startswith("call_") and isinstance(node.meta.get("example_value"), torch.Tensor):
                self.unsupported[getattr(node.target, "__name__", str(node.target)), reason] += 1

    def __str__(self) -> str:
        library, others = self.library.total(), self.unsupported.total()
        lines = [
            f"{self.fused.total()} ops ({self.fused_share:.1%}) are in {len(self.fusions)} distinct fusions.",
            f"Libraries run {library} matmul and attention ops, and PyTorch {others} others.",
        ]
        lines += [f"{count:6}  {op}: {reason}" for (op, reason), count in self.unsupported.most_common()]
        lines += [f"{count:6}  {op}: {fate}" for (op, fate), count in self.higher_order.most_common()]
        if self.collectives:
            lines.append(f"{self.collectives.total()} collectives are steps of those fusions.")
        lines += [
            f"{n:6}  collectives left to PyTorch: {why}" for why, n in self.collectives_left.most_common()
        ]
        lines += [f"{count:6}  calls handed back: {why}" for why, count in self.handed_back.most_common()]
        lines += [f"{count:6}  not CUDA graphs: {why}" for why, count in self.not_recorded.most_common()]
        return "\n".join(lines)
