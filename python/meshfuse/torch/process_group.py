"""Communicators from PyTorch's process groups."""

import contextlib
import time
import uuid
import weakref
from collections import deque
from collections.abc import Sequence
from concurrent import futures
from datetime import timedelta

import torch
import torch.distributed as dist

import meshfuse as mf
from meshfuse.torch.tensors import open_device

Messages = Sequence[tuple[int, mf.DeviceTensor]]

# Far from the small tags that a trainer gives its own messages.
_FIRST_TAG = 0x6D660000
_UNUSED_TAG = _FIRST_TAG - 1
_SECONDS_BETWEEN_LOOKS = 0.25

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
        pending = deque((peer, self._group.recv([torch.from_dlpack(x)], peer, tag)) for peer, x in receives)
        pending += ((peer, self._group.send([torch.from_dlpack(x)], peer, tag)) for peer, x in sends)
        deadline = time.monotonic() + timeout

        def wait() -> None:
            while pending:
                peer, work = pending[0]
                try:
                    work.wait(timedelta(seconds=2 * timeout + 1))  # the deadline comes first
                except RuntimeError as error:
                    raise mf.Error(f"gloo has lost rank {peer}: {error}") from error
                pending.popleft()

        # gloo's wait is deaf to Ctrl-C and to the notice, so another thread does it.
        with futures.ThreadPoolExecutor(1) as helper:
            waiting = helper.submit(wait)
            try:
                while futures.wait([waiting], _SECONDS_BETWEEN_LOOKS).not_done:
                    self._raise_notice()
                    if time.monotonic() > deadline and (late := list(pending)):
                        reason = f"timed out after {timeout:g} s waiting for rank {late[0][0]}"
                        self.abort(reason)  # before the others see their connections close
                        raise mf.Error(f"{reason} (MESHFUSE_TIMEOUT sets the limit)")
            finally:
                if not waiting.done():
                    self._close_connections()
        waiting.result()

    def _raise_notice(self) -> None:
        if not self._has_given_up and (notice := self._notice("")):
            raise mf.Error(notice)

    def _notice(self, own: str) -> str:
        """The first that a rank has left, which may be `own`. Empty if there is none, or no store."""
        group = self._reference()
        if group is None or self.notice_key is None:
            return ""
        try:
            store = dist.distributed_c10d._get_process_group_store(group)
            return str(store.compare_set(self.notice_key, "", own).decode())
        except (KeyError, RuntimeError):
            return ""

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
