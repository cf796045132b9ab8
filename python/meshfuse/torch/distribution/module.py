"""The call `distribute`, and the captures that its result keeps."""

import collections
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

import meshfuse as mf
from meshfuse.torch.bounded_dict import BoundedDict
from meshfuse.torch.distribution.capture import Capture, traits_of
from meshfuse.torch.function.call import Leaves, Placements, key_of_constant

# For one kind of arguments: enough for training and evaluation, with and without frozen layers.
_MOST_CAPTURES = 4
_MOST_KINDS_OF_ARGUMENTS = 512


class Distributed(torch.nn.Module):
    """What `distribute` returns. A module is its child `module`, and keeps its own parameters."""

    def __init__(self, module: Callable[..., Any], placements: Sequence[Placements], **options: Any) -> None:
        super().__init__()
        self.module = module
        self.training = getattr(module, "training", True)
        self._placements = placements
        self._options = options
        self._captures: dict[Hashable, collections.deque[Capture]] = BoundedDict(_MOST_KINDS_OF_ARGUMENTS)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has other parameters, so it traces anew."""
        return {**vars(self), "_captures": BoundedDict(_MOST_KINDS_OF_ARGUMENTS)}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        positional = [f"argument {i}" for i in range(len(args))]
        leaves = Leaves(dict(zip(positional, args, strict=True)) | kwargs)
        key = (
            leaves.key(),
            _modes(),
            *(
                traits_of(x) if isinstance(x, torch.Tensor) else key_of_constant(name, x)
                for name, x in leaves.values.items()
            ),
        )
        captures = self._captures.get(key) or collections.deque(maxlen=_MOST_CAPTURES)
        capture = next((capture for capture in captures if capture.is_current()), None)
        if capture is None:
            if len(captures) == _MOST_CAPTURES:
                warnings.warn(
                    "distribute traces and compiles again and again, since an attribute of a module or a "
                    "variable of the function keeps changing: pass that value as a tensor argument",
                    stacklevel=1,
                )

            def run(arguments: dict[str, Any]) -> Any:
                keywords = {name: arguments[name] for name in kwargs}
                return self.module(*(arguments[name] for name in positional), **keywords)

            capture = Capture(self.module, run, leaves, self._placements, self._options)
            captures.appendleft(capture)
            self._captures[key] = captures
        return capture(leaves)


def _modes() -> Hashable:
    """PyTorch's settings that change which ops the same code runs."""
    autocast = [
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")
    ]
    return torch.is_grad_enabled(), torch.get_default_dtype(), *autocast


def distribute(
    module: Callable[..., Any],
    /,
    *,
    placements: Sequence[Placements] = (),
    saved_bytes: int | None = None,
    links: mf.LinkModel | None = None,
    overlap_budget: int | None = None,
    peer_memory: bool = False,
) -> Distributed:
    """Runs a module or function that is written for one device on DTensor parameters and inputs.

    meshfuse chooses the sharding of all that lies between them, forward and backward. Plain tensors count as
    replicated. The Python code runs once for each new combination of shapes, dtypes and other arguments.

    placements: for each tensor that is returned, its DTensor placements, or None to let the compiler choose.
    The other options are those of `fusion`.
    """
    if not callable(module):
        raise mf.Error(f"distribute takes a module or a function, and got a {type(module).__name__}")
    return Distributed(
        module,
        placements,
        saved_bytes=saved_bytes,
        links=links,
        overlap_budget=overlap_budget,
        peer_memory=peer_memory,
    )
