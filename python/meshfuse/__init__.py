"""Fused CUDA kernels and collectives for sharded tensor programs.

This is the C++ API under the same names. Tensors cross by DLPack; `meshfuse.torch` serves PyTorch.
"""

from meshfuse._core import *  # noqa: F403
