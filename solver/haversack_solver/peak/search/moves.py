"""Random changes to a plan. They follow the graph's edges and its repetitions.

One mark is rarely worth changing alone. A tensor is dropped together with a choice of what to
compute it from, and often in exchange for saving a neighbour, which slides a cut along a chain.
What one block has learnt, an equal one takes over in a single move.
"""

from haversack_solver.jit import Array, helper, inlined
from haversack_solver.peak.search.ledger import flip, is_choice, settle
from haversack_solver.peak.search.state import NEVER, NONE, State

_LONGEST_WALK = 12
_LONGEST_COPY = 256
MOST_ANCESTORS = 64


@inlined
def below(state: State, bound: int) -> int:
    """A pseudo-random number in [0, bound), from the minimal standard generator."""
    totals = state.totals[0]
    totals.random = totals.random * 48271 % 2147483647
    return int(totals.random * bound >> 31)


@inlined
def propose(state: State, choices: Array, pending: Array) -> bool:
    """Flip some marks, which `undo` can flip back. `choices` lists the free tensors."""
    state.totals[0].flipped = 0
    state.totals[0].work += 4
    index = choices[below(state, len(choices))]
    if state.tensors[index].last == NONE:
        return False
    if below(state, 16) < state.totals[0].imitations:
        _imitate(state, index)
        return _suits_host(state) and bool(state.totals[0].flipped)
    if state.tensors[index].transfer and below(state, 3) == 0:
        _relocate(state, index, choices, pending)
        return _suits_host(state)
    was_saved = state.tensors[index].saved
    _toggle(state, index, pending)
    kind = below(state, 8)
    if kind < 3:
        _toggle(state, _neighbour(state, index, not was_saved), pending)
    elif kind == 3:
        _toggle(state, _neighbour(state, index, was_saved), pending)
        _toggle(state, _neighbour(state, index, below(state, 2) == 0), pending)
    elif kind == 4:
        _toggle(state, _stranger(state, choices, not was_saved), pending)
    return _suits_host(state)


@inlined
def _suits_host(state: State) -> bool:
    """Settles the books. A change that asks too much of the host is taken back."""
    settle(state)
    if state.totals[0].host_room >= 0:
        return True
    undo(state)
    return False


@helper
def _relocate(state: State, index: int, choices: Array, pending: Array) -> None:
    """Offload a tensor, or keep an offloaded one. Often another takes the place that it leaves."""
    made, goes = state.totals[0].made, state.tensors[index].inbound == NONE
    _set(state, index, True)
    _set(state, made + index, goes)
    kind = below(state, 4)
    if kind == 0:
        _toggle(state, _neighbour(state, index, goes), pending)
    elif kind == 1:
        _toggle(state, _stranger(state, choices, not goes), pending)
    elif kind == 2:
        other = _stranger(state, choices, True)
        if other != NONE and other != index:
            _set(state, made + other, not goes)


@inlined
def undo(state: State) -> None:
    for position in range(state.totals[0].flipped):
        flip(state, state.flipped[position])
    settle(state)


