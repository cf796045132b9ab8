"""A graph with collectives, at run time.

A collective of meshfuse's does not pair up with one of PyTorch's, and any rank may have recompiled, or gone
back to eager, since the last call. So before each call the ranks tell each other which graph they are about
to run. Those graphs are compiled together the first time that they meet:

    1. Each rank names its graph, its sizes, its place in the program, and any argument that it cannot read.
    2. If these graphs are new to each other, the ranks exchange outlines, and remove the differences.
    3. Each compiles the result, and they check that their fusions are the same.

All ranks draw their conclusions from the same messages. So all run the fusions, or all leave this call's
collectives to PyTorch.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import fx

import meshfuse as mf
from meshfuse.torch.bounded_dict import BoundedDict
from meshfuse.torch.compiler.calls.boxed_call import Boxed
from meshfuse.torch.compiler.calls.fused_group import FusedGroup
from meshfuse.torch.compiler.collectives import ops
from meshfuse.torch.compiler.collectives.differences import digest, name_of, outline_of, without_differences
from meshfuse.torch.compiler.collectives.meeting import Meetings
from meshfuse.torch.compiler.collectives.ranks import Ranks, group_name_of, group_named, groups_of
from meshfuse.torch.compiler.collectives.recognition import recognize
from meshfuse.torch.compiler.graph.nodes import results_of
from meshfuse.torch.compiler.graph.sizes import Symbols, check_64_bits
from meshfuse.torch.compiler.rules import UnsupportedError
from meshfuse.torch.compiler.settings import Settings
from meshfuse.torch.plain_memory import why_unreadable

Compile = Callable[[fx.GraphModule], fx.GraphModule]

# All the groups of a job meet in one store, which one thread serves.
_LARGEST_WORLD_THAT_MEETS = 128
_MOST_SIZES_IN_LOCKSTEP = 4096
_BACKEND_OF_DEVICE = {"cpu": "gloo", "cuda": "nccl"}

_graph_numbers = itertools.count()


def compile_with_collectives(module: fx.GraphModule, settings: Settings, compile_graph: Compile) -> Boxed:
    """`compile_graph` makes the module that runs a graph, and leaves PyTorch's collectives as they are."""
    if groups := groups_of(module.graph):
        try:
            return SharedGraph(module, ranks_for(module.graph, settings), settings, compile_graph)
        except UnsupportedError as refusal:
            if settings.report is not None:
                settings.report.collectives_left[str(refusal)] += groups.total()
    return compile_graph(module).forward


def ranks_for(graph: fx.Graph, settings: Settings) -> Ranks:
    """The group with most of the graph's collectives."""
    ((name, _),) = groups_of(graph).most_common(1)
    device = next(results_of(node)[0].device for node in graph.nodes if group_name_of(node) == name)
    options = {
        "strict_communication": True,
        "peer_memory": settings.peer_memory,
        "overlap_budget": settings.overlap_budget,
        "links": settings.links,
    }
    return Ranks(name, group_named(name).size(), device, options)


def _check_that_ranks_can_share(graph: fx.Graph, ranks: Ranks, settings: Settings) -> None:
    if settings.collectives == "pytorch":
        raise UnsupportedError('the option collectives is "pytorch"')
    if settings.cuda_graphs and ranks.device.type == "cuda" and settings.collectives != "lockstep":
        raise UnsupportedError(
            'a CUDA graph would skip the ranks\' meeting, so collectives must be "lockstep"'
        )
    if ranks.size == 1:
        raise UnsupportedError("the group has one rank")
    backend = ranks.group._get_backend(ranks.device).name() if ranks.device.type in _BACKEND_OF_DEVICE else ""
    if not backend.startswith(_BACKEND_OF_DEVICE.get(ranks.device.type, "nccl")):
        raise UnsupportedError("the group uses neither NCCL on GPUs nor gloo on CPUs")
    if Symbols(graph).finds_sizes_in_data:
        raise UnsupportedError("a size depends on data, so ranks cannot compare it beforehand")
    if settings.collectives == "auto" and dist.get_world_size() > _LARGEST_WORLD_THAT_MEETS:
        raise UnsupportedError(f'past {_LARGEST_WORLD_THAT_MEETS} ranks, collectives must be "lockstep"')


