"""Ctrl-C and fork during long calls. Each case is a process of its own, which this file also provides."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import meshfuse as mf

EMULATOR = mf.Device.open(mf.DeviceKind.Emulator)
DOUBLING = "x = input(f32, [3])\ny = x * 2\noutput(y)"
# The first compile never ends, and later ones are real.
STALLING_COMPILER = '#!/bin/sh\nmkdir "$0.started" 2>/dev/null && exec sleep 600\nexec g++ "$@"\n'


def doubles(executor):
    return np.from_dlpack(executor.run({"x": np.ones(3, np.float32)})["y"]).tolist() == [2, 2, 2]


def wait_for_compiler():
    while not Path(os.environ["MESHFUSE_CXX"] + ".started").exists():
        time.sleep(0.01)


def press_ctrl_c(after=lambda: time.sleep(0.3)):
    """As a terminal does, to the whole process group."""
    threading.Thread(target=lambda: (after(), os.killpg(0, signal.SIGINT))).start()


def planning():
    f = mf.Fusion()
    x = f.input("x", mf.DType.F32, [f.dim("n", 64), 64])
    for _ in range(5000):
        x = mf.softmax(x, 0) + mf.softmax(x, 1)
    f.output("y", x)
    executor = mf.Executor(f, EMULATOR)
    planner, inputs = executor.planner, {"x": np.ones((64, 64), np.float32)}
    for plan in (planner.describe, lambda: planner.output_piece("y"), lambda: executor.layout(inputs)):
        with pytest.raises(KeyboardInterrupt):
            press_ctrl_c(lambda: time.sleep(0.02))
            plan()
        assert executor.statistics.distributions == 0, "it did not stop within the first stage"


def compiling():
    executor = mf.Executor(mf.read_program(DOUBLING), EMULATOR)
    press_ctrl_c(wait_for_compiler)
    with pytest.raises(KeyboardInterrupt):
        doubles(executor)
    assert doubles(executor)


def waiting_for_a_rank():
    first, second = mf.connect_in_process(2, EMULATOR)
    executor = mf.Executor(mf.read_program(DOUBLING), first)
    press_ctrl_c()
    with pytest.raises(KeyboardInterrupt):
        doubles(executor)
    with pytest.raises(mf.Error, match=r"rank 0 gave up.*interrupted"):
        second.all_gather_host(b"")


def waiting_for_a_ranks_thread():
    def body(communicator):
        if communicator.rank == 1:
            doubles(mf.Executor(mf.read_program(DOUBLING), EMULATOR))

    press_ctrl_c(wait_for_compiler)
    with pytest.raises(KeyboardInterrupt):
        mf.run_in_process(2, body, EMULATOR)


def waiting_in_a_callback():
    press_ctrl_c()
    with pytest.raises(KeyboardInterrupt):
        mf.connect(0, 2, lambda *messages: time.sleep(600), device=EMULATOR)


def waiting_for_gloo():
    import torch.distributed as dist

    from meshfuse.torch import connect

    store, groups = dist.HashStore(), {}

    def join(rank):
        groups[rank] = dist.ProcessGroupGloo(store, rank, 2)

    absent_rank = threading.Thread(target=join, args=[1])
    absent_rank.start()
    join(0)
    absent_rank.join()
    press_ctrl_c()
    with pytest.raises(KeyboardInterrupt):
        connect("cpu", groups[0])


def handling_a_signal_with_meshfuse():
    executor = mf.Executor(mf.read_program(DOUBLING), EMULATOR)

    def handler(number, frame):
        with pytest.raises(mf.Error, match="a signal handler cannot plan"):
            doubles(executor)
        raise TimeoutError

    signal.signal(signal.SIGINT, handler)
    press_ctrl_c(wait_for_compiler)
    with pytest.raises(TimeoutError):
        doubles(executor)


def forking_during_a_compile():
    executor = mf.Executor(mf.read_program(DOUBLING), EMULATOR)
    statuses = []

    def fork():
        wait_for_compiler()
        if (child := os.fork()) == 0:
            os._exit(0 if doubles(executor) else 1)
        statuses.append(os.waitpid(child, 0)[1])

    press_ctrl_c(fork)
    with pytest.raises(KeyboardInterrupt):
        doubles(executor)
    assert statuses == [0]


CASES = [
    planning,
    compiling,
    waiting_for_a_rank,
    waiting_for_a_ranks_thread,
    waiting_in_a_callback,
    waiting_for_gloo,
    handling_a_signal_with_meshfuse,
    forking_during_a_compile,
]


@pytest.mark.parametrize("case", CASES)
def test_ctrl_c_ends_the_call_and_leaves_no_files(case, tmp_path):
    compiler, temporary = tmp_path / "compiler", tmp_path / "tmp"
    compiler.write_text(STALLING_COMPILER)
    compiler.chmod(0o700)
    temporary.mkdir()
    settings = {
        "MESHFUSE_CXX": str(compiler),
        "MESHFUSE_CACHE_MB": "0",
        "MESHFUSE_TIMEOUT": "600",
        "GLOO_SOCKET_IFNAME": "lo",
        "TMPDIR": str(temporary),
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor"),
    }
    # Left alone, the waits would outlast this timeout.
    words = [sys.executable, __file__, case.__name__]
    subprocess.run(words, env=os.environ | settings, start_new_session=True, timeout=120, check=True)
    assert list(temporary.iterdir()) == []


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts without it
    globals()[sys.argv[1]]()