@inlined
def _imitate(state: State, index: int) -> None:
    """Take over the marks around one of a tensor's twins, or those of the twin's whole block."""
    tensors, tensor = state.tensors, state.tensors[index]
    count = tensor.twins_to - tensor.twins_from
    if count == 1:
        return
    shift = state.twins[tensor.twins_from + below(state, count)] - index
    span = state.twins[tensor.twins_to - 1] - state.twins[tensor.twins_from]
    period = min(span // (count - 1), _LONGEST_COPY)
    length = period if below(state, 2) else 1 + below(state, period)
    start = max(index - length // 2, -shift, 0)
    made = state.totals[0].made
    for own in range(start, min(start + length, made - max(shift, 0))):
        twin = tensors[own + shift]
        if twin.last != NONE and twin.kind == tensors[own].kind:
            _set(state, own, twin.saved)
            _set(state, made + own, twin.inbound != NONE)
    state.totals[0].work += length // 2


@inlined
def _toggle(state: State, index: int, pending: Array) -> None:
    """Save a tensor that is recomputed, or the reverse. Mostly its siblings go with it."""
    if index == NONE:
        return
    tensor = state.tensors[index]
    operation, mark = state.operations[tensor.producer], not tensor.saved
    _set(state, index, mark)
    if mark and tensor.transfer:
        _set(state, state.totals[0].made + index, below(state, 2) == 0)
    if operation.writes_to - operation.writes_from > 1 and below(state, 4):
        for sibling in range(operation.writes_from, operation.writes_to):
            _set(state, sibling, mark)
    if not mark:
        _choose_sources(state, index, pending)


@inlined
def _choose_sources(state: State, index: int, pending: Array) -> None:
    """Mark the ancestors that dropping a tensor brings into play: where its recomputation stops."""
    tensors, size = state.tensors, state.tensors[index].memory
    # The chance in 16 of stopping at an ancestor that is about as large as the tensor.
    stop = (0, 0, 4, 16)[below(state, 4)]
    pending[0], count, position = tensors[index].producer, 1, 0
    while position < count:
        operation = state.operations[pending[position]]
        position += 1
        if operation.begin != NEVER:
            continue
        for read in range(operation.reads_from, operation.reads_to):
            source = state.reads[read]
            state.totals[0].work += 3
            if tensors[source].last != NONE or _among(pending, count, tensors[source].producer):
                continue
            chance = 14 if 4 * tensors[source].memory <= size else stop
            _set(state, source, count == MOST_ANCESTORS or below(state, 16) < chance)
            if not state.marks[source] and count < MOST_ANCESTORS:
                pending[count] = tensors[source].producer
                count += 1


@inlined
def _among(values: Array, count: int, value: int) -> bool:
    for position in range(count):  # noqa: SIM110 - Numba cannot compile a generator here
        if values[position] == value:
            return True
    return False


@inlined
def _set(state: State, index: int, mark: bool) -> None:
    totals = state.totals[0]
    changes = is_choice(state, index) and state.marks[index] != mark
    if changes and totals.flipped < len(state.flipped):
        flip(state, index)
        state.flipped[totals.flipped] = index
        totals.flipped += 1


@inlined
def _neighbour(state: State, start: int, saved: bool) -> int:
    """A tensor in play that is saved, or is not, at the end of a short random walk. Or NONE."""
    index, upwards, skip = start, below(state, 2) == 0, below(state, 3)
    for _ in range(_LONGEST_WALK):
        state.totals[0].work += 4
        following = _source(state, index) if upwards else _result(state, index)
        if following == NONE or below(state, 8) == 0:
            upwards = not upwards
        if following != NONE:
            index = following
            if index != start and _is(state, index, saved):
                if skip < 2:
                    return index
                skip = below(state, 3)
    return NONE


@inlined
def _stranger(state: State, choices: Array, saved: bool) -> int:
    for _ in range(4):
        index = int(choices[below(state, len(choices))])
        if _is(state, index, saved):
            return index
    return NONE


@inlined
def _is(state: State, index: int, saved: bool) -> bool:
    tensor = state.tensors[index]
    return bool(tensor.free and tensor.last != NONE and tensor.saved == saved)


@inlined
def _source(state: State, index: int) -> int:
    operation = state.operations[state.tensors[index].producer]
    count = operation.reads_to - operation.reads_from
    return int(state.reads[operation.reads_from + below(state, count)]) if count else NONE


@inlined
def _result(state: State, index: int) -> int:
    """A result of a forward reader. Readers are ascending, so the forward ones come first."""
    tensor, forward = state.tensors[index], state.totals[0].forward
    count = tensor.readers_to - tensor.readers_from
    while count:
        count = below(state, count)
        reader = state.readers[tensor.readers_from + count]
        if reader < forward:
            operation = state.operations[reader]
            results = operation.writes_to - operation.writes_from
            return int(operation.writes_from + below(state, results)) if results else NONE
    return NONE
