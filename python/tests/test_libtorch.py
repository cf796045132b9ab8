"""The C++ example that trains with libtorch."""

import re

import pytest


def test_the_sharded_mlp_follows_autograd(root, command):
    printed = command("mpirun", "-np", 4, root / "build/examples/libtorch/train_mlp")
    steps = [
        (float(ours), float(theirs)) for ours, theirs in re.findall(r"loss (\S+) +libtorch (\S+)", printed)
    ]
    assert len(steps) == 20
    for ours, theirs in steps:
        assert ours == pytest.approx(theirs, rel=1e-4)
    assert steps[-1][0] < 0.8 * steps[0][0]
