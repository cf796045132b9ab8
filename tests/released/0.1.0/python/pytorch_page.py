"""The blocks of docs/pytorch.md for one process."""

import numpy as np

import meshfuse as mf

f = mf.Fusion()
x = f.input("x", mf.DType.F32, [f.dim("rows"), 8])
f.output("y", mf.softmax(x * f.scalar("scale", 1.0), -1))

executor = mf.Executor(f, mf.Device.open(mf.DeviceKind.Emulator))
y = executor.run({"x": np.ones((3, 8), np.float32)}, scalars={"scale": 0.5})["y"]
assert np.allclose(np.from_dlpack(y), 1 / 8)

import torch

from meshfuse.torch import Report

model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.LayerNorm(16))
report = Report()


@torch.compile(backend="meshfuse", options={"report": report})
def loss(x):
    return model(x).cumsum(0).square().mean()


loss(torch.randn(4, 8)).backward()
print(report)
