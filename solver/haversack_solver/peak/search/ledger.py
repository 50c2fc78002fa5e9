"""Keeps the cost and the memory profile of a plan true while its marks change.

A change of marks travels from readers to producers and stops where nothing differs, so it costs
time in proportion to its reach, not to the graph. Each step that it touches is summed up again,
and a tree over the steps gives the peak.
"""

from haversack_solver.jit import Array, Record, helper, inlined, kernel
from haversack_solver.peak.search.state import NEVER, NONE, State

_OPERATION_BITS = 32
_OPERATION_MASK = (1 << _OPERATION_BITS) - 1


@kernel
def open_books(state: State) -> None:
    """Book every tensor of a new state, as if the backward pass needed none of the forward's."""
    operations, tensors, forward = state.operations, state.tensors, state.totals[0].forward
    for index in range(len(operations) - 1, -1, -1):
        operation = operations[index]
        moment = until = _moment(index, index)
        for written in range(operation.writes_from, operation.writes_to):
            tensor = tensors[written]
            tensor.own_end = max(tensor.own_end, moment)
            if tensor.fused:
                until = max(until, tensor.own_end)
            _book(state, tensor, 1)
        for read in range(operation.reads_from, operation.reads_to):
            tensor = tensors[state.reads[read]]
            if index < forward or tensor.producer >= forward:
                tensor.own_end = max(tensor.own_end, until)
        if index >= forward:
            operation.begin, operation.until = moment, until
        else:
            _enqueue(state, index)
        _touch(state, index)


@kernel
def adopt(state: State, marks: Array) -> None:
    """Take over `marks` wherever there is a choice."""
    for index in range(len(marks)):
        if is_choice(state, index) and state.marks[index] != marks[index]:
            flip(state, index)
    settle(state)
    excess(state, NEVER, 0)


@inlined
def is_choice(state: State, index: int) -> bool:
    """Whether the search may change this mark."""
    made = state.totals[0].made
    return bool(state.tensors[index].free if index < made else state.tensors[index - made].transfer)


@inlined
def flip(state: State, index: int) -> None:
    """Change one mark. The books are out of date until `settle`."""
    state.marks[index] = not state.marks[index]
    made = state.totals[0].made
    _enqueue(state, state.tensors[index if index < made else index - made].producer)


@helper
def settle(state: State) -> None:
    totals = state.totals[0]
    while totals.queued:
        _review(state, _dequeue(state))
    # All lists lose their leavers before any gains a member, because the two share their links.
    for position in range(totals.stale):
        _drop_leavers(state, state.stale[position])
    for position in range(totals.stale):
        _sum_step(state, state.stale[position])
    totals.stale = 0


@inlined
def excess(state: State, limit: int, shift: int) -> int:
    """Update the peak, and return the price of what the spans hold over `limit`.

    Unlike the peak, this falls when one of several equally high places is lowered. Prices are for
    `2**shift` bytes.
    """
    totals = state.totals[0]
    live = peak = over = 0
    for number in range(len(state.prices)):
        span = state.tree[totals.top + number]
        peak = max(peak, live + span.high)
        over += state.prices[number] * -(min(limit - live - span.high, 0) >> shift)
        live += span.net
    totals.peak = peak
    totals.work += 1 + len(state.prices) // 4
    return over


