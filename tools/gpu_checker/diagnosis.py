"""Finds the feature that a failure comes from, by running that one test again with each switched off.

Take a test that compares a clustered softmax with the reference, and then asserts that it was one kernel:

    nothing off     fails at the comparison
    tiles off       fails at the comparison, so tiles are not at fault
    clusters off    passes the comparison, and fails at the count of kernels

No run passes, since the test needs the very feature that is broken. So runs are compared by where they fail.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from gpu_checker.jobs import Job, Result, Runner, State

_PLAIN_RERUNS = 2
# As GoogleTest names a failed check, and as pytest names the line of a test that raised.
_PLACE = re.compile(r"^.+: Failure$|^\S*test_\w+\.py:\d+(?=: )", re.MULTILINE)


def symptoms(result: Result) -> frozenset[str]:
    """Where it failed, or else how. Values are left out, since they differ from plan to plan."""
    places = frozenset(_PLACE.findall(result.output))
    ending = result.problem.split(",")[0]
    return places if places and not ending.startswith(("crashed", "hung")) else places | {ending}


def worth_diagnosing(failures: Sequence[Result], most: int) -> list[Result]:
    """Those that can be run alone. Failures that look alike often have one cause, so others go first."""
    firsts: dict[frozenset[str], Result] = {}
    alike = []
    for failure in failures:
        if failure.alone() is not None and firsts.setdefault(symptoms(failure), failure) is not failure:
            alike.append(failure)
    return [*firsts.values(), *alike][:most]


def diagnose(failure: Result, features: Sequence[str], runner: Runner, at_once: int) -> str:
    """A sentence for the summary."""
    alone = failure.alone()
    assert alone is not None

    def without(names: str, label: str) -> Job:
        switches = {"MESHFUSE_DISABLE": names} if names else {}
        return replace(alone, name=f"{alone.name}.{label}", environment={**alone.environment, **switches})

    jobs = [without("", f"again_{count}") for count in range(1, _PLAIN_RERUNS + 1)]
    jobs += [without(name, f"without_{name}") for name in features]
    *results, all_off = runner.run_once([*jobs, without(",".join(features), "without_any")], at_once)
    plain, by_feature = results[:_PLAIN_RERUNS], dict(zip(features, results[_PLAIN_RERUNS:], strict=True))

    if passes := sum(result.state == State.PASSED for result in plain):
        return f"FLAKY: alone and with nothing off, it passed {passes} of {_PLAIN_RERUNS} times"
    if cures := [name for name, result in by_feature.items() if result.state == State.PASSED]:
        # Among so many runs, a test that fails only most of the time will pass one by chance.
        again = runner.run_once([without(name, f"without_{name}_again") for name in cures], at_once)
        kept = [name for name, result in zip(cures, again, strict=True) if result.state != State.FAILED]
        if not kept:
            return f"FLAKY: it both passed and failed with {' or '.join(cures)} off"
        verdict = f"AT FAULT: it passes with {' or '.join(kept)} off"
        if any(result.state == State.NOT_RUN for result in again):
            verdict += "; there was no time to see it pass a second time"
    else:
        known = symptoms(failure).union(*(symptoms(each) for each in plain if each.state == State.FAILED))
        verdict = _verdict_without_a_cure(known, by_feature, all_off)
    untried = [name for name, result in by_feature.items() if result.state == State.NOT_RUN]
    if len(untried) == len(features):
        return "UNKNOWN: there was no time to run it again"
    return verdict + (f"; there was no time to try {', '.join(untried)}" if untried else "")


def _verdict_without_a_cure(known: frozenset[str], by_feature: dict[str, Result], all_off: Result) -> str:
    ended = {name: result for name, result in by_feature.items() if result.state != State.NOT_RUN}
    if suspects := [name for name, result in ended.items() if known.isdisjoint(symptoms(result))]:
        return (
            f"SUSPECT: with {' or '.join(suspects)} off this failure is gone, "
            "but the test fails elsewhere, as one that needs the feature would"
        )
    if all_off.state == State.PASSED:
        return "SEVERAL AT FAULT: it passes with all features off, but not with just one"
    if len(ended) < len(by_feature):
        return "UNKNOWN: it failed in the same way with each feature that was tried"
    return "NO FEATURE AT FAULT: it fails in the same way with each of them off"
