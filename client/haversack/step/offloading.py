"""Moves what the calls of a microbatch have saved to the host, and back in time.

A call's copy runs during the next call's forward pass, and its copy back during that call's
backward pass. The allocation counts on just that.
"""

from __future__ import annotations

from collections.abc import Sequence

from haversack.step.running import RunningCall


class Offloading:
    def __init__(self) -> None:
        self._in_flight: RunningCall | None = None

    def send(self, call: RunningCall) -> None:
        """Its forward pass has just ended."""
        if call.option.offloads_saved and _send(call):
            self._in_flight = call

    def arrive(self, moment: int) -> None:
        """The call that was sent last leaves the device, before this moment."""
        call, self._in_flight = self._in_flight, None
        if call is not None and call.saved and call.is_waiting:
            call.saved.release()
            call.left = moment

    def spill(self, calls: Sequence[RunningCall], size: int, moment: int) -> int:
        """Moves about so much at once, from the calls that will wait longest. Returns it."""
        moved = 0
        for call in calls:
            if moved >= size:
                break
            if call.left is None and (call is self._in_flight or _send(call)) and call.saved:
                call.saved.release()
                call.left, moved = moment, moved + call.movable_bytes
                self._in_flight = None if call is self._in_flight else self._in_flight
        return moved

    def backward_begins(self, call: RunningCall, following: RunningCall | None) -> None:
        """`following` is the call whose backward pass is expected next."""
        if call is self._in_flight:
            self._in_flight = None
        for each in (call, following):
            if each and each.left is not None and each.saved:
                each.saved.fetch()


def _send(call: RunningCall) -> bool:
    return bool(call.movable_bytes and call.is_waiting and call.saved and call.saved.send())
