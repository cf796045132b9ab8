"""Lets the ranks of a group tell each other something, without counting on all of them to come.

A collective cannot be withdrawn, so a rank that is running other code would leave the rest waiting for ever.
The ranks meet in the group's key-value store instead. Each leaves its message and counts itself in. The last
to come writes all the messages as the meeting's outcome, and one that tires of waiting writes that it is off.
Only the first of those writes takes effect, so all ranks read the same outcome, however late they are.
"""

import contextlib
import json
import warnings
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from meshfuse.torch.compiler.rules import UnsupportedError

_CALLED_OFF = "null"

_meetings: weakref.WeakKeyDictionary[dist.ProcessGroup, "Meetings"] = weakref.WeakKeyDictionary()


class Meetings:
    """Those of one process group, in order."""

    @staticmethod
    def of(group: dist.ProcessGroup) -> "Meetings":
        if group not in _meetings:
            _meetings[group] = Meetings(group)
        return _meetings[group]

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = weakref.proxy(group)
        self._store = dist.PrefixStore("meshfuse", dist.distributed_c10d._get_process_group_store(group))
        self._keys = [f"message {rank}" for rank in range(group.size())]
        self._own_key = self._keys[group.rank()]
        self._why_over: str | None = None
        self._own_calls = 0

    def exchange(self, message: Any, seconds: float) -> list[Any]:
        """Each rank's message. Once a rank has failed to come in time, this and every later call raises."""
        if self._why_over is None:
            messages: list[Any] | None = json.loads(self._outcome(json.dumps(message), seconds))
            if messages is not None:
                return messages
            self._why_over = f"a rank did not come to a compiled graph within {seconds:g} s of another"
            warnings.warn(f"meshfuse leaves a group's collectives to PyTorch: {self._why_over}", stacklevel=1)
        raise UnsupportedError(self._why_over)

    def _outcome(self, message: str, seconds: float) -> bytes:
        self._store.set(self._own_key, message)
        number, earlier_ranks = divmod(self._store.add("arrivals", 1) - 1, len(self._keys))
        key = f"outcome {number}"
        if earlier_ranks + 1 < len(self._keys):
            with contextlib.suppress(RuntimeError):  # how the stores report a timeout
                self._store.wait([key], timedelta(seconds=seconds))
            return self._store.compare_set(key, "", _CALLED_OFF)
        messages = b",".join(self._store.multi_get(self._keys)).decode()
        outcome = self._store.compare_set(key, "", f"[{messages}]")
        self._store.delete_key(f"outcome {number - 1}")
        return outcome

    def collectives_so_far(self, device: torch.device) -> int:
        """PyTorch's, in this group. Ranks at the same place in a program have started equally many."""
        return self._calls(device) - self._own_calls

    @contextlib.contextmanager
    def not_counting(self, device: torch.device) -> Iterator[None]:
        """gloo also counts meshfuse's messages, of which some ranks send more than others."""
        before = self._calls(device)
        try:
            yield
        finally:
            self._own_calls += self._calls(device) - before

    def _calls(self, device: torch.device) -> int:
        return int(self._group._get_backend(device)._get_sequence_number_for_group())
