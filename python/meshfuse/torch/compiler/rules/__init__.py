"""How each ATen op is built from meshfuse's ops. Importing a module fills in its part of RULES."""

from meshfuse.torch.compiler.rules import (  # noqa: F401
    factories,
    indexing,
    layout,
    matmuls,
    ordering,
    pointwise,
    reductions,
)
from meshfuse.torch.compiler.rules.registry import RULES, Kind, Result, UnsupportedError

__all__ = ["RULES", "Kind", "Result", "UnsupportedError"]