class SharedGraph:
    """Takes the graph's arguments as a list, which it empties."""

    def __init__(
        self, module: fx.GraphModule, ranks: Ranks, settings: Settings, compile_graph: Compile
    ) -> None:
        _check_that_ranks_can_share(module.graph, ranks, settings)
        self._module = module
        self._ranks = ranks
        self._settings = settings
        self._compile = compile_graph
        self._number = next(_graph_numbers)
        self._recognized, self._unrecognized = recognize(module, ranks)
        self._count = groups_of(module.graph).total()
        positions = {node: i for i, node in enumerate(module.graph.find_nodes(op="placeholder"))}
        self._size_sources = [(positions[x.node], x.dim) for x in Symbols(module.graph).sources.values()]
        # By the numbers of the ranks' graphs. A string is why they have no fusions in common.
        self._compiled: dict[tuple[Meetings, tuple[int, ...]], Boxed | str] = {}
        # By sizes.
        self._in_lockstep: dict[tuple[Meetings, tuple[int, ...]], Boxed] = BoundedDict(
            _MOST_SIZES_IN_LOCKSTEP
        )
        self._reported: set[str] = set()

    def __call__(self, arguments: list[Any]) -> Any:
        meetings = Meetings.of(self._ranks.group)
        sizes = tuple(
            arguments[i] if dim is None else arguments[i].size(dim) for i, dim in self._size_sources
        )
        run = self._in_lockstep.get((meetings, sizes))
        if run is None:
            try:
                run = self._agree(meetings, sizes, _obstacle_among(arguments))
            except UnsupportedError as refusal:
                self._report_refusal(str(refusal))
            if self._settings.collectives == "lockstep" and run is not None:
                self._in_lockstep[meetings, sizes] = run
        if run is None:
            return self._alone(arguments)
        with meetings.not_counting(self._ranks.device):
            return run(arguments)

    @functools.cached_property
    def _alone(self) -> Boxed:
        return self._compile(self._module).forward

    def _agree(self, meetings: Meetings, sizes: tuple[int, ...], obstacle: str | None) -> Boxed:
        place = meetings.collectives_so_far(self._ranks.device)
        messages = self._exchange(meetings, [self._number, sizes, place, obstacle])
        graphs, all_sizes, places, obstacles = zip(*messages, strict=True)
        for rank, theirs in enumerate(obstacles):
            if theirs is not None:
                raise UnsupportedError(f"an argument of rank {rank} {theirs}")
        _require_equal(places, "the ranks have started different numbers of collectives")
        _require_equal(all_sizes, "the ranks have different dynamic sizes")
        if (meetings, graphs) not in self._compiled:
            try:
                self._compiled[meetings, graphs] = self._compile_together(meetings)
            except UnsupportedError as refusal:
                self._compiled[meetings, graphs] = str(refusal)
        run = self._compiled[meetings, graphs]
        if isinstance(run, str):
            raise UnsupportedError(run)
        return run

    def _compile_together(self, meetings: Meetings) -> Boxed:
        outlines = self._exchange(meetings, outline_of(self._recognized.graph, self._ranks.size))
        module, numbers = without_differences(self._recognized, outlines, self._ranks)
        recognized = _count_collectives(module)
        if not recognized:
            raise UnsupportedError("; ".join(self._unrecognized))
        compiled = self._compile(module)
        own = digest(_communicating_steps(compiled))
        _require_equal(self._exchange(meetings, own), "the ranks' fusions differ")
        if (report := self._settings.report) is not None:
            refused = _count_collectives(compiled)
            report.collectives += recognized - refused
            report.collectives_left += self._unrecognized + Counter({"no fusion takes it": refused.total()})

        def run(arguments: list[Any]) -> Any:
            arguments += numbers
            return compiled.forward(arguments)

        return run

    def _exchange(self, meetings: Meetings, message: Any) -> list[Any]:
        return meetings.exchange(message, self._settings.meeting_timeout)

    def _report_refusal(self, reason: str) -> None:
        if self._settings.report is not None and reason not in self._reported:
            self._reported.add(reason)
            self._settings.report.collectives_left[reason] += self._count


def _obstacle_among(arguments: list[Any]) -> str | None:
    """Why this rank might hand a fusion back to PyTorch when the others do not."""
    try:
        check_64_bits(*arguments)
    except UnsupportedError:
        return "is an integer past 64 bits"
    return next(filter(None, (why_unreadable(x) for x in arguments if isinstance(x, torch.Tensor))), None)


def _require_equal(messages: Sequence[Any], reason: str) -> None:
    if any(message != messages[0] for message in messages):
        raise UnsupportedError(reason)


def _count_collectives(module: fx.GraphModule) -> Counter[str]:
    return Counter(name_of(x).split(".")[0] for x in module.graph.nodes if x.target in ops.COLLECTIVES)


def _communicating_steps(compiled: fx.GraphModule) -> list[str]:
    """In order, the text of each fusion that has a mesh, and the name of each collective outside those."""
    steps = []
    for node in compiled.graph.nodes:
        group = getattr(compiled, node.target) if node.op == "call_module" else None
        if isinstance(group, FusedGroup) and group.programs[0].ranks is not None:
            steps.append(mf.write_program(group.programs[0].fusion))
        elif node.target in ops.COLLECTIVES or group_name_of(node) is not None:
            steps.append(name_of(node))
    return steps
