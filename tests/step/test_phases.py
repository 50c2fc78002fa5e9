"""A controller's way from a job that is unknown to one that has settled, and beyond."""

import subprocess
import sys

import pytest

from haversack import HaversackWarning, LimitExceeded
from haversack.step.phases import Phase
from tests.step.simulated import MB, SHARES, Device, Graph, Host, Loop

pytestmark = pytest.mark.filterwarnings("error::haversack.HaversackWarning")
LIMIT, LEAN = 600 * MB, SHARES[0]


def model():
    """It has 1,000 MB of activations."""
    return Graph("model", 1000 * 1024, gradient_bytes=10 * MB)


def blocks():
    return [Graph("block", 125 * 1024, gradient_bytes=MB, weights=1)] * 8


def test_the_controller_and_its_tests_do_not_import_torch():
    code = "import sys, tests.step.simulated; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("graphs", [lambda: [model()], blocks], ids=["whole", "blocks"])
def test_a_job_starts_lean_then_fills_its_limit_and_settles(graphs):
    loop, graphs = Loop(LIMIT), graphs()
    assert (loop.controller.phase, loop.controller.report) == (Phase.UNKNOWN, None)
    assert loop.train(1, *graphs).controller.phase is Phase.MEASURING
    assert set(loop.shares) == {LEAN}
    assert loop.train(2, *graphs).controller.phase is Phase.SETTLED
    report, writes = loop.controller.report, loop.store.writes
    assert report.measured_bytes == loop.peaks[-1] == pytest.approx(report.planned_bytes, rel=0.001)
    assert 0.9 * LIMIT < loop.peaks[-1] <= 0.955 * LIMIT
    loop.train(20, *graphs)
    assert (loop.compiler.count, loop.store.writes) == (2, writes)


@pytest.mark.parametrize("graphs", [lambda: [model()], blocks], ids=["whole", "blocks"])
@pytest.mark.parametrize("lasts_through_backward", [False, True])
def test_room_stays_for_a_penalty_of_the_first_step_that_is_smaller_than_the_optimizers_state(
    graphs, lasts_through_backward
):
    loop, graphs, penalty = Loop(LIMIT), graphs(), 100 * MB
    loop.device.state_to_come = 150 * MB
    for step in range(11):
        extra = penalty if step % 5 == 0 else 0
        calls = [loop.forward(graph) for graph in graphs]
        loop.device.add(extra)
        if not lasts_through_backward:
            loop.device.add(-extra)
        for call in reversed(calls):
            call.backward()
        if lasts_through_backward:
            loop.device.add(-extra)
        loop.optimize(state=150 * MB)
        loop.log()
    assert 0.9 * LIMIT < max(loop.peaks[5:]) <= LIMIT


def test_what_the_first_forward_pass_allocates_for_good_is_counted_once():
    loop, graph = Loop(LIMIT), model()
    loop.device.state_to_come = 150 * MB
    call = loop.forward(graph)
    loop.device.add(100 * MB)
    call.backward()
    loop.optimize(state=150 * MB)
    loop.log()
    loop.train(5, graph)
    assert 0.9 * LIMIT < loop.peaks[-1] <= max(loop.peaks) <= LIMIT


def test_with_ample_memory_pytorchs_plan_is_compiled_once():
    loop = Loop("1TB").train(3, model())
    assert (loop.shares, loop.compiler.count) == ([1, 1, 1], 1)


def test_a_second_run_starts_lean_and_then_has_the_same_plans():
    first = Loop(LIMIT).train(4, model())
    second = Loop(LIMIT, store=first.store)
    assert second.controller.phase is Phase.REMEMBERED
    assert second.train(4, model()).shares == first.shares


def test_a_second_run_does_not_settle_on_its_lean_first_plan():
    second = Loop(LIMIT, store=Loop(LIMIT).train(4, model()).store)
    # As a library's workspace does, this leaves no room for the stored plan in the first step.
    assert not second.train(1, graph := model(), outside=200 * MB).controller.report.settled
    assert second.train(3, graph).controller.report.settled


def test_a_stored_profile_is_only_a_hint():
    first = Loop(LIMIT).train(4, *blocks())
    second = Loop(LIMIT, store=first.store).train(4, *blocks() * 2, outside=200 * MB)
    assert 0.9 * LIMIT < second.peaks[-1] <= max(second.peaks) <= LIMIT


