"""What a cached graph depends on, beyond what PyTorch's own key has.

That key has Dynamo's graph without its comments, the inputs' shapes and dtypes, and PyTorch's version and
configuration. What else it has differs from one release of PyTorch to the next.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import fx
from torch.distributed.device_mesh import DeviceMesh

from meshfuse import _core
from meshfuse.torch.compiler.graph.origin import argument_names, place_of
from meshfuse.torch.compiler.graph.traversal import nodes_of

_PYTORCHS_NAMESPACES = {
    "aten",
    "prims",
    "c10d",
    "c10d_functional",
    "_c10d_functional",
    "_c10d_functional_autograd",
    "_dtensor",
}


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _digest_of_meshfuse() -> str:
    package = Path(__file__).parents[2]
    sources = [hashlib.sha256(path.read_bytes()).digest() for path in sorted(package.rglob("*.py"))]
    native = Path(_core.__file__).stat()
    return _digest(sources, native.st_size, native.st_mtime_ns)


# On import, so that it is of the code that runs, even if the files are edited later.
_MESHFUSE = _digest_of_meshfuse()


def key_beyond_pytorchs(
    captured: fx.GraphModule, example_inputs: Sequence[Any], decompositions: Mapping[Any, Callable[..., Any]]
) -> str:
    return _digest(
        _MESHFUSE,
        sorted((str(op), _name_of(rule)) for op, rule in decompositions.items()),
        # The stored graph has its origins, so equal ops from another module or line are another entry.
        [place_of(node) for node in nodes_of(captured)],
        argument_names(captured),
        _shared_memory(example_inputs),
        _modes(),
        _process_groups(),
    )


def forget_hashes_of_meshes(example_inputs: Sequence[Any]) -> None:
    """PyTorch's key has each DeviceMesh whole, with a remembered hash that differs in every process."""
    for x in example_inputs:
        mesh = getattr(x, "real_obj", x)
        if isinstance(mesh, DeviceMesh):
            root = mesh._get_root_mesh()
            for related in (mesh, root, *root._flatten_mapping.values()):
                related._hash = None


def calls_unseen_code(captured: fx.GraphModule) -> bool:
    """Whether AOTAutograd will trace through Python that no key has, and that may be edited.

    That is the derivative of a custom op, or the `__torch_dispatch__` of a tensor subclass.
    """
    for node in nodes_of(captured):
        op: Any = getattr(node.target, "overloadpacket", node.target)
        is_op = isinstance(op, torch._ops.OpOverloadPacket)
        if is_op and op._qualified_op_name.partition("::")[0] not in _PYTORCHS_NAMESPACES:
            return True
        value = node.meta.get("example_value")
        if isinstance(value, torch.Tensor) and type(value).__module__.partition(".")[0] != "torch":
            return True
    return False


def _name_of(rule: Callable[..., Any]) -> str:
    return f"{getattr(rule, '__module__', '')}.{getattr(rule, '__qualname__', type(rule).__name__)}"


def _shared_memory(inputs: Sequence[Any]) -> list[object]:
    """Where the arguments that share memory lie in it. A write to one is traced as a write to all of it."""
    sharers = defaultdict(list)
    for i, x in enumerate(inputs):
        if isinstance(x, torch.Tensor) and torch._C._has_storage(x) and not x.is_nested:
            storage, base = x.untyped_storage(), x if x._base is None else x._base
            sharers[storage._cdata].append((i, x.storage_offset(), storage.nbytes(), base.shape))
    return [places for places in sharers.values() if len(places) > 1]


def _modes() -> list[object]:
    """The switches that decide which ATen ops a function becomes."""
    backends = torch.backends
    return [
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.are_deterministic_algorithms_enabled(),
        [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")],
        backends.cudnn.enabled,
        backends.mkldnn.enabled,
        backends.cuda.flash_sdp_enabled(),
        backends.cuda.mem_efficient_sdp_enabled(),
        backends.cuda.cudnn_sdp_enabled(),
        backends.cuda.math_sdp_enabled(),
        backends.cuda.fp16_bf16_reduction_math_sdp_allowed(),
        torch._C._get_sdp_priority_order(),
    ]


def _process_groups() -> object:
    """A graph of DTensors has its rank's offsets and its groups' names as constants."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    world = dist.distributed_c10d._world
    return dist.get_rank(), [
        (name, list(world.pg_group_ranks[group])) for group, name in world.pg_names.items()
    ]
