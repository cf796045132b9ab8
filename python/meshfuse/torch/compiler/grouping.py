"""Gathers a graph's fused nodes into groups, each to be one fusion.

Fused nodes wait, joined by the tensors that they share, until PyTorch needs a value of theirs. So no
group can depend on itself, nothing runs earlier than it did, and PyTorch's ops keep their order, which
random numbers and collectives rely on.
"""

import operator
from dataclasses import dataclass, field

import torch
from torch import fx

from meshfuse.torch.compiler.roles import Role
from meshfuse.torch.compiler.translation import operands_of, results_of


@dataclass(eq=False)
class Group:
    members: list[fx.Node]  # each after its operands
    outputs: list[fx.Node] = field(default_factory=list)
    refusal: str | None = None  # why PyTorch runs it after all


Step = fx.Node | Group


def group_nodes(graph: fx.Graph, roles: dict[fx.Node, Role]) -> list[Step]:
    """The groups and PyTorch's nodes, in the order to run them."""
    grouping = _Grouping(roles)
    for node in graph.nodes:
        if roles[node] is Role.EAGER:
            grouping.add_eager(node)
        elif roles[node] is Role.FUSED and node.target is not operator.getitem:
            grouping.add_fused(node)
        elif roles[node] in (Role.VIEW, Role.FACTORY):
            grouping.add_free(node)
    return grouping.finish()


class _Grouping:
    def __init__(self, roles: dict[fx.Node, Role]) -> None:
        self.roles = roles
        self.steps: list[Step] = []
        self.owner: dict[fx.Node, Group] = {}
        # For each group that waits, the tensors that it computes or reads.
        self.waiting: dict[Group, set[fx.Node]] = {}
        # The sources of each view and factory, for a reader that is fused and for one that is not.
        self.behind: dict[tuple[fx.Node, bool], list[fx.Node]] = {}

    def add_free(self, node: fx.Node) -> None:
        self.behind[node, True] = self.sources(node, fused=True)
        if self.roles[node] is Role.VIEW:
            self.behind[node, False] = self.sources(node, fused=False)

    def add_fused(self, node: fx.Node) -> None:
        items = [user for user in node.users if user.target is operator.getitem]
        # A shared number or tensor of rank 0 is no reason to fuse, unless it is yet to be computed.
        touched = {node, *items} | {
            x for x in self.sources(node, fused=True) if self.owner.get(x) in self.waiting or _has_dims(x)
        }
        joined = [other for other, tensors in self.waiting.items() if not touched.isdisjoint(tensors)]
        # The largest takes in the rest, or a chain of ops would be copied again for each of its links.
        group = max(joined, key=lambda other: len(other.members), default=Group([]))
        tensors = self.waiting.pop(group, set())
        newcomers = []
        for other in joined:
            if other is not group:
                newcomers += other.members
                tensors |= self.waiting.pop(other)
        newcomers += [node, *items]
        group.members += newcomers
        tensors |= touched
        self.waiting[group] = tensors
        self.owner.update(dict.fromkeys(newcomers, group))

    def add_eager(self, node: fx.Node) -> None:
        if isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
            for group in list(self.waiting):
                self.run(group)
        for x in self.sources(node, fused=False):
            if self.roles[x] is Role.FACTORY and x not in self.owner:
                self.owner[x] = Group([x])
                self.steps.append(self.owner[x])
            elif self.owner.get(x) in self.waiting:
                self.run(self.owner[x])
        self.steps.append(node)

    def run(self, group: Group) -> None:
        del self.waiting[group]
        self.steps.append(group)

    def sources(self, node: fx.Node, fused: bool) -> list[fx.Node]:
        """The values that must exist for `node` to run, past those that it gets a copy of."""
        found = []
        for x in operands_of(node) if fused else node.all_input_nodes:
            if self.roles[x] is not Role.SIZE:
                found += self.behind.get((x, fused), [x])
        return found

    def finish(self) -> list[Step]:
        needed: set[fx.Node] = set()
        kept: list[Step] = []
        for step in reversed(self.steps):
            if isinstance(step, Group):
                step.outputs = [x for x in step.members if x in needed]
                if not step.outputs:
                    continue
                needed.update(x for member in step.members for x in self.sources(member, fused=True))
            else:
                needed.update(self.sources(step, fused=False))
            kept.append(step)
        return kept[::-1]


def _has_dims(node: fx.Node) -> bool:
    return any(x.ndim > 0 for x in results_of(node))
