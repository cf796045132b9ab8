"""Runs programs that may fail, crash or hang, and says which test did, and in which step.

A job is one test, unless it announces several with lines such as these:

    [started] test_a.py::test_add
    [passed] test_a.py::test_add       (or [failed], or [skipped])
    [started] test_a.py::test_cat

If it ends or falls silent here, test_cat takes the blame, and the job is started again. Such a program
remembers what it has started, and so goes on from the next test.
"""

import contextlib
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path

# An error after which the process cannot use the GPU, in meshfuse's words or PyTorch's.
GPU_FAULT = re.compile(r"must restart|CUDA error")

_ANNOUNCEMENT = re.compile(r"\[(started|passed|failed|skipped)\] (.+)\n")
_TRACED_STEP = re.compile(r"meshfuse: (rank \d+) (starts|has ended) (.+)\n")
_POLL_SECONDS = 0.05
_CUT_SHORT = "was running when the part's time ran out"


@dataclass(frozen=True)
class Job:
    name: str
    command: Sequence[str]
    seconds: float  # for each test, after which it counts as hung
    environment: Mapping[str, str] = field(default_factory=dict)
    # For a job that announces its tests: the command that runs just one of them.
    command_for: Callable[[str], Sequence[str]] | None = None
    skipped_if: str = r"(?s)\A(?!.*\[  FAILED  \]).*\[  SKIPPED \]"  # a pattern in its output


class State(Enum):
    PASSED = "passed"
    SKIPPED = "skipped"
    FAILED = "failed"
    NOT_RUN = "not run"


@dataclass(frozen=True)
class Result:
    job: Job
    test: str
    state: State
    output: str = ""
    problem: str = ""
    # A GPU reports a fault late and a hang never, so such a test is run again step by step.
    step_is_unknown: bool = False

    @property
    def ran_out_of_time(self) -> bool:
        return self.state == State.NOT_RUN or self.problem == _CUT_SHORT

    def alone(self) -> Job | None:
        """A job that runs just this test. None if it never ended, or if a process failed between tests."""
        job = self.job
        if self.ran_out_of_time or (job.command_for and self.test == job.name):
            return None
        command = job.command_for(self.test) if job.command_for else job.command
        return replace(job, name=self.test, command=command, command_for=None)


@dataclass(frozen=True)
class _Ending:
    output: str
    problem: str = ""
    abrupt: bool = False


def _unended_steps(output: str) -> list[str]:
    steps = {rank: step if event == "starts" else None for rank, event, step in _TRACED_STEP.findall(output)}
    return [f"{step} on {rank}" for rank, step in sorted(steps.items()) if step]


