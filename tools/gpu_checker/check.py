"""Runs parts one after another in an unpacked bundle, and keeps a summary that is complete after each."""

import os
import re
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gpu_checker import machine
from gpu_checker.bundle import Origin
from gpu_checker.diagnosis import diagnose, worth_diagnosing
from gpu_checker.jobs import Result, Runner, State
from gpu_checker.parts import NotAvailableError, Part, PartError, Setting, feature_names

_MOST_JOBS_AT_ONCE = 12  # each takes a context's worth of the GPU's memory
_MOST_FAILURES_SHOWN = 10
_MOST_FAILURES_DIAGNOSED = 3  # in each part
SECONDS_TO_DIAGNOSE = 120  # beyond a part's own limit


@dataclass(frozen=True)
class _Outcome:
    verdict: str
    lines: list[str]  # that explain it
    ran_out_of_time: bool = False


def _environment(root: Path, scratch: Path, on_gpu: bool) -> dict[str, str]:
    stand_ins = [] if on_gpu else [root / "build/stand_ins"]
    python_path = [root / "build/python", root, *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {
        "LD_LIBRARY_PATH": machine.library_path(*stand_ins, root / "lib"),
        "MESHFUSE_BUILD": str(root / "build"),
        "MESHFUSE_CACHE_DIR": str(scratch / "cache"),
        "MESHFUSE_STAND_IN": f"one_gpu,{os.environ.get('MESHFUSE_STAND_IN', '')}",
        "MESHFUSE_TEST_DEVICE": "cuda",
        "NCCL_SOCKET_IFNAME": "lo",
        "PYTHONPATH": ":".join(map(str, python_path)),
        "PYTHONUNBUFFERED": "1",
        "TMPDIR": str(scratch),  # for what a killed job leaves behind
    }


def _verdict(results: list[Result], on_gpu: bool) -> str:
    states = {result.state for result in results}
    if not states or states & {State.FAILED, State.NOT_RUN}:
        return "FAILED"
    return "skipped" if State.PASSED not in states else "passed" if on_gpu else "rehearsed"


def _explain(
    failures: list[Result], part: Part, setting: Setting, runner: Runner, at_once: int
) -> Iterator[str]:
    """A line for each failure, and under the first few the feature that is at fault."""
    own = [failure for failure in failures if part.runs_meshfuse(failure.test)]
    chosen = worth_diagnosing(own, _MOST_FAILURES_DIAGNOSED)
    for failure in [*chosen, *(failure for failure in failures if failure not in chosen)]:
        yield f"{failure.test}: {failure.problem}"
        if failure in chosen:
            try:
                yield f"  {diagnose(failure, feature_names(setting), runner, at_once)}"
            except (PartError, OSError) as error:
                yield f"  UNKNOWN: {error}"


def _run_part(part: Part, setting: Setting, runner_for: Callable[[float], Runner], only: str) -> _Outcome:
    """`runner_for` gives a runner that stops so many seconds after the part began."""
    try:
        jobs = part.jobs(setting)
    except NotAvailableError as reason:
        return _Outcome("skipped", [str(reason)])
    except (PartError, OSError) as error:
        return _Outcome("FAILED", [str(error)])
    if only and not (jobs := [job for job in jobs if re.search(only, job.name)]):
        return _Outcome("skipped", [f"no job matches {only}"])
    at_once = 1 if part.one_at_a_time else min(_MOST_JOBS_AT_ONCE, len(os.sched_getaffinity(0)))
    results = runner_for(part.seconds).run(jobs, at_once)
    failures = [result for result in results if result.state == State.FAILED]
    for result in failures[:_MOST_FAILURES_SHOWN]:
        last_lines = [line[:300] for line in result.output.strip().splitlines()[-12:]]
        print(f"  {result.test}: {result.problem}", *last_lines, sep="\n    ")
    counts = Counter(result.state for result in results)
    lines = [", ".join(f"{counts[state]} {state.value}" for state in State if counts[state]) or "no jobs"]
    lines += _explain(failures, part, setting, runner_for(part.seconds + SECONDS_TO_DIAGNOSE), at_once)
    try:
        lines += part.figures(setting, results) if part.figures else []
    except Exception:  # output that cannot be read must not cost the parts that follow
        return _Outcome("FAILED", [*lines, *traceback.format_exc(limit=-1).splitlines()])
    return _Outcome(_verdict(results, setting.on_gpu), lines, any(each.ran_out_of_time for each in results))


def run_parts(
    parts: list[Part], root: Path, logs: Path, seconds: float, slack: float | None, only: str = ""
) -> bool:
    """Whether none failed. With `only`, a pattern for the names of jobs, something must also have run."""
    start, origin, on_gpu = time.monotonic(), Origin.read(root), machine.has_gpu()
    slack = slack or (1 if on_gpu else 4)
    heading = "On the GPU" if on_gpu else "REHEARSAL on stand-ins and the emulator, since there is no GPU"
    summary = [f"{heading}; bundle of {origin.description}"]
    outcomes: dict[str, _Outcome] = {}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        setting = Setting(root, logs, scratch, on_gpu, _environment(root, scratch, on_gpu))
        launcher: list[str] | None = []
        if not on_gpu:
            needed = [root, logs, scratch, Path(sys.prefix).resolve()]
            launcher = machine.launcher_hiding(Path(origin.checkout), needed)
            hidden = "The checkout is hidden from every job"
            summary.append(hidden if launcher is not None else "The checkout is NOT hidden: unshare failed")
        print(*summary, sep="\n", flush=True)
        for part in parts:
            print(f"{part.name}...", flush=True)
            began = time.monotonic()

            def runner_for(limit: float, part: Part = part, began: float = began) -> Runner:
                deadline = min(began + limit * slack, start + seconds)
                return Runner(root, logs / part.name, setting.environment, deadline, slack, launcher or [])

            outcome = outcomes[part.name] = _run_part(part, setting, runner_for, only)
            first, *details = outcome.lines
            lines = [f"{part.name:12}{outcome.verdict:10}{time.monotonic() - began:4.0f} s  {first}"]
            lines += [f"    {line}".rstrip() for line in details]
            print(lines[0], flush=True)
            summary += lines
            (logs / "summary.txt").write_text("\n".join(summary) + "\n")
    if unfinished := [name for name, outcome in outcomes.items() if outcome.ran_out_of_time]:
        summary.append(f"Time ran out; to go on, run with --parts {' '.join(unfinished)}")
        (logs / "summary.txt").write_text("\n".join(summary) + "\n")
    print("", *summary, f"{time.monotonic() - start:.0f} s in all; logs are in {logs}", sep="\n")
    verdicts = {outcome.verdict for outcome in outcomes.values()}
    return "FAILED" not in verdicts and not (only and verdicts == {"skipped"})
