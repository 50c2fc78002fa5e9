"""The pinned memory that a device's tensors are offloaded to, within this rank's limit.

Pinning takes milliseconds, and PyTorch rounds each request up to a power of two. So memory is
pinned in equal slabs that are kept, and a tensor lies in as many stretches of them as it needs.
Tensors of any sizes can follow each other, and nothing is lost between them.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from haversack import resources
from haversack.errors import warn
from haversack.pytorch.compat import runtime
from haversack.pytorch.offload import link as links
from haversack.sizes import format_size
from haversack.step.limit import Offload
from haversack.step.profile import HostRoom

_LARGEST_SLAB, _FEWEST_SLABS = 64 << 20, 64
_ALIGNMENT = 512
# "auto" takes this much of the free memory. The rest is for data loaders and checkpoints.
_AUTO_SHARE = 0.75
# Whatever the limit, this much of the host's memory stays free.
_RESERVE = 0.05
_RANKS_ON_NODE = "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"


class Stretch(NamedTuple):
    slab: int
    start: int
    end: int


class Host:
    def __init__(self, link: links.Link, limit: int, is_last_resort: bool) -> None:
        self.link, self._limit = link, limit
        size = max(limit // _FEWEST_SLABS, _ALIGNMENT)
        self._slab_bytes = min(1 << size.bit_length() - 1, _LARGEST_SLAB)
        # Plans leave a slab's worth for the alignment.
        usable = max(limit // self._slab_bytes - 1, 0) * self._slab_bytes
        self.room = HostRoom(usable, link.gigabytes_per_second, is_last_resort)
        self._slabs: list[Tensor] = []
        self._free: list[Stretch] = []
        self._returned: deque[Stretch] = deque()
        """Filled by finalizers, which may interrupt anything, and so cannot take the lock."""
        self._lock, self._process = threading.Lock(), os.getpid()
        self._peak, self._has_warned = 0, False

    @property
    def pinned_bytes(self) -> int:
        return len(self._slabs) * self._slab_bytes

    @property
    def used_bytes(self) -> int:
        with self._lock:
            return self.pinned_bytes - self._free_bytes()

    def take(self, size: int) -> list[Stretch] | None:
        """None, after a warning, if that would pass the limit or exhaust the host."""
        size = -(-size // _ALIGNMENT) * _ALIGNMENT
        with self._lock:
            if (lacking := size - self._free_bytes()) > 0 and not self._grow(lacking):
                return None
            taken = []
            while size:
                slab, start, end = self._free.pop()
                taken.append(Stretch(slab, start, cut := min(start + size, end)))
                size -= cut - start
                if cut < end:
                    self._free.append(Stretch(slab, cut, end))
            self._peak = max(self._peak, self.pinned_bytes - self._free_bytes())
            return taken

    def give_back(self, stretches: list[Stretch]) -> None:
        self._returned.extend(stretches)

    def beside(self, stretches: list[Stretch], data: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each stretch, with the part of these bytes that belongs there."""
        pairs, place = [], 0
        for slab, start, end in stretches:
            part = data[place : place + end - start]
            pairs.append((self._slabs[slab][start : start + len(part)], part))
            place += len(part)
        return pairs

    def take_peak(self) -> int:
        peak, self._peak = self._peak, 0
        return peak

    def release(self) -> None:
        if self._process != os.getpid():  # A forked worker cannot use the device.
            return
        with self._lock:
            if self._slabs and self._free_bytes() == self.pinned_bytes:
                self._slabs, self._free = [], []
                runtime.empty_host_cache()

    def _free_bytes(self) -> int:
        if self._returned:
            returned = [self._returned.popleft() for _ in range(len(self._returned))]
            self._free = _joined([*self._free, *returned])
        return sum(end - start for _, start, end in self._free)

    def _grow(self, lacking: int) -> bool:
        count = -(-lacking // self._slab_bytes)
        more = count * self._slab_bytes
        if self.pinned_bytes + more > self._limit:
            return self._refuse(f"this rank may take {format_size(self._limit)} (see --offload)")
        if more > (free := _free_on_host()) - _RESERVE * resources.memory_limit():
            return self._refuse(f"only {format_size(free)} of its memory is free")
        try:
            for _ in range(count):
                self._slabs.append(self.link.pinned(self._slab_bytes))
                self._free.insert(0, Stretch(len(self._slabs) - 1, 0, self._slab_bytes))
        except RuntimeError:
            return self._refuse("the driver refuses to pin more")
        return True

    def _refuse(self, reason: str) -> bool:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"the host cannot take more than the {format_size(self.pinned_bytes)} that is "
                f"offloaded: {reason}. The rest stays on the device, where it may not fit"
            )
        return False


class Hosts:
    """A registration's, one for each device that it has used."""

    def __init__(self, offload: Offload) -> None:
        self._offload = offload
        self._hosts: dict[torch.device, Host | None] = {}

    def of(self, device: torch.device) -> Host | None:
        if device not in self._hosts:
            size = self._offload.size
            link = links.link_to(device) if size != 0 else None
            self._hosts[device] = Host(link, _limit(self._offload), size is None) if link else None
        return self._hosts[device]

    def release(self) -> None:
        for each in filter(None, self._hosts.values()):
            each.release()


_in_use = Hosts(Offload(size=0))


def use(hosts: Hosts) -> None:
    """From now on. Compiled graphs outlive the last registration, so its hosts do too."""
    global _in_use
    _in_use = hosts


def of(device: torch.device) -> Host | None:
    """None if offloading is forbidden, or there is nowhere to offload to."""
    return _in_use.of(device)


def _limit(offload: Offload) -> int:
    share = _free_on_host() // _ranks_on_node()
    if offload.size is None:
        return int(_AUTO_SHARE * share)
    if offload.size > share:
        warn(
            f"offload allows {format_size(offload.size)}, but this rank's share of the free host "
            f"memory is {format_size(share)}. What the host cannot take will stay on the device"
        )
    return offload.size


def _free_on_host() -> int:
    return resources.memory_limit() - resources.memory_in_use()


def _ranks_on_node() -> int:
    for name in _RANKS_ON_NODE:
        if (count := os.environ.get(name, "")).isdecimal():
            return max(int(count), 1)
    # Lightning sets only the size of the whole job.
    return max(min(int(os.environ.get("WORLD_SIZE", 1)), torch.cuda.device_count()), 1)


def _joined(stretches: list[Stretch]) -> list[Stretch]:
    """With neighbours merged, and the lowest last."""
    merged: list[Stretch] = []
    for each in sorted(stretches):
        if merged and (merged[-1].slab, merged[-1].end) == (each.slab, each.start):
            merged[-1] = merged[-1]._replace(end=each.end)
        else:
            merged.append(each)
    return merged[::-1]
