"""A pytest plugin that announces each test as jobs.py expects, and leaves out those that an earlier process
has started."""

import os
from pathlib import Path

import pytest

from gpu_checker.jobs import GPU_FAULT


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--started-tests", help="a file that lists the tests started so far")


def pytest_configure(config: pytest.Config) -> None:
    if path := config.getoption("started_tests"):
        config.pluginmanager.register(Progress(Path(path)))


class Progress:
    def __init__(self, started: Path) -> None:
        self._started = started
        self._outcome = "passed"
        self._resumes = started.exists()

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        started = self._started.read_text().splitlines() if self._resumes else []
        items[:] = [item for item in items if item.nodeid not in started]

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        with self._started.open("a") as file:
            print(nodeid, file=file)
        self._outcome = "passed"
        print(f"\n[started] {nodeid}", flush=True)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._outcome != "failed" and not report.passed:
            self._outcome = report.outcome
        if report.failed:
            print(report.longreprtext, flush=True)
            if GPU_FAULT.search(report.longreprtext):
                os._exit(1)  # every later test would fail in this process

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        print(f"\n[{self._outcome}] {nodeid}", flush=True)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._resumes and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK
