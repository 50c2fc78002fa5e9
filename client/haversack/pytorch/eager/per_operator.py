"""What a pass does for each operator: `before` it, `execute`, and `after` it.

`before` makes room, by the plan or by the guard, and shows the inputs to the recorder. `after`
shows it the results, and adds the operator to the pass's totals and trace. All three are called
with the pass's `activations` entered. A Triton launch and an `OwnOperator` count as operators.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch

from haversack.pytorch.analysis.calls import OperatorCall
from haversack.pytorch.compat import autograd_state, dispatch, storages
from haversack.pytorch.compat.triton_kernels import TritonLaunch
from haversack.pytorch.eager import footprints
from haversack.pytorch.eager.entries import OperatorEntry
from haversack.pytorch.eager.follower import TOLERATED_SHARE, count_elements
from haversack.pytorch.eager.footprints import Footprint, OwnOperator
from haversack.pytorch.eager.operators import OperatorTraits
from haversack.pytorch.eager.passes import LATEST_SHARED, Pass
from haversack.pytorch.eager.recorder import CurrentCall, tensors_in
from haversack.pytorch.eager.values import Operation
from haversack.pytorch.runtime import failures

# Once in this many operators, all shared values are checked, and not only the latest.
_OPERATORS_PER_FULL_CHECK = 64


def before(
    running: Pass, operator: Any, traits: OperatorTraits, args: Any, kwargs: dict[str, Any]
) -> CurrentCall:
    """Make room for an operator, and note what it reads and writes."""
    follower = None if running.is_in_backward else running.follower
    entry = follower.next_entry(_identity(operator)) if follower else None
    if entry and entry.is_factory and _has_grown(running, entry, operator, args, kwargs):
        entry = None
    is_replayable = running.is_recording and _may_get_gradient()
    if follower is not None and entry is not None:
        follower.before(entry)
        footprint = entry.footprint
        if follower.is_partly_recorded and not (entry.is_replayed or entry.is_offloaded):
            is_replayable = False
    else:
        running.leave_plan()
        footprint = _make_room(running, operator, traits, args, kwargs)
    call = CurrentCall(running.next_number, operator, footprint, is_replayable, entry=entry)
    running.next_number += 1
    running.recorder.begin(call, traits, args, kwargs)
    return call


def _has_grown(
    running: Pass, entry: OperatorEntry, operator: Any, args: Any, kwargs: dict[str, Any]
) -> bool:
    """Whether a factory, such as `zeros`, is about to allocate more than the plan expects."""
    if isinstance(operator, TritonLaunch):
        return False
    result_bytes = running.footprints.predict(operator, args, kwargs).result_bytes
    running.footprints.forget_latest()
    extra_bytes = result_bytes - entry.footprint.result_bytes
    return extra_bytes > TOLERATED_SHARE * running.start.target_bytes


def _make_room(
    running: Pass, operator: Any, traits: OperatorTraits, args: Any, kwargs: dict[str, Any]
) -> Footprint:
    """In a guarded pass: predict what the operator allocates, and evict until that fits."""
    if running.is_searching:
        running.saved.search()
        checks_all = running.next_number % _OPERATORS_PER_FULL_CHECK == 0
        running.offer_released(None if checks_all else LATEST_SHARED)
    if isinstance(operator, TritonLaunch):
        footprint = footprints.of_launch(kwargs, [each.name for each in traits.written])
    else:
        footprint = running.footprints.predict(operator, args, kwargs)
    running.guard.before_operator(footprint, measures=running.footprints.is_new)
    return footprint


def execute(
    running: Pass, call: CurrentCall, traits: OperatorTraits, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Run the operator. If memory runs out before it has changed anything, evict and try again."""
    rewind = failures.rewinder(call.footprint.device) if traits.may_draw else None
    try:
        try:
            return call.function(*args, **kwargs)
        except RuntimeError as error:
            if not traits.may_retry:
                raise
            give_back = functools.partial(_give_back_for, running, call)
            again = functools.partial(_run_without_snapshots, call, args, kwargs)
            return failures.try_again(error, again, give_back, rewind)
    except BaseException:
        running.footprints.forget_latest()
        raise
    finally:
        running.recorder.reseal(call)


def _give_back_for(running: Pass, call: CurrentCall, tries: int) -> bool:
    running.recorder.reseal(call)  # It may have taken pointers, but has written nothing.
    footprint = call.footprint
    needed_bytes = footprint.result_bytes + footprint.scratch_bytes
    return running.give_back(footprint.device, needed_bytes, tries)


def _run_without_snapshots(call: CurrentCall, args: Any, kwargs: dict[str, Any]) -> Any:
    """Eviction may have given its inputs snapshots, with which a writable pointer costs a copy."""
    for value in call.inputs:
        value.snapshot = None
    return call.function(*args, **kwargs)


def after(
    running: Pass,
    call: CurrentCall,
    traits: OperatorTraits,
    operator: Any,
    args: Any,
    kwargs: dict[str, Any],
    result: Any,
) -> None:
    """Record the operator's results, and measure its footprint if that is new."""
    if isinstance(operator, TritonLaunch) and not operator.reaches_only_its_arguments:
        call.is_replayable = False
    if call.refuses_seals:
        for tensor in tensors_in([*args, result]):
            storages.never_seal(tensor)
    operation = running.recorder.finish(call, result, is_counted_only=not running.is_recording)
    if running.footprints.is_new:
        scratch_bytes = running.guard.measure_scratch(call.footprint.device)
        finished = OperatorCall(operator, args, kwargs, result)
        call.footprint = running.footprints.correct(call.footprint, finished, scratch_bytes)
        if operation is not None:
            operation.footprint = call.footprint
    if running.follower is None:
        running.guard.after_operator(call.footprint.device)
        running.labels.note(call, operator, result)
        running.unplanned.after_operator(call.footprint, running.is_in_backward)
    if running.is_recording:
        _after_recording(running, call, traits, _identity(operator), result, operation)
    elif running.trace is not None:
        running.trace.add_to_backward(call.footprint)


def _after_recording(
    running: Pass,
    call: CurrentCall,
    traits: OperatorTraits,
    operator: Any,
    result: Any,
    operation: Operation | None,
) -> None:
    """After an operator whose results autograd may save."""
    if _may_get_gradient():
        results = [tensor for _, tensor in call.results]
        running.saved.note(results)
        if running.follower is not None:  # The plan's own searches go only so deep.
            running.saved.unrecorded += map(weakref.ref, results)
        running.reentrant.note(call)
    if call.overwritten and torch.is_grad_enabled():
        _after_write(running, call, traits)
    follower = running.follower
    if operation is not None and (follower is None or follower.plan.keeps_all):
        running.spares.hold_inputs(operation, call, is_crowded=running.is_searching)
    if follower is not None and call.entry is not None:
        follower.after_recording(call.entry, call)
        if not follower.after(call.entry, result):
            running.leave_plan()
    else:
        _add_to_totals(running, call, traits, operator, result)
        if running.trace is not None:
            running.trace.add(call, is_replayable=operation is not None)


def _add_to_totals(
    running: Pass, call: CurrentCall, traits: OperatorTraits, operator: Any, result: Any
) -> None:
    """In a guarded forward pass: count the operator, and keep its entry for a later plan."""
    footprint = call.footprint
    running.allocated_bytes += footprint.result_bytes
    if footprint.is_library and _may_get_gradient():
        running.library_bytes += footprint.result_bytes
    if running.entries is None:
        return
    if not _may_get_gradient():
        footprint = footprint._replace(flops=0)
    running.flops += footprint.flops
    is_factory = not call.identities
    affects_others = call.has_effects or call.has_broken_seal or call.is_on_side_stream
    must_record = affects_others or traits.may_draw or is_factory
    elements = count_elements(result)
    is_in_custom_function = dispatch.is_in_custom_function()
    running.entries.append(
        OperatorEntry(operator, footprint, elements, must_record, is_in_custom_function, is_factory)
    )


def _after_write(running: Pass, call: CurrentCall, traits: OperatorTraits) -> None:
    """Autograd wraps the node of a write to a view in another, which hides what it saves."""
    value, written = call.results[0]
    if not written.requires_grad or storages.base_of(written) is written:
        return
    if traits.saves_its_result and autograd_state.may_push_saved_tensor_hooks():
        running.saved.take_over_next()
    else:
        running.recorder.unreplayable_bytes += value.nbytes


def _may_get_gradient() -> bool:
    return torch.is_grad_enabled() or dispatch.is_in_custom_function()


def _identity(operator: Any) -> Any:
    """What a plan knows the operator by. A launch or an own operator is a new object each time."""
    if isinstance(operator, OwnOperator):
        return type(operator)
    return operator.kernel if isinstance(operator, TritonLaunch) else operator
