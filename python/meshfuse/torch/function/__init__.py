"""Python functions as fusions that take tensors and DTensors.

A `Call` sorts the arguments. For each new kind of call the body is run in a `Trace`, which gives a `Program`:
a forward `Pass`, and a backward one if an argument requires grad.
"""

from meshfuse.torch.function.factories import arange, full, rand
from meshfuse.torch.function.fused_function import FusedFunction, fusion
from meshfuse.torch.function.passes import record_plans

__all__ = ["FusedFunction", "arange", "full", "fusion", "rand", "record_plans"]