def test_a_profile_for_another_limit_is_not_used():
    store = Loop(LIMIT).train(4, model()).store
    assert Loop(2 * LIMIT, store=store).controller.phase is Phase.UNKNOWN


def test_a_closed_controller_keeps_its_plans_and_compiles_nothing():
    loop = Loop(LIMIT).train(3, graph := model())
    loop.controller.stop(Phase.CLOSED)
    loop.train(1, graph).train(1, graph, dims=(8, 100))
    assert (loop.shares[3], loop.compiler.count) == (loop.shares[2], 2)
    assert loop.controller.phase is Phase.CLOSED


def test_a_limit_that_no_plan_reaches_is_said_once_with_what_takes_the_memory():
    loop, graph = Loop(LIMIT), model()
    loop.device.add(500 * MB)
    with pytest.warns(HaversackWarning) as seen:
        loop.train(6, graph)
    first, final = (str(each.message) for each in seen)
    assert first.startswith("step 1 exceeded its limit")
    assert "500.0 MiB for other tensors that are kept" in final
    assert final.endswith("delete those other tensors, or move them off the device")
    assert not loop.controller.report.fits
    loop.device.add(-500 * MB)
    assert loop.train(5, graph).controller.report.fits


def test_such_a_limit_raises_if_asked_to():
    with pytest.raises(LimitExceeded, match="cannot fit"), pytest.warns(HaversackWarning):
        Loop(100 * MB, raises=True).train(4, model())


def test_auto_follows_what_the_device_offers():
    loop = Loop("auto", Device(LIMIT + 100 * MB)).train(3, graph := model())
    assert loop.controller.report.limit_bytes == LIMIT
    loop.device.offered -= 10 * MB
    assert loop.train(1, graph).controller.report.limit_bytes == LIMIT
    loop.device.offered -= 190 * MB
    assert 0.88 * 400 * MB < loop.train(1, graph).peaks[-1] <= 400 * MB
    loop.device.offered += 200 * MB
    assert loop.train(5, graph).peaks[-1] <= 400 * MB
    assert loop.train(20, graph).peaks[-1] == loop.peaks[2]


def test_a_limit_above_what_the_device_offers_is_capped():
    loop = Loop("1TB", Device(LIMIT)).train(3, model())
    assert max(loop.peaks) <= loop.controller.report.limit_bytes == LIMIT


@pytest.mark.parametrize(("offered", "gaps"), [(2 * LIMIT, 36 * MB), (LIMIT, 100 * MB)])
def test_plans_leave_the_allocator_what_it_is_seen_to_lose(offered, gaps):
    loop = Loop(LIMIT, Device(offered))
    loop.device.gaps = gaps
    report = loop.train(24, model()).controller.report
    assert loop.device.releases
    assert LIMIT - 40 * MB < report.reserved_bytes == report.measured_bytes + gaps <= LIMIT


@pytest.mark.parametrize("limit", [LIMIT, 3 * LIMIT])
def test_lengths_that_vary_do_not_empty_the_cache(limit):
    loop, graph = Loop(limit, Device(limit)), model()
    for length in 4 * (128, 96, 120, 64, 112):
        loop.train(1, graph, dims=(8, length))
    assert loop.device.emptyings == 0
    assert 0.5 * limit < max(loop.peaks) <= limit


def test_the_cache_is_emptied_for_new_plans_and_not_for_each_microbatch():
    loop, graph = Loop(LIMIT, Device(LIMIT)), model()
    for _ in range(4):
        loop.microbatch(graph)
    loop.optimize()
    assert loop.device.emptyings == 0
    assert loop.train(1, graph).device.emptyings == 1
    settled = loop.train(3, graph).device.emptyings
    assert loop.train(8, graph).device.emptyings == settled


def test_a_call_that_runs_out_of_memory_gets_a_second_try_and_no_later_run_aims_lower(caplog):
    loop = Loop(LIMIT, Device(LIMIT)).train(3, graph := model())
    loop.controller.call_begins(graph, graph.traced, lambda: False)
    second = loop.controller.shortage.call_failed(graph, graph.traced)
    assert graph.shares[second.option.request] == LEAN
    assert "step 4 needed more memory than was planned" in caplog.text
    assert "nothing left to give back" in loop.controller.memory_ran_out(LIMIT)
    assert Loop(LIMIT, Device(LIMIT), loop.store).train(3, model()).peaks[-1] == loop.peaks[-1]