@inlined
def _review(state: State, index: int) -> None:
    """Decide whether and when a forward operation is rerun. All its readers are already decided."""
    operations, totals = state.operations, state.totals[0]
    operation = operations[index]
    first, until = NEVER, NONE
    for written in range(operation.writes_from, operation.writes_to):
        tensor = state.tensors[written]
        _book(state, tensor, -1)
        needed, tensor.last = NEVER, NONE
        for position in range(tensor.readers_from, tensor.readers_to):
            reader = operations[state.readers[position]]
            if reader.begin != NEVER:
                needed, tensor.last = min(needed, reader.begin), max(tensor.last, reader.until)
        tensor.saved = needed != NEVER and state.marks[written]
        if tensor.transfer:
            is_offloaded = tensor.saved and state.marks[totals.made + written]
            tensor.inbound = _inbound(state, needed >> _OPERATION_BITS) if is_offloaded else NONE
        if not state.marks[written]:
            first = min(first, needed)
            until = max(until, tensor.last if tensor.fused_again else NONE)
        totals.work += 8 + tensor.readers_to - tensor.readers_from

    begin = NEVER if first == NEVER else _moment(first >> _OPERATION_BITS, index)
    until = max(until, begin)
    if begin != operation.begin or (begin != NEVER and until != operation.until):
        _reschedule(state, index, begin)
        operation.until = until
        for read in range(operation.reads_from, operation.reads_to):
            _enqueue(state, state.tensors[state.reads[read]].producer)
        totals.work += 4 + operation.reads_to - operation.reads_from
    for written in range(operation.writes_from, operation.writes_to):
        _book(state, state.tensors[written], 1)


@inlined
def _inbound(state: State, step: int) -> int:
    stage = state.operations[step].stage - 1
    return int(stage) if state.stages[stage].first >= state.totals[0].forward else NONE


@inlined
def _reschedule(state: State, index: int, begin: int) -> None:
    operation = state.operations[index]
    if begin == operation.begin:
        return
    if operation.begin != NEVER:
        state.totals[0].cost -= operation.cost
        _touch(state, operation.begin >> _OPERATION_BITS)
    if begin != NEVER:
        state.totals[0].cost += operation.cost
        _touch(state, begin >> _OPERATION_BITS)
        # Operations are reviewed in descending order, so the arrivals end up ascending.
        host = state.operations[begin >> _OPERATION_BITS]
        operation.next_arrival, host.first_arrival = host.first_arrival, index
    operation.begin = begin


@inlined
def _book(state: State, tensor: Record, sign: int) -> None:
    """Enter a tensor's lifetimes in the books, or with `sign` -1 take them out."""
    size, made = sign * tensor.memory, _moment(tensor.producer, tensor.producer)
    if tensor.saved:
        state.totals[0].cost += sign * tensor.save_cost
    if tensor.saved or not tensor.fused:
        _enter(state, made, size, 0)
        if not tensor.output:
            _enter(state, tensor.last if tensor.saved else tensor.own_end, 0, size)
    if tensor.inbound != NONE:
        _book_copies(state, tensor, sign)
    remade = state.operations[tensor.producer].begin
    if remade != NEVER and not tensor.fused_again:
        _enter(state, remade, size, 0)
        _enter(state, remade if tensor.saved else max(remade, tensor.last), 0, size)


@helper
def _book_copies(state: State, tensor: Record, sign: int) -> None:
    """An offloaded tensor is a saved one that is away for a while."""
    totals, size = state.totals[0], sign * tensor.memory
    outbound = state.stages[state.operations[tensor.producer].stage + 1]
    inbound = state.stages[tensor.inbound]
    if tensor.own_end >> _OPERATION_BITS > outbound.last:
        _enter(state, tensor.own_end, 0, size)
    else:
        state.operations[outbound.last].leaving += size
        _touch(state, outbound.last)
    state.operations[inbound.first].arriving += size
    _touch(state, inbound.first)
    totals.cost += min(outbound.spare, 0) + min(inbound.spare, 0)
    outbound.spare -= sign * tensor.transfer
    inbound.spare -= sign * tensor.transfer
    totals.cost += sign * tensor.offload_cost - min(outbound.spare, 0) - min(inbound.spare, 0)
    totals.host_room -= size


