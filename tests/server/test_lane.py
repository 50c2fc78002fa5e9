import asyncio
import math
import random
import time

import pytest

from haversack_server.lane import Lane


async def settle():
    for _ in range(3):
        await asyncio.sleep(0)


def test_modest_work_passes_a_waiter_only_while_it_cannot_delay_it():
    async def scenario():
        lane = Lane(capacity=100, slots=8)
        first = await lane.acquire(50)
        large = asyncio.create_task(lane.acquire(80))
        await settle()
        modest = lane.try_acquire(15)
        assert modest is not None
        assert lane.try_acquire(15) is None
        assert not lane.try_resize(modest, 25)
        assert lane.try_resize(first, 60), "an older lease may still grow"
        lane.release(first)
        assert (await large).size == 80

    asyncio.run(scenario())


def test_extra_slots_are_given_only_if_free():
    lane = Lane(capacity=100, slots=3)
    assert [lane.try_acquire(1, slots=2).slots for _ in range(2)] == [2, 1]
    assert lane.try_acquire(1) is None


def test_the_lowest_rank_goes_first():
    async def scenario():
        lane, order = Lane(capacity=0, slots=1), []

        async def visit(rank):
            lane.release(await lane.acquire(0, rank=rank))
            order.append(rank)

        held = lane.try_acquire(0)
        visits = asyncio.gather(*map(visit, [3, 1, 2]))
        await settle()
        lane.release(held)
        await visits
        assert order == [1, 2, 3]

    asyncio.run(scenario())


def test_a_waiter_leaves_when_its_time_is_up_unless_that_has_moved():
    async def scenario():
        lane = Lane(capacity=0, slots=1)
        held = lane.try_acquire(0)
        with pytest.raises(TimeoutError):
            await lane.acquire(0, until=time.monotonic)
        assert lane.depth == 0

        delays = [math.inf, 0.01]
        patient = asyncio.create_task(
            lane.acquire(0, until=lambda: time.monotonic() + delays.pop())
        )
        while delays:
            await settle()
        lane.release(held)
        await patient
        assert lane.running == 1

    asyncio.run(scenario())


def test_a_waiter_cancelled_as_it_is_granted_leaks_nothing():
    async def scenario():
        lane = Lane(capacity=10, slots=1)
        held = await lane.acquire(10)
        waiter = asyncio.create_task(lane.acquire(10))
        await settle()
        lane.release(held)
        waiter.cancel()
        await settle()
        assert (lane.reserved, lane.running, lane.depth) == (0, 0, 0)

    asyncio.run(scenario())


@pytest.mark.parametrize("seed", range(20))
def test_limits_hold_and_the_oldest_never_waits_for_younger_leases(seed):
    async def scenario():
        rng, lane, tasks = random.Random(seed), Lane(capacity=100, slots=4), []
        for _ in range(300):
            held = [task.result() for task in tasks if task.done()]
            assert lane.reserved == sum(lease.size for lease in held) <= 100
            assert len(held) <= 4
            assert not tasks or tasks[0].done()

            action = rng.random()
            if action < 0.45 or not tasks:
                tasks.append(asyncio.create_task(lane.acquire(rng.choice([1, 10, 40, 70, 100]))))
            elif action < 0.6:
                lane.try_resize(rng.choice(held), rng.randint(0, 100))
            elif not (task := tasks.pop(rng.randrange(len(tasks)))).cancel():
                lane.release(task.result())
            await settle()

    asyncio.run(scenario())
