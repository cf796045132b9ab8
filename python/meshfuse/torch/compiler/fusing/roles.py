"""Decides who runs each node of a graph."""

import enum
import operator

import torch
from torch import fx
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx.experimental.symbolic_shapes import statically_known_true

import meshfuse as mf
from meshfuse.torch.compiler.fusing.translation import Translation
from meshfuse.torch.compiler.graph.effects import is_pure, is_write, readers_of
from meshfuse.torch.compiler.graph.nodes import is_strided, results_of, used_results
from meshfuse.torch.compiler.graph.sizes import Symbols, expression_of
from meshfuse.torch.compiler.passes.running_totals import is_running_total
from meshfuse.torch.compiler.rules import RULES, Kind, UnsupportedError


class Role(enum.Enum):
    EAGER = enum.auto()  # PyTorch runs it
    FUSED = enum.auto()  # one fusion computes it
    EXTERNAL = enum.auto()  # PyTorch runs it, and may do so as a step of a fusion
    # The rest cost nothing, so each reader has its own copy.
    VIEW = enum.auto()  # for PyTorch a real view, so that aliasing is as it was
    FACTORY = enum.auto()  # reads no tensor
    SIZE = enum.auto()  # arithmetic on the graph's symbols


_ROLE_OF_KIND = {Kind.COMPUTE: Role.FUSED, Kind.VIEW: Role.VIEW, Kind.FACTORY: Role.FACTORY}


def assign_roles(graph: fx.Graph, symbols: Symbols) -> tuple[dict[fx.Node, Role], dict[fx.Node, str]]:
    """Each node's role, and why each op that is left to PyTorch is so."""
    on_gpu = any(x.is_cuda for node in graph.nodes for x in results_of(node))
    roles: dict[fx.Node, Role] = {}
    reasons = {}
    accepted: set[str] = set()
    for node in graph.nodes:
        value = node.meta.get("val")
        if node.op != "call_function":
            roles[node] = Role.EAGER
        elif isinstance(value, torch.SymInt) and _is_arithmetic(node, roles, symbols):
            roles[node] = Role.SIZE
        elif node.target is operator.getitem:
            roles[node] = roles[node.all_input_nodes[0]]
        elif node in symbols.makers:
            roles[node] = Role.EAGER
            reasons[node] = "the size of its result depends on data"
        else:
            try:
                roles[node] = _try_alone(node, symbols, on_gpu, accepted)
            except (UnsupportedError, mf.Error) as refusal:
                roles[node] = Role.EXTERNAL if _can_be_a_step(node, symbols, on_gpu) else Role.EAGER
                reasons[node] = str(refusal)
    return roles, reasons


def is_fused(node: fx.Node, symbols: Symbols) -> bool:
    try:
        return _try_alone(node, symbols, results_of(node)[0].is_cuda, set()) is Role.FUSED
    except (UnsupportedError, mf.Error):
        return False


def _is_arithmetic(node: fx.Node, roles: dict[fx.Node, Role], symbols: Symbols) -> bool:
    """A number from data is taken as it comes. What tracing assumed of it is yet to be asserted."""
    from_data = node.target is torch.ops.aten._local_scalar_dense.default or any(
        x.op == "call_function" and roles[x] is Role.EAGER for x in node.all_input_nodes
    )
    return not from_data and symbols.can_compute(expression_of(node.meta["val"]))


def _try_alone(node: fx.Node, symbols: Symbols, on_gpu: bool, accepted: set[str]) -> Role:
    """Builds the node in a fusion of its own, so that the rules are the only statement of what works.

    `accepted` has the signatures of those that have been built, which a model's layers repeat.
    """
    results = results_of(node)
    if node.target not in RULES or not results:
        raise UnsupportedError("meshfuse has no such op")
    if is_write(node) and node.all_input_nodes[0].op != "placeholder" and not is_running_total(node):
        raise UnsupportedError("it writes to a tensor that is no input of the graph")
    device, role = _device_of(results, on_gpu), _ROLE_OF_KIND[RULES[node.target].kind]
    stored = results if role is not Role.VIEW and not is_write(node) else []
    if (signature := _signature_of(node)) not in accepted:
        translation = Translation([node], device, symbols, symbols.examples)
        translation.sizes(n for x in stored for n in x.stride())
        accepted.add(signature)
    for x in stored:
        is_dense = is_non_overlapping_and_dense_or_false(x) and statically_known_true(x.storage_offset() == 0)
        # What AOTAutograd makes of a write to a view has the view's gaps, which few readers could notice.
        if not is_dense and any(x.op == "output" or "as_strided" in str(x.target) for x in readers_of(node)):
            raise UnsupportedError("the result must keep the gaps of a larger tensor")
    return role


def _signature_of(node: fx.Node) -> str:
    """All that a rule sees of the node. As text, since `1 == 1.0` and symbolic sizes compare by guards."""

    def describe(x: object) -> object:
        if not isinstance(x, torch.Tensor):
            return type(x), x
        return (x.dtype, x.device, x.shape, x.stride()) if is_strided(x) else None

    arguments = fx.map_arg((node.args, node.kwargs), lambda x: repr(describe(x.meta.get("val"))))
    return repr((node.target, arguments, [describe(x) for x in results_of(node)], "ranks" in node.meta))


def _can_be_a_step(node: fx.Node, symbols: Symbols, on_gpu: bool) -> bool:
    results = used_results(node)
    if not is_pure(node) or not results:
        return False
    try:
        Translation([node], _device_of(list(results.values()), on_gpu), symbols, symbols.examples, [node])
    except (UnsupportedError, mf.Error):
        return False
    return True


def _device_of(results: list[torch.Tensor], on_gpu: bool) -> torch.device:
    for x in results:
        if not is_strided(x):
            raise UnsupportedError("the result is not a dense tensor")
        # Next to GPU work, a CPU op is bookkeeping that the emulator would only slow down.
        if x.device.type != ("cuda" if on_gpu else "cpu"):
            raise UnsupportedError(f"it runs on {x.device}")
    return results[0].device
