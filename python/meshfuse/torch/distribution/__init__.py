"""`distribute`: ordinary PyTorch code, written for one device, as a fused function of DTensors.

1. `recorder` runs the code on fake tensors of the global shapes, and lists its ATen ops. Meanwhile
   `whole_ops` keeps a few of PyTorch's composites from falling apart.
2. `lowering` turns writes in place into new values, and decomposes the ops that have no rule.
3. `masks` finds the attention that is causal, though it was given a mask.
4. `capture` builds the graph by the rules as the body of a fused function, which differentiates and
   shards it.

`watch` tells when a capture no longer describes the module.
"""

from meshfuse.torch.distribution.module import Distributed, distribute

__all__ = ["Distributed", "distribute"]
