import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def pytest_addoption(parser):
    parser.addoption("--all-opinfos", action="store_true", help="run every OpInfo sample, not a quick subset")


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture
def report():
    """For a test that compiles, from a clean start."""
    import torch

    from meshfuse.torch import Report

    torch.manual_seed(0)
    torch.compiler.reset()
    return Report()


@pytest.fixture(scope="session")
def command():
    """Runs a command with its ranks on loopback, and returns what it printed."""
    loopback = {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,vader",
        "OMPI_MCA_oob_tcp_if_include": "lo",
        "OMPI_MCA_plm": "isolated",
        "OMPI_MCA_mpi_yield_when_idle": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "OMPI_MCA_hwloc_base_binding_policy": "none",
    }

    def run(*words, cwd=None, without=()):
        env = {name: value for name, value in (os.environ | loopback).items() if name not in without}
        done = subprocess.run([str(word) for word in words], cwd=cwd, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-8000:]
        return done.stdout

    return run


@pytest.fixture(scope="session")
def torchrun(command):
    def run(script, processes):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
        return command(*launcher, "--master-addr=127.0.0.1", f"--master-port={port}", script)

    return run


def pytest_terminal_summary(terminalreporter):
    """Shows what the tests measured."""
    samples = 0
    for report in terminalreporter.getreports("passed"):
        for name, value in report.user_properties:
            if name == "samples":
                samples += value
            else:
                terminalreporter.line(f"{report.head_line}: {value}")
    if samples:
        terminalreporter.line(f"{samples} OpInfo samples match eager")