@inlined
def _enter(state: State, moment: int, taken: int, given: int) -> None:
    step, index = moment >> _OPERATION_BITS, moment & _OPERATION_MASK
    operation = state.operations[index]
    dying = 0
    if given and abs(given) == operation.reusable:
        dying = 1 if given > 0 else -1
    if step == index:
        operation.taken += taken
        operation.given += given
        operation.dying += dying
    else:
        operation.retaken += taken
        operation.regiven += given
        operation.redying += dying
    _touch(state, step)


@inlined
def _touch(state: State, step: int) -> None:
    if not state.operations[step].stale:
        state.operations[step].stale = True
        state.stale[state.totals[0].stale] = step
        state.totals[0].stale += 1


@inlined
def _drop_leavers(state: State, step: int) -> None:
    operations = state.operations
    previous, index = NONE, operations[step].first_rerun
    while index != NONE:
        following = operations[index].next_rerun
        if operations[index].begin >> _OPERATION_BITS == step:
            previous = index
        else:
            _link(operations, step, previous, following)
        index = following


@inlined
def _sum_step(state: State, step: int) -> None:
    """Merge a step's arrivals into its reruns, and carry its new sums up the tree."""
    operations, totals = state.operations, state.totals[0]
    host = operations[step]
    previous, resident, arrival = NONE, host.first_rerun, host.first_arrival
    live = high = host.arriving
    while resident != NONE or arrival != NONE:
        if arrival == NONE or NONE < resident < arrival:
            index, resident = resident, operations[resident].next_rerun
        else:
            index, arrival = arrival, operations[arrival].next_arrival
        _link(operations, step, previous, index)
        previous, rerun = index, operations[index]
        high = max(high, live + _rise(rerun, rerun.retaken, rerun.redying))
        live += rerun.retaken - rerun.regiven
        totals.work += 2
    _link(operations, step, previous, NONE)
    host.first_arrival, host.stale = NONE, False
    high = max(high, live + _rise(host, host.taken, host.dying)) + host.correction
    _raise_sums(state, totals.leaves + step, live + host.taken - host.given - host.leaving, high)


@inlined
def _rise(operation: Record, taken: int, dying: int) -> int:
    """The bytes that an operation adds while it runs. Never negative."""
    reused = operation.reusable if dying and operation.reusable <= taken else 0
    return int(taken - reused + operation.scratch)


@inlined
def _link(operations: Array, step: int, previous: int, index: int) -> None:
    if previous == NONE:
        operations[step].first_rerun = index
    else:
        operations[previous].next_rerun = index


@inlined
def _raise_sums(state: State, position: int, net: int, high: int) -> None:
    tree, totals = state.tree, state.totals[0]
    totals.work += 3
    while tree[position].net != net or tree[position].high != high:
        tree[position].net, tree[position].high = net, high
        totals.work += 1
        if position < 2 * totals.top:
            break
        position >>= 1
        left, right = tree[2 * position], tree[2 * position + 1]
        net, high = left.net + right.net, max(left.high, left.net + right.high)


@inlined
def _enqueue(state: State, index: int) -> None:
    """The queue is a binary heap from position 1, with the latest operation on top."""
    if state.operations[index].queued:
        return
    state.operations[index].queued = True
    queue, totals = state.queue, state.totals[0]
    totals.queued += 1
    position = totals.queued
    while position > 1 and queue[position >> 1] < index:
        queue[position] = queue[position >> 1]
        position >>= 1
    queue[position] = index


@inlined
def _dequeue(state: State) -> int:
    queue, totals = state.queue, state.totals[0]
    latest, moved = queue[1], queue[totals.queued]
    totals.queued -= 1
    position = 1
    while 2 * position <= totals.queued:
        child = 2 * position
        if child < totals.queued and queue[child + 1] > queue[child]:
            child += 1
        if queue[child] <= moved:
            break
        queue[position], position = queue[child], child
    queue[position] = moved
    state.operations[latest].queued = False
    return int(latest)


@inlined
def _moment(step: int, index: int) -> int:
    return int(step) << _OPERATION_BITS | int(index)
