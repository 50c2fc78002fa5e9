"""The dispatch mode that brings a job's operators to the pass that is running.

`Interceptor._dispatch` gets each operator, and takes the first way that applies:

1. Its result is too wide, and is deferred: see `deferred/`.
2. It belongs to a backward pass that has room, and is only retried if it runs out of memory.
3. It is a view, or the pass's plan needs no record of it. It simply runs.
4. It is recorded: see `per_operator.py`.

The mode and its patches are on only while a pass is recorded, or while something is kept that could
be given back. The script's other events go to the interceptor's parts, such as `backward`.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from haversack.pytorch.compat import autograd_state, dispatch, triton_kernels
from haversack.pytorch.compat.triton_kernels import TritonLaunch
from haversack.pytorch.eager import operators, per_operator, replay
from haversack.pytorch.eager.backward import BackwardHooks
from haversack.pytorch.eager.deferred.deferral import SEED_OPERATORS, Deferral
from haversack.pytorch.eager.deferred.seeds import Seeds
from haversack.pytorch.eager.deferred.tensor import Deferred
from haversack.pytorch.eager.footprints import OwnOperator
from haversack.pytorch.eager.operators import OperatorTraits
from haversack.pytorch.eager.other_threads import OtherThreads
from haversack.pytorch.eager.passes import Pass
from haversack.pytorch.eager.recovery import Recovery
from haversack.pytorch.eager.retry import Retry
from haversack.pytorch.eager.state import InterceptorState
from haversack.pytorch.eager.unrecorded import UnrecordedCode
from haversack.pytorch.eager.values import Save
from haversack.pytorch.eager.write_watch import WriteWatch
from haversack.pytorch.runtime import failures

# A pass with no backward in sight stops its trace after so many operators, to bound its memory.
_MAX_OPERATORS = 1_000_000


class Interceptor:
    def __init__(self, state: InterceptorState, seeds: Seeds | None) -> None:
        """Without `seeds`, nothing is computed in chunks."""
        activations = state.activations
        self._state = state
        self._activations = activations
        self._view_operators: set[Any] = set()
        """The view operators seen so far. The mode runs them without calling `_dispatch`."""
        self._mode = dispatch.HandlerMode(self._dispatch, self._view_operators)
        self._patches = ExitStack()
        self._seed_operators = SEED_OPERATORS if seeds else set()

        if seeds is None:
            seeds = Seeds(cuts_layers=False, cuts_losses=False)
        self.deferral = Deferral(self, activations, seeds)
        self.recovery = Recovery(state)
        self.retry = Retry(self._give_back_on_any_thread)
        self.writes = WriteWatch(state, self.recovery, self.deferral.writes)
        self.threads = OtherThreads(activations, self.recovery.give_back, self.writes)
        self.unrecorded = UnrecordedCode(state, self._mode, self.retry.mode)
        self.backward = BackwardHooks(
            state, self._mode, self.unrecorded, self.threads, self.deferral, self.writes
        )
        self.stale = activations.stale

        activations.copy = self.recovery.copy
        activations.on_write = self.writes.before_write
        self._mode.on_error = state.owner.operator_failed
        self.retry.mode.on_error = state.owner.operator_failed

    @property
    def running(self) -> Pass | None:
        return self._state.running

    # Turning it on and off.

    def is_on(self) -> bool:
        """Whether this thread has the mode. It has not while an operator is being handled."""
        return self._mode.is_on()

    def is_watching(self) -> bool:
        """Whether this thread's operators belong to the pass."""
        return not self._state.has_stopped and self._is_on_pass_thread()

    def turn_on(self) -> None:
        """Bring this thread's operators to the running pass."""
        state = self._state
        self._patches.close()
        state.thread = threading.get_ident()
        self._activations.samples.pass_begins()
        if state.running is not None:
            self.threads.pass_begins(state.running.start.device)
        self._mode.turn_on()
        self._patches.enter_context(triton_kernels.diverting(self._launch))
        self.writes.install(self._patches)

    def turn_off(self) -> None:
        self._mode.turn_off()
        if not self._state.thread:
            return
        self.deferral.stop()
        self._state.thread = 0
        self._patches.close()
        with dispatch.WithoutModes(), self._activations:
            self._activations.forget_unneeded()

    def turn_off_if_ended(self) -> None:
        """Another thread may have ended the last pass, and left the mode on this one."""
        self.threads.leave()
        if not self._state.thread:
            self._mode.turn_off()

    def stop(self) -> None:
        """Turn it off for good."""
        self._state.has_stopped = True
        self.turn_off()

    def leave_fork(self) -> None:
        """In a forked child: turn the modes off, without touching the parent's tensors or locks."""
        self._state.has_stopped = True
        self._mode.turn_off()
        self.threads.leave()

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Take the modes off this thread for a while, as the compiler needs."""
        were_on = [mode for mode in (self._mode, self.retry.mode) if mode.is_on()]
        for mode in were_on:
            mode.turn_off()
        try:
            with self.threads.hidden():
                yield
        finally:
            if self._state.thread:
                for mode in were_on:
                    mode.turn_on()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """While an operator is handled: have further ones come to the mode too."""
        self._mode.turn_on()
        try:
            yield
        finally:
            self._mode.turn_off()

    # Operators.

    def _dispatch(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.threads.turn_holder:
            self.threads.await_end_of_turn()
        running = self._state.running
        if running is None:
            return operator(*args, **kwargs)

        if operator in self._seed_operators or self.deferral.is_busy:
            result = self._try_to_defer(operator, args, kwargs, running)
            if result is not NotImplemented:
                return result

        if running.is_in_backward and not running.is_guarding_backward:
            return self._run_unguarded(operator, args, kwargs)

        follower = running.follower
        entry = follower.skipped_entry(operator) if follower and self._is_on_pass_thread() else None
        if follower is not None and entry is not None:
            try:
                result = operator(*args, **kwargs)
            except RuntimeError as error:
                if not failures.lacks_memory(error):
                    raise
                self.recovery.after_failure()  # It is recorded below, which makes room for it.
            else:
                running.next_number += 1
                if not follower.after_skipping(entry, result):
                    with self._activations:
                        running.leave_plan()
                return result

        traits = operators.traits_of(operator)
        if traits.is_view:
            self._view_operators.add(operator)
            return operator(*args, **kwargs)
        return self._record(operator, traits, args, kwargs)

    def _run_unguarded(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """In a backward pass that has room. A hook may still write what a replay is to read."""
        traits = operators.traits_of(operator)
        if traits.written:
            for tensor in self.writes.needed_among_written(traits, args, kwargs):
                self.writes.before_export(tensor)
        return self.retry.run(operator, args, kwargs)

    def _try_to_defer(self, operator: Any, args: Any, kwargs: dict[str, Any], running: Pass) -> Any:
        """The operator's result if that is deferred, and otherwise `NotImplemented`."""
        if self.is_watching():
            try:
                return self.deferral.intercept(operator, args, kwargs, running)
            except Exception as error:
                self._forgive(error)
        return NotImplemented

    def _launch(self, launch: TritonLaunch, arguments: dict[str, Any]) -> Any:
        """Record a Triton launch, unless it is a part of a custom operator or a compiled graph."""
        if self.deferral.is_busy:
            arguments = {
                name: each.make_whole() if isinstance(each, Deferred) else each
                for name, each in arguments.items()
            }
        if not self._mode.is_on() or dispatch.is_faked() or self._state.has_stopped:
            return launch(**arguments)
        running = self._state.running
        if running and running.is_in_backward and not running.is_guarding_backward:
            return launch(**arguments)
        with dispatch.WithoutModes():
            return self._record(
                launch, operators.traits_of_launch(launch, arguments), (), arguments
            )

    def run_own(self, operator: OwnOperator, *args: Any) -> Any:
        """Run a function of Haversack's as if it were one operator."""
        running = self._state.running
        assert running is not None
        is_on = self._mode.is_on()
        with dispatch.WithoutModes():
            if is_on and (running.is_guarding_backward or not running.is_in_backward):
                return self._record(operator, operators.PURE, args, {})
            run = functools.partial(operator, *args)
            return self.recovery.with_retries(operator.footprint.device, run)

    def _record(
        self, operator: Any, traits: OperatorTraits, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Run the operator as a part of the pass. It runs even if the recording fails."""
        running = self._state.running
        if running is None or self._state.has_stopped or not self._is_on_pass_thread():
            return operator(*args, **kwargs)
        with self._activations:
            try:
                call = per_operator.before(running, operator, traits, args, kwargs)
            except Exception as error:
                self._forgive(error)
                return operator(*args, **kwargs)
            result = per_operator.execute(running, call, traits, args, kwargs)
            try:
                per_operator.after(running, call, traits, operator, args, kwargs, result)
            except Exception as error:
                self._forgive(error)
            if running.next_number - running.first_number == _MAX_OPERATORS:
                running.stop_tracing()
        return result

    def _is_on_pass_thread(self) -> bool:
        """Whether this thread began the pass, or runs a backward pass for it.

        Having the mode does not show that: it stays on a thread whose pass another one has ended.
        """
        thread = self._state.thread
        return thread != 0 and (threading.get_ident() == thread or autograd_state.is_in_backward())

    def _forgive(self, error: Exception) -> None:
        """Report a fault of Haversack's, and go on. Running out of memory is raised."""
        if failures.is_out_of_memory(error):
            raise error
        with self._state.owner.forgiving():
            raise error

    def _give_back_on_any_thread(self, device: torch.device, tries: int) -> bool:
        if self._state.owner.may_give_back():
            return self.recovery.give_back(device, tries)
        return self.threads.give_back(device, tries)

    # Saved tensors.

    def unpack(self, save: Save) -> Tensor:
        """Bring a saved tensor back for a `Handle`, and free memory if that runs out."""
        running = self._state.running
        assert running is not None
        with dispatch.WithoutModes(), self._activations:
            running.unpacked(save.value)
            try:
                return replay.unpack(save, self._activations, running)
            except RuntimeError as error:
                again = functools.partial(replay.unpack, save, self._activations, running)
                give_back = functools.partial(running.give_back, save.value.device, 0)
                return failures.try_again(error, again, give_back)
