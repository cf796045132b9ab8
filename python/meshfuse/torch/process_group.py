"""Communicators from PyTorch's process groups."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

import meshfuse as mf
from meshfuse.torch.tensors import open_device

Messages = Sequence[tuple[int, mf.DeviceTensor]]

# Far from the small tags that a trainer gives its own messages.
_FIRST_TAG = 0x6D660000
_UNUSED_TAG = _FIRST_TAG - 1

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


def _over_gloo(group: dist.ProcessGroup, device: mf.Device) -> mf.Communicator:
    alive = weakref.proxy(group)  # so that destroy_process_group does destroy it

    def transfer(sends: Messages, receives: Messages, tag: int, timeout: float) -> None:
        tag += _FIRST_TAG
        pending = [alive.recv([torch.from_dlpack(data)], peer, tag) for peer, data in receives]
        pending += [alive.send([torch.from_dlpack(data)], peer, tag) for peer, data in sends]

        def wait() -> None:
            for work in pending:
                work.wait(timedelta(seconds=timeout))

        _wait_for_signals_too(wait, cancel=close_connections)

    def close_connections() -> None:
        # gloo cannot cancel a message, but it drops them all when a wait times out.
        with contextlib.suppress(RuntimeError):
            peer = (alive.rank() + 1) % alive.size()
            alive.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    return mf.connect(group.rank(), group.size(), transfer, name="gloo", device=device)


def _wait_for_signals_too(wait: Callable[[], None], cancel: Callable[[], None]) -> None:
    """Calls `wait`, which is deaf to Ctrl-C. If a signal's handler raises, `cancel` must make it end."""
    if threading.current_thread() is not threading.main_thread():
        wait()
        return
    with ThreadPoolExecutor(1) as helper:
        waiting = helper.submit(wait)
        try:
            waiting.result()
        finally:
            if not waiting.done():
                cancel()