@pytest.mark.parametrize("host_bytes", [1 << 40, 0], ids=["offloaded", "dropped"])
def test_a_surprise_costs_once_and_is_planned_for_if_it_recurs(host_bytes, caplog):
    loop, graphs = Loop(LIMIT, Device(LIMIT), host=Host(host_bytes)), blocks()
    loop.may_rerun = True
    loop.train(4, *graphs)
    freed = []
    for _ in range(3):
        calls = [loop.forward(graph) for graph in graphs]
        freed.append(loop.controller.shortage.make_room(loop.device.live + 200 * MB))
        loop.device.spike(200 * MB)
        for call in reversed(calls):
            call.backward()
        loop.optimize()
        loop.log()
    assert max(loop.peaks) <= LIMIT
    assert freed[0] >= 150 * MB
    assert freed[1:] == [0, 0]
    assert caplog.text.count("needed more memory than was planned") == 1


@pytest.mark.slow
@pytest.mark.parametrize(("spare", "offloads"), [(5 * MB, False), (-20 * MB, True)])
def test_auto_offloads_only_what_the_whole_device_could_not_hold(spare, offloads):
    with pytest.warns(HaversackWarning):
        lowest = Loop(20 * MB).train(4, *blocks() * 8).peaks[-1]
    loop = Loop("auto", Device(lowest + spare)).train(4, *blocks() * 8)
    assert bool(loop.host.record) == offloads
    assert max(loop.peaks) <= loop.device.offered


def test_a_first_use_that_tries_algorithms_is_not_learned_from():
    loop = Loop(LIMIT, Device(LIMIT))
    loop.device.tries_algorithms = True
    loop.train(1, graph := model(), outside=520 * MB).train(3, graph)
    assert loop.peaks[-1] > 0.9 * LIMIT


def test_cuda_graphs_are_captured_once_the_plans_stay_and_leave_room_for_their_pool():
    loop, graph, switches = Loop(LIMIT, Device(LIMIT), cuda_graphs=True), model(), []
    for _ in range(4):
        loop.microbatch(graph)
        switches.append(loop.compiler.captures.is_on)
        loop.optimize(scratch=60 * MB)
        loop.log()
    assert switches == [False, False, True, True]
    assert 0.9 * LIMIT < loop.peaks[-1] + 60 * MB <= 0.955 * LIMIT
    with pytest.warns(HaversackWarning, match="CUDA graphs are not used.*sizes vary"):
        loop.train(1, graph, dims=(8, 200))
    assert (loop.compiler.captures.is_on, loop.compiler.captures.releases) == (False, 1)


def with_gaps_in_the_pool(*gaps):
    """Trains with each of the gaps in turn, which only captured microbatches have."""
    loop, graph = Loop(LIMIT, Device(2 * LIMIT), cuda_graphs=True), model()
    for gap in gaps:
        for _ in range(6):
            loop.device.gaps = gap if loop.compiler.captures.is_on else 0
            loop.train(1, graph)
    return loop


def test_gaps_in_the_pool_of_cuda_graphs_get_a_leaner_plan():
    loop = with_gaps_in_the_pool(LIMIT // 10)
    assert (loop.compiler.captures.is_on, loop.compiler.captures.releases) == (True, 1)
    assert 0.9 * LIMIT < loop.peaks[-1] + LIMIT // 10 <= LIMIT


def test_cuda_graphs_are_given_up_if_their_pool_outgrows_that_plan_too():
    with pytest.warns(HaversackWarning, match="private pool takes more than the limit leaves"):
        loop = with_gaps_in_the_pool(LIMIT // 10, LIMIT // 4)
    assert not loop.compiler.captures.is_on


def test_room_is_used_again_soon_after_a_long_job_has_changed_a_later_call():
    loop = Loop(LIMIT).train(40, *(graphs := blocks()))
    frozen = Graph("frozen", 100 * 1024, gradient_bytes=MB, weights=1)
    loop.train(8, graphs[0], frozen, *graphs[2:])
    assert 0.85 * LIMIT < loop.peaks[-1] <= max(loop.peaks) <= LIMIT


def test_an_ample_job_on_a_device_is_seldom_measured_until_a_step_crowds_it():
    loop = Loop(8 * LIMIT, Device(8 * LIMIT)).train(4, graph := model())
    reports = [loop.train(1, graph).controller.report for _ in range(32)]
    assert len(set(map(id, reports))) <= 3
    loop.train(2, graph, outside=4 * LIMIT)
    assert loop.controller.report.measured_bytes > 4 * LIMIT