class Runner:
    """Runs the jobs of one part."""

    def __init__(
        self,
        folder: Path,
        logs: Path,
        environment: Mapping[str, str],
        deadline: float,
        slack: float = 1,
        launcher: Sequence[str] = (),
    ) -> None:
        self._folder, self._logs, self._environment = folder, logs, environment
        self._deadline, self._slack, self._launcher = deadline, slack, launcher
        self._cancelled = threading.Event()

    def run(self, jobs: Sequence[Job], at_once: int) -> list[Result]:
        with self._pool(at_once) as pool:
            results = [result for each in pool.map(self._run_job, jobs) for result in each]
            # Last, so that looking into one failure takes no time from the other tests.
            return list(pool.map(self._find_step, results))

    def run_once(self, jobs: Sequence[Job], at_once: int) -> list[Result]:
        """One process and one result for each job. A job that time cuts short counts as not run."""
        with self._pool(at_once) as pool:
            return list(pool.map(self._run_process, jobs))

    @contextlib.contextmanager
    def _pool(self, at_once: int) -> Iterator[ThreadPoolExecutor]:
        with ThreadPoolExecutor(at_once) as pool:
            try:
                yield pool
            except BaseException:
                self._cancelled.set()
                raise

    def _out_of_time(self) -> bool:
        return time.monotonic() >= self._deadline or self._cancelled.is_set()

    def _run_job(self, job: Job) -> list[Result]:
        results: list[Result] = []
        attempt = 0
        while not self._out_of_time():
            ending = self._execute(job, job.name + (f".{attempt}" if attempt else ""))
            unfinished: re.Match[str] | None = None
            for line in _ANNOUNCEMENT.finditer(ending.output):
                if line[1] != "started":
                    output = ending.output[unfinished.end() if unfinished else 0 : line.start()]
                    state = State(line[1])
                    results.append(Result(job, line[2], state, output, "failed" * (state == State.FAILED)))
                unfinished = line if line[1] == "started" else None
            if unfinished is None:
                return results + self._verdict_on_process(job, ending, results)
            if any(result.test == unfinished[2] for result in results):
                return results  # it has not remembered, and would never get further
            output = ending.output[unfinished.end() :]
            problem = ending.problem or "exited in the middle"
            results.append(Result(job, unfinished[2], State.FAILED, output, problem, step_is_unknown=True))
            attempt += 1
        return [*results, Result(job, f"the rest of {job.name}" if attempt else job.name, State.NOT_RUN)]

    def _run_process(self, job: Job) -> Result:
        if self._out_of_time() or (ending := self._execute(job, job.name)).problem == _CUT_SHORT:
            return Result(job, job.name, State.NOT_RUN)
        return self._verdict_on_process(job, ending, [])[0]

    def _verdict_on_process(self, job: Job, ending: _Ending, announced: list[Result]) -> list[Result]:
        """Nothing if the tests that it announced account for how it ended."""
        explained = not ending.abrupt and any(result.state == State.FAILED for result in announced)
        if announced and (explained or not ending.problem):
            return []
        if not announced and re.search(job.skipped_if, ending.output) and not ending.abrupt:
            return [Result(job, job.name, State.SKIPPED, ending.output)]
        if not ending.problem:
            return [Result(job, job.name, State.PASSED, ending.output)]
        unknown = job.command_for is None and (ending.abrupt or bool(GPU_FAULT.search(ending.output)))
        return [Result(job, job.name, State.FAILED, ending.output, ending.problem, unknown)]

    def _find_step(self, result: Result) -> Result:
        if not result.step_is_unknown or self._out_of_time() or (job := result.alone()) is None:
            return result
        traced = replace(job, environment={**job.environment, "MESHFUSE_TRACE_STEPS": "1"})
        ending = self._execute(traced, f"{result.test}.traced")
        if not ending.problem:
            return replace(result, problem=f"{result.problem}, but passed alone and step by step")
        steps = _unended_steps(ending.output)
        where = f"in {' and '.join(steps)}" if steps else "outside meshfuse's steps"
        return replace(result, problem=f"{result.problem}, {where}")

    def _execute(self, job: Job, log_name: str) -> _Ending:
        self._logs.mkdir(parents=True, exist_ok=True)
        log = self._logs / (re.sub(r"[^\w.-]+", "_", log_name)[-200:] + ".log")
        with log.open("w") as file:
            # Through `env`, a program that is missing is a failed job like any other.
            process = subprocess.Popen(
                ["env", *self._launcher, *job.command],
                cwd=self._folder,
                env={**self._environment, **job.environment},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        try:
            problem = self._watch(process, log, job.seconds * self._slack)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any ranks that it started
            status = process.wait()
        output = log.read_text(errors="replace")
        if problem or status < 0:
            return _Ending(output, problem or f"crashed ({signal.strsignal(-status)})", abrupt=True)
        return _Ending(output, f"exited with status {status}" if status else "")

    def _watch(self, process: subprocess.Popen[bytes], log: Path, patience: float) -> str | None:
        """Waits for the process to end, or says why it is to be killed."""
        last_progress = time.monotonic()
        with log.open("rb") as file:
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
                    return None
                if _ANNOUNCEMENT.search(file.read().decode(errors="replace")):
                    last_progress = time.monotonic()
                if self._out_of_time():
                    return _CUT_SHORT
                if time.monotonic() - last_progress > patience:
                    return f"hung for {patience:g} s"
