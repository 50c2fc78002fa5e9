"""What a script does between its passes changes no gradient, however Haversack recomputes."""

import gc

import pytest
import torch

import haversack
from haversack.pytorch.eager import replay
from haversack.pytorch.runtime.first_calls import FirstCall
from tests.pytorch import long_run
from tests.pytorch.runtime import between_passes as scripts

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::haversack.HaversackWarning")]


@pytest.fixture
def resident_bytes():
    """What earlier tests have left in the process."""
    torch.compiler.reset()
    gc.collect()
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with haversack.register(memory="8GiB") as registration:
        for _ in range(2):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        return registration.step.resident_bytes


@pytest.fixture(autouse=True)
def _as_in_a_long_run(monkeypatch):
    monkeypatch.setattr("haversack.step.payback.Payback.of", long_run.worth_it)


def counted(monkeypatch, owner, name):
    calls, stock = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(0) or stock(*args))
    return calls


def assert_same_gradient(script, resident_bytes):
    expected = script().last_gradient()
    got = script().last_gradient(resident_bytes + int(script.room * scripts.SAVED_BYTES))
    assert (got - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(
    "script",
    [
        scripts.AllReducesParameter,
        scripts.AllReducesBuffer,
        scripts.WritesParameterInHook,
        scripts.ExtensionWritesBuffer,
        scripts.ProcessWritesBuffer,
        scripts.ExtensionStepsParameter,
        scripts.UpdatesRunningMean,
        scripts.CompiledActivationWorksInPlace,
        scripts.SwapsParametersOut,
        scripts.GathersParametersAgain,
        scripts.GathersFlatParameterAgain,
        scripts.RunsShortWhileGathering,
        scripts.SwitchesAnOpaqueFunction,
        scripts.PatchesInductor,
        scripts.TakesJaggedInput,
    ],
)
def test_a_dropped_call_runs_again_as_it_first_ran(script, resident_bytes, monkeypatch):
    second_runs = counted(monkeypatch, FirstCall, "arguments")
    assert_same_gradient(script, resident_bytes)
    assert second_runs


@pytest.mark.parametrize(
    "script",
    [
        scripts.WritesStaticTensor,
        scripts.CompiledOptimizerSteps,
        scripts.TakesConjugate,
        scripts.StridesOverSlice,
    ],
)
def test_a_call_whose_inputs_cannot_be_copied_runs_once(script, resident_bytes, monkeypatch):
    second_runs = counted(monkeypatch, FirstCall, "arguments")
    assert_same_gradient(script, resident_bytes)
    assert not second_runs


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("script", [scripts.AllReducesParameter, scripts.WritesParameterInHook])
def test_a_plan_recomputes_from_the_old_parameters(script, backend, resident_bytes, monkeypatch):
    class Lean(script):
        room = 0.4

        def shortage(self):
            pass

    Lean.backend = backend
    replays = counted(monkeypatch, replay, "_call")
    assert_same_gradient(Lean, resident_bytes)
    assert replays or backend


def test_many_small_calls_do_not_each_copy_their_buffers():
    torch.compiler.reset()
    cell, buffer = torch.nn.Linear(128, 128), torch.randn(128, 128)
    compiled = torch.compile(lambda state: cell(state + buffer[:32]).tanh(), backend="aot_eager")
    optimizer = torch.optim.SGD(cell.parameters(), 0.01)
    with haversack.register(memory="8GiB") as registration:
        state = torch.zeros(32, 128, requires_grad=True)
        for _ in range(100):
            state = compiled(state)
        state.sum().backward()
        optimizer.step()
        step = registration.step

    saved_bytes = 100 * 2 * 32 * 128 * 4
    assert step.measured_bytes - step.resident_bytes < 1.2 * saved_bytes
