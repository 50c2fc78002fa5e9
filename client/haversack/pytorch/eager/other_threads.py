"""The script's other threads, such as one that copies the next batch to the device.

Their operators are not recorded. But a dispatch mode shows two things in time: a write to a
parameter that a replay needs, and an allocation that has failed. The thread then takes a **turn**,
in which it does what the job's own thread would, while that one waits at its next operator.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from haversack.pytorch.compat import dispatch, dynamo
from haversack.pytorch.compat.patching import replaced
from haversack.pytorch.eager import footprints, operators
from haversack.pytorch.eager.activations import Activations
from haversack.pytorch.eager.retry import GiveBack
from haversack.pytorch.eager.write_watch import WriteWatch
from haversack.pytorch.runtime import failures

# The job's thread may be inside an operator that waits for the other. That one then gets no turn.
_MAX_WAIT_SECONDS = 10
# After an operator, autograd completes its node without the GIL. Nobody may search it meanwhile.
_SETTLING_SECONDS = 0.05


class OtherThreads:
    def __init__(self, activations: Activations, give_back: GiveBack, writes: WriteWatch) -> None:
        """A thread gives memory back, or tells of a write, only in its turn."""
        self._activations = activations
        self._give_back = give_back
        self._writes = writes
        self._mode = dispatch.HandlerMode(self._dispatch, set())
        self._local = threading.local()
        self._stream: torch.Stream | None = None
        """The job's stream, on a GPU. All copies of what it keeps are queued there."""
        self.turn_holder = 0
        """The thread whose turn it is, or 0."""

    def install(self) -> AbstractContextManager[None]:
        """Give the mode to each thread that starts. Python cannot reach one that runs already."""
        stock = threading.Thread.start

        @functools.wraps(stock)
        @dynamo.untraced
        def start(thread: threading.Thread) -> None:
            vars(thread)["run"] = functools.partial(self._run_thread, thread, thread.run)
            stock(thread)

        return replaced(threading.Thread, "start", start)

    def _run_thread(self, thread: threading.Thread, run: Callable[[], None]) -> None:
        vars(thread).pop("run", None)  # It makes a cycle.
        self._local.is_watched = True
        self.resume()
        try:
            run()
        finally:
            self.leave()

    def pass_begins(self, device: torch.device) -> None:
        """This thread is the job's own."""
        self.leave()
        self._stream = torch.accelerator.current_stream(device) if device.type != "cpu" else None

    def leave(self) -> None:
        """Take the mode off this thread for good."""
        self.pause()
        self._local.is_watched = False

    def pause(self) -> None:
        """Before a backward pass, since some derivatives round differently under any mode."""
        if getattr(self._local, "is_watched", False):
            self._mode.turn_off()

    def resume(self) -> None:
        if getattr(self._local, "is_watched", False):
            self._mode.turn_on()

    @contextmanager
    def hidden(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._mode.is_on():
                stack.callback(self.resume)
                self.pause()
            yield

    def give_back(self, device: torch.device, tries: int) -> bool:
        """An allocation has failed on a thread that is not the job's."""
        with self._turn() as has_turn:
            if not has_turn:
                return False
            time.sleep(_SETTLING_SECONDS)
            return self._give_back(device, tries)

    def await_end_of_turn(self) -> None:
        """A thread holds the lock of the activations throughout its turn."""
        with self._activations:
            pass

    def _dispatch(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        traits = operators.traits_of(operator)
        for tensor in self._writes.needed_among_written(traits, args, kwargs):
            with self._turn() as has_turn:
                if has_turn:
                    self._writes.before_export(tensor)
        try:
            return operator(*args, **kwargs)
        except RuntimeError as error:
            if not traits.may_retry:
                raise
            # The generator is not put back, since the job's thread may have drawn from it too.
            give_back = functools.partial(self.give_back, footprints.device_of(args, kwargs))
            again = functools.partial(operator, *args, **kwargs)
            return failures.try_again(error, again, give_back)

    @contextmanager
    def _turn(self) -> Iterator[bool]:
        """Act as the job's thread, on its stream. Yields False if this thread gets no turn."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            yield False
            return
        with ExitStack() as stack:
            has_turn = stack.enter_context(self._activations.entered_within(_MAX_WAIT_SECONDS))
            if has_turn:
                stack.enter_context(replaced(self, "turn_holder", threading.get_ident()))
            stream = self._stream
            if has_turn and stream is not None:
                stack.callback(torch.accelerator.current_stream(stream.device).wait_stream, stream)
                stack.enter_context(stream)
            yield has_turn
