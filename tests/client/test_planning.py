"""The table of errors in docs/api.md: what a registration does about each."""

import os
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import haversack
from haversack.planning import IN_PROCESS, Planner
from haversack.wire.knapsack import SOLVE
from haversack_solver.knapsack.problem import Problem
from tests.calls import SMALL, SMALL_SAVED, dense, endless
from tests.servers import wait_until

PROBLEM = Problem.of(**SMALL)
ANOTHER_REVISION = "import haversack_solver; haversack_solver.REVISION += 1"


def fall_back(target, match, **options):
    """Solve three graphs, and expect the local plan for each and one warning in all."""
    planner = Planner(target, **options)
    with pytest.warns(haversack.HaversackWarning, match=match) as caught:
        results = [planner.solve(PROBLEM) for _ in range(3)]
    planner.close()
    assert results == [(haversack.solve(**SMALL), IN_PROCESS)] * 3
    assert len(caught) == 1


def test_the_server_is_used_when_there_is_one(server, monkeypatch):
    assert Planner(None).solve(PROBLEM)[1] == IN_PROCESS
    monkeypatch.setenv("HAVERSACK_TARGET", server.target)
    assert Planner(None).solve(PROBLEM) == (haversack.solve(**SMALL), server.target)


@pytest.mark.slow
def test_a_dead_server(dead_target):
    fall_back(dead_target, "unavailable")
    with pytest.raises(haversack.Unavailable):
        Planner(dead_target, on_error="raise").solve(PROBLEM)


def test_warnings_as_errors_do_not_stop_the_job(impostor, caplog):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert Planner(impostor(lambda *_: b"")).solve(PROBLEM)[0].saved == SMALL_SAVED
    assert "in-process" in caplog.text


@pytest.mark.slow
def test_a_server_frozen_before_the_call_is_not_waited_for(start_server):
    server = start_server()
    server.process.send_signal(signal.SIGSTOP)
    # Were the freeze to go unnoticed, the test would run out of time long before the call.
    fall_back(server.target, "unavailable", timeout=3600)


@pytest.mark.slow
def test_a_server_frozen_during_the_call_is_not_waited_for(start_server):
    server = start_server()
    with haversack.Client(server.target) as client, ThreadPoolExecutor() as threads:
        call = threads.submit(client.solve, **endless(), timeout=3600)
        server.await_metric("haversack_solves_running", 1, lane="main")
        server.process.send_signal(signal.SIGSTOP)
        assert isinstance(call.exception(30), haversack.Unavailable)


def test_a_server_that_never_answers(impostor):
    over = threading.Event()
    try:
        fall_back(impostor(lambda *_: over.wait() and b""), "[Dd]eadline", timeout=0.2)
    finally:
        over.set()


def test_a_stuck_server_loses_the_race_whatever_the_timeout(impostor):
    over = threading.Event()
    try:
        fall_back(
            impostor(lambda *_: over.wait() and b""), "slower than solving without", timeout=3600
        )
    finally:
        over.set()


@pytest.mark.parametrize("on_error", ["local", "raise"])
def test_a_step_asks_without_waiting(impostor, on_error):
    released = threading.Event()
    reply = SOLVE.encode_reply(plan := haversack.solve(**SMALL))
    planner = Planner(impostor(lambda *_: released.wait() and reply), on_error=on_error)
    collect = planner.ask_later(SOLVE, PROBLEM)
    assert collect() is None
    released.set()
    with warnings.catch_warnings(record=True):  # On a busy machine, the server may lose.
        assert wait_until(collect) == plan
    assert 0 < planner.step_seconds == planner.solver_seconds


def test_a_job_that_cannot_start_its_courier_solves_by_itself(server, monkeypatch):
    monkeypatch.setattr("sys.executable", "/no/such/python")
    planner = Planner(server.target)
    assert planner.solve(PROBLEM) == (haversack.solve(**SMALL), IN_PROCESS)
    assert planner.fallbacks == 1


def test_a_forked_child_and_its_parent_both_keep_the_server(server):
    planner = Planner(server.target)
    expected = planner.solve(PROBLEM)
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if planner.solve(PROBLEM) == expected else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert planner.solve(PROBLEM) == expected
    assert expected[1] == server.target


def test_kernels_are_compiled_only_once_a_server_is_in_doubt(server, monkeypatch):
    started = []
    monkeypatch.setattr("haversack.warm_up.start", lambda: started.append(True))
    planner = Planner(server.target)
    planner.expect_graphs()
    assert not started
    planner.note_server_unreachable()
    assert started


def test_an_outage_is_remembered_for_a_while(impostor, monkeypatch):
    calls = []
    planner = Planner(impostor(lambda request, _: calls.append(request) or b"\xff"))
    with pytest.warns(haversack.HaversackWarning, match="reply"):
        planner.solve(PROBLEM)
    planner.solve(PROBLEM)
    assert len(calls) == 1
    real_clock = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: real_clock() + 301)
    planner.solve(PROBLEM)
    assert len(calls) == 2


def test_another_revision_serves_a_client_but_not_a_registration(start_server):
    server = start_server(prelude=ANOTHER_REVISION)
    with haversack.Client(server.target) as client:
        assert client.solve(**SMALL).saved == SMALL_SAVED
    fall_back(server.target, "revision")
    with pytest.raises(haversack.RevisionMismatch):
        Planner(server.target, on_error="raise").solve(PROBLEM)


def test_a_refused_token_is_named(start_server, tmp_path):
    (tmp_path / "token").write_text("right")
    server = start_server("--token-file", tmp_path / "token")
    fall_back(server.target, "refused the token", token="wrong")


def test_a_limit_is_named_and_is_not_an_outage(impostor):
    calls = []

    def refuse(request, context):
        calls.append(request)
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "memory: too much")

    fall_back(impostor(refuse), "memory: too much")
    assert len(calls) == 3


def test_an_invalid_problem_is_raised(impostor):
    target = impostor(lambda _, context: context.abort(grpc.StatusCode.INVALID_ARGUMENT, "bad"))
    with pytest.raises(haversack.InvalidProblem):
        Planner(target).solve(PROBLEM)


def test_a_huge_solve_cannot_swamp_the_rank(monkeypatch):
    with pytest.raises(haversack.LimitExceeded):
        Planner(None).solve(Problem.of(**dense(100, 10**9)))
    monkeypatch.setenv("HAVERSACK_LOCAL_MEMORY_LIMIT", "1MiB")
    with pytest.raises(haversack.LimitExceeded):
        Planner(None).solve(Problem.of(**dense(100, 10**6)))


def test_on_error_is_checked():
    with pytest.raises(ValueError, match="on_error"):
        Planner(None, on_error="ignore")
