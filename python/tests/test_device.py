"""The bindings on device memory and streams: a GPU's with MESHFUSE_TEST_DEVICE=cuda, else the emulator's."""

import os

import numpy as np
import pytest

import meshfuse as mf


@pytest.fixture
def device():
    on_gpu = os.environ.get("MESHFUSE_TEST_DEVICE") == "cuda"
    return mf.Device.open(mf.DeviceKind.Cuda if on_gpu else mf.DeviceKind.Emulator)


def test_a_bound_call_runs_on_the_callers_stream(device):
    program = "a = scalar(2.0)\nx = input(f32, [3, 3])\ny = matmul(x * a, x)\noutput(y)"
    executor = mf.Executor(mf.read_program(program), device)
    stream = device.create_stream()
    x = np.arange(9, dtype=np.float32).reshape(3, 3)
    call = executor.bind({"x": mf.upload(device, x, strides=[1, 4], offset=1)}, stream=stream.handle)
    for a in (2.0, -0.5):
        call.set_scalar("a", a)
        call.run()
        y = mf.download(device, call.outputs["y"], stream.handle)
        np.testing.assert_array_equal(np.from_dlpack(y), (x * a) @ x)
    assert all(step.measured_seconds > 0 for step in call.profile().steps)
    del call  # its outputs are freed on the stream


def test_an_index_out_of_range_is_raised_by_synchronize(device):
    program = "table = input(f32, [4, 8])\ni = input(i64, [1])\ny = index_select(table, 0, i)\noutput(y)"
    executor = mf.Executor(mf.read_program(program), device)
    table, i = mf.upload(device, np.zeros((4, 8), np.float32)), mf.upload(device, np.array([4]))
    executor.run({"table": table, "i": i})
    with pytest.raises(mf.Error, match="out of range"):
        executor.synchronize()


def test_ranks_that_share_the_device_match_the_reference(device, root):
    fusion = mf.read_program((root / "examples/bias_gelu.fusion").read_text())
    whole = mf.random_inputs(fusion)
    gathered = {}

    def rank(communicator):
        executor = mf.Executor(fusion, communicator)
        gathered[executor.rank] = executor.gather(executor.run(executor.scatter(whole)))

    mf.run_in_process(4, rank, device)
    (comparison,) = mf.compare_with_reference(fusion, whole, gathered[0][0])
    assert comparison.elements > 0 and comparison.mismatches == 0


def test_skipped_emulation_writes_nothing():
    f = mf.Fusion()
    f.output("y", f.input("x", mf.DType.F32, [4]) + 1)
    executor = mf.Executor(f, mf.Device.open(mf.DeviceKind.Emulator))
    x, y = np.ones(4, np.float32), np.zeros(4, np.float32)
    mf.skip_emulation(True)
    try:
        executor.run_into({"x": x}, {"y": y})
    finally:
        mf.skip_emulation(False)
    assert y.tolist() == [0] * 4
    executor.run_into({"x": x}, {"y": y})
    assert y.tolist() == [2] * 4
