"""Communicators from PyTorch's process groups."""

import contextlib
import threading
import time
import uuid
import weakref
from collections import defaultdict
from collections.abc import Sequence
from concurrent import futures
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist

import meshfuse as mf
from meshfuse.torch.tensors import open_device

Messages = Sequence[tuple[int, mf.DeviceTensor]]

# Far from the small tags that a trainer gives its own messages.
_FIRST_TAG = 0x6D660000
_UNUSED_TAG = _FIRST_TAG - 1
_SECONDS_BETWEEN_LOOKS = 0.25
_SECONDS_FOR_THE_STORE = 3

# A NCCL communicator is slow to set up and holds device memory, so all fusions on a group share one.
_communicators: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[mf.Device, mf.Communicator]] = (
    weakref.WeakKeyDictionary()
)


def connect(device: torch.device | str, group: dist.ProcessGroup | None = None) -> mf.Communicator:
    """The communicator of `group`, by default the world. The first time, all its ranks call together."""
    group = group or dist.group.WORLD
    if group is None:
        raise mf.Error("there is no process group: call torch.distributed.init_process_group first")
    own = open_device(device)
    known = _communicators.setdefault(group, {})
    if own not in known:
        known[own] = _over_nccl(group, own) if own.kind == mf.DeviceKind.Cuda else _over_gloo(group, own)
    return known[own]


def _over_nccl(group: dist.ProcessGroup, device: mf.Device) -> mf.Communicator:
    def broadcast(data: bytes) -> bytes:
        box = [data]
        dist.broadcast_object_list(box, group=group, group_src=0)
        return box[0]

    with torch.cuda.device(device.ordinal):
        return mf.connect_nccl(group.rank(), group.size(), broadcast, device)


class _GlooTransport:
    """gloo has no way to say that a rank has given up, so that rank leaves a notice in the group's store."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = weakref.proxy(group)  # so that destroy_process_group does destroy it
        self._reference = weakref.ref(group)
        self._rank = group.rank()
        self._has_given_up = False
        self._asker: threading.Thread | None = None
        self.notice_key: str | None = None

    def transfer(self, sends: Messages, receives: Messages, tag: int, timeout: float) -> None:
        if not sends and not receives:  # how the library asks why a rank has left a kernel's exchange
            self._raise_notice()
            return
        try:
            self._exchange(sends, receives, _FIRST_TAG + tag, timeout)
        except (RuntimeError, mf.Error):
            self._raise_notice()  # which says more than a closed connection does
            raise

    def abort(self, reason: str) -> None:
        self._has_given_up = True
        self._notice(f"rank {self._rank} gave up: {reason}")

    def _exchange(self, sends: Messages, receives: Messages, tag: int, timeout: float) -> None:
        by_peer = defaultdict(list)
        for start, messages in ((self._group.recv, receives), (self._group.send, sends)):
            for peer, x in messages:
                by_peer[peer].append(start([torch.from_dlpack(x)], peer, tag))
        deadline = time.monotonic() + timeout

        def wait_for(peer: int) -> None:
            try:
                for work in by_peer[peer]:
                    work.wait(timedelta(seconds=2 * timeout + 10))  # the deadline comes first
            except RuntimeError as error:
                raise mf.Error(f"gloo has lost rank {peer}: {error}") from error

        # gloo's wait is deaf to Ctrl-C and to the notice, so other threads do it.
        with futures.ThreadPoolExecutor(len(by_peer)) as helpers:
            awaited = {helpers.submit(wait_for, peer): peer for peer in sorted(by_peer)}
            try:
                while True:
                    ended, _ = futures.wait(awaited, _SECONDS_BETWEEN_LOOKS, futures.FIRST_EXCEPTION)
                    for wait in ended:
                        wait.result()
                        del awaited[wait]
                    if not awaited:
                        return
                    self._raise_notice()
                    if time.monotonic() > deadline:
                        self._time_out(list(awaited.values()), timeout)
            finally:
                if awaited:
                    self._close_connections()

    def _time_out(self, late: list[int], timeout: float) -> NoReturn:
        """It names all that are late, since some may only be waiting for the lost one in turn."""
        ranks = f"rank {late[0]}" if len(late) == 1 else f"one of ranks {', '.join(map(str, late))}"
        reason = f"timed out after {timeout:g} s waiting for {ranks}"
        self.abort(reason)  # before the others see their connections close
        raise mf.Error(f"{reason} (MESHFUSE_TIMEOUT sets the limit)")

    def _raise_notice(self) -> None:
        if not self._has_given_up and (notice := self._notice("")):
            raise mf.Error(notice)

    def _notice(self, own: str) -> str:
        """The first that a rank has left, which may be `own`. Empty if the store tells of none in time."""
        group, key = self._reference(), self.notice_key
        is_still_asking = self._asker is not None and self._asker.is_alive()
        if group is None or key is None or (is_still_asking and not own):
            return ""
        answers = []

        def ask() -> None:
            with contextlib.suppress(KeyError, RuntimeError):
                store = dist.distributed_c10d._get_process_group_store(group)
                answers.append(store.compare_set(key, "", own).decode())

        # The rank that has stalled may be the one that serves the store.
        self._asker = threading.Thread(target=ask, daemon=True)
        self._asker.start()
        self._asker.join(_SECONDS_FOR_THE_STORE)
        return str(answers[0]) if answers else ""

    def _close_connections(self) -> None:
        # gloo cannot cancel a message, but it drops them all when a wait times out.
        with contextlib.suppress(RuntimeError):
            peer = (self._rank + 1) % self._group.size()
            self._group.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def _over_gloo(group: dist.ProcessGroup, device: mf.Device) -> mf.Communicator:
    gloo = _GlooTransport(group)
    communicator = mf.connect(group.rank(), group.size(), gloo.transfer, gloo.abort, "gloo", device)
    # A store may outlive a job that failed, and serve the one that starts in its place.
    name = communicator.all_gather_host(uuid.uuid4().hex.encode(), "connecting")[0].decode()
    gloo.notice_key = f"meshfuse/notice {name}"
    return communicator
