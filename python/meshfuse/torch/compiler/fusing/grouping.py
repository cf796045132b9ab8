"""Gathers a graph's nodes into groups, each to be one fusion. Most graphs are one group.

Nodes wait in a group until an op that is no step of a fusion needs one of them. So no group can depend on
itself, and the ops between groups keep their order, which random numbers and collectives rely on.

    h = relu(x @ w)    waits
    c = h.cumprod(0)   waits too, as an external step
    d = dropout(c)     draws random numbers: the group runs, and then PyTorch
    y = d * h          starts the next group
"""

import operator
import re
from dataclasses import dataclass, field

import sympy
from torch import fx

from meshfuse.torch.compiler.fusing.roles import Role
from meshfuse.torch.compiler.fusing.translation import operands_of
from meshfuse.torch.compiler.graph.effects import is_view, is_write, mutates
from meshfuse.torch.compiler.graph.nodes import results_of
from meshfuse.torch.compiler.graph.sizes import extents_from_data
from meshfuse.torch.compiler.passes.running_totals import is_running_total

_LIBRARY_OP = re.compile(r"aten\.(mm|linear|bmm|mv|addmm|addmv|baddbmm|_scaled_mm\w*|\w*attention\w*)\.")


@dataclass(eq=False)
class Group:
    members: list[fx.Node]  # each after its operands
    outputs: list[fx.Node] = field(default_factory=list)  # the new tensors that later steps read
    refusal: str | None = None  # why PyTorch runs it after all


Step = fx.Node | Group


def is_library_call(node: fx.Node) -> bool:
    return _LIBRARY_OP.match(str(node.target)) is not None


def group_nodes(graph: fx.Graph, roles: dict[fx.Node, Role]) -> list[Step]:
    """The groups and PyTorch's nodes, in the order to run them."""
    grouping = _Grouping(roles)
    for node in graph.nodes:
        if roles[node] in (Role.VIEW, Role.FACTORY):
            grouping.add_free(node)
        elif roles[node] is not Role.SIZE and node not in grouping.grouped:
            grouping.add(node)
    return grouping.finish()


class _Grouping:
    def __init__(self, roles: dict[fx.Node, Role]) -> None:
        self.roles = roles
        self.steps: list[Step] = []
        self.waiting: dict[fx.Node, None] = {}
        self.waits_for_library = False
        self.waiting_extents: set[sympy.Symbol] = set()  # those that depend on data
        self.grouped: set[fx.Node] = set()
        # The sources of each view and factory, for a reader that is fused and for one that is not.
        self.behind: dict[tuple[fx.Node, bool], list[fx.Node]] = {}

    def add_free(self, node: fx.Node) -> None:
        self.behind[node, True] = self.sources(node, fused=True)
        if self.roles[node] is Role.VIEW:
            self.behind[node, False] = self.sources(node, fused=False)

    def add(self, node: fx.Node) -> None:
        if self.roles[node] is not Role.EAGER:
            self.keep_devices_apart(node)
            self.keep_extents_apart(node)
        # With nothing waiting, to call PyTorch from a fusion would save no cut.
        is_step = self.roles[node] is Role.EXTERNAL and self.waiting and node.target is not operator.getitem
        if self.roles[node] is Role.FUSED or is_step:
            self.wait([node, *(user for user in node.users if self.is_item_of_result(user))])
            self.waits_for_library |= is_library_call(node) or self.roles[node] is Role.EXTERNAL
            if is_running_total(node):
                self.run_waiting()
            return
        sources = self.sources(node, fused=False)
        for x in sources:
            if self.roles[x] is Role.FACTORY and x not in self.grouped:
                self.keep_devices_apart(x)
                self.wait([x])
        if (
            any(x in self.waiting for x in sources)
            or node.op == "output"
            or mutates(node)
            # It would else run before all the layers that wait, and its result would be held through them.
            or (self.waits_for_library and _allocates(node))
        ):
            self.run_waiting()
        self.steps.append(node)

    def keep_devices_apart(self, node: fx.Node) -> None:
        first = next(iter(self.waiting), None)
        if first is not None and any(x.device != results_of(first)[0].device for x in results_of(node)[:1]):
            self.run_waiting()

    def keep_extents_apart(self, node: fx.Node) -> None:
        """Gives each size that depends on data a group of its own, such as one expert's.

        A plan serves a range of sizes, of one alignment. With one such size a few plans soon serve all calls.
        With those of many experts, nearly every call would be a new combination, and be planned again.
        """
        extents = set().union(*map(extents_from_data, [node, *node.all_input_nodes]))
        if not extents <= self.waiting_extents:
            if self.waiting_extents or self.waits_for_library:
                self.run_waiting()
            self.waiting_extents = extents

    def is_item_of_result(self, node: fx.Node) -> bool:
        return node.target is operator.getitem and self.roles[node] is not Role.SIZE

    def wait(self, nodes: list[fx.Node]) -> None:
        self.waiting.update(dict.fromkeys(nodes))
        self.grouped.update(nodes)

    def run_waiting(self) -> None:
        self.steps.append(Group(list(self.waiting)))
        self.waiting.clear()
        self.waiting_extents = set()
        self.waits_for_library = False

    def sources(self, node: fx.Node, fused: bool) -> list[fx.Node]:
        """The values that must exist for `node` to run, past those that it gets a copy of."""
        found = []
        for x in operands_of(node) if fused else node.all_input_nodes:
            if self.roles[x] is not Role.SIZE:
                found += self.behind.get((x, fused), [x])
        return found

    def finish(self) -> list[Step]:
        """Goes backwards, to find what each group must store and to drop what nothing reads."""
        needed: set[fx.Node] = set()
        kept: list[Step] = []
        for step in reversed(self.steps):
            if isinstance(step, Group):
                step.outputs = [x for x in step.members if x in needed and not is_write(x)]
                for member in reversed(step.members):
                    if member in needed or is_write(member):
                        needed.update([member, *self.sources(member, fused=True)])
                step.members = [x for x in step.members if x in needed]
                if not step.members:
                    continue
            else:
                needed.update(self.sources(step, fused=False))
            kept.append(step)
        return kept[::-1]


def _allocates(node: fx.Node) -> bool:
    return node.op == "call_function" and not is_view(node) and any(x.ndim > 0 for x in results_of(node))
