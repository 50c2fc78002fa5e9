"""What the recorder cannot see or repeat, and what else a script may do while a pass is open."""

import threading
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import haversack
from tests.pytorch.eager.loops import (
    AMPLE,
    NO_ROOM,
    WIDTH,
    Block,
    Model,
    batch,
    by_another_process,
    same_as_plain,
    train,
)
from tests.pytorch.eager.random_scripts import floats_of

CALLS = []


@torch.library.custom_op("haversack_test::counting", mutates_args=())
def counting(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(None)
    return x * len(CALLS)


counting.register_autograd(lambda _, gradient: gradient)


def test_a_custom_operator_runs_once():
    def job():
        CALLS.clear()
        return train(Model(lambda: Block(lambda _, hidden: counting(hidden).sin()))), len(CALLS)

    assert same_as_plain(job) > 0


SEALED = []


@torch.library.custom_op("haversack_test::in_a_loop", mutates_args=())
def in_a_loop(x: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Stands for a kernel that takes pointers inside `at::parallel_for`, which refuses seals."""
    SEALED.extend(map(torch._C._is_cow_tensor, (x, other)))
    return x * other


in_a_loop.register_autograd(
    lambda ctx, gradient: tuple(in_a_loop(gradient, each) for each in ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0], output),
)


@pytest.mark.parametrize("memory", [NO_ROOM, AMPLE])
def test_a_custom_operator_on_a_cpu_is_given_no_sealed_tensor_in_either_pass(memory):
    def inside(_, hidden):
        return in_a_loop(hidden, hidden.cos()).sin() + hidden.sin()

    SEALED.clear()
    same_as_plain(lambda: train(Model(lambda: Block(inside)), steps=4), memory)
    assert set(SEALED) == {False}


def on_another_thread(write):
    thread = threading.Thread(target=write)
    thread.start()
    thread.join()


WRITERS = {
    "in place": lambda shift: lambda: shift.add_(1),
    "through data": lambda shift: lambda: shift.data.add_(1),
    "on another thread": lambda shift: lambda: on_another_thread(lambda: shift.add_(1)),
    "by a pointer": lambda shift: lambda: floats_of(shift).__iadd__(1),
    "by an earlier array": lambda shift: partial(shift.numpy().__iadd__, 1),
    "by earlier dlpack": lambda shift: partial(np.from_dlpack(shift).__iadd__, 1),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_tensor_that_autograd_did_not_save_may_be_overwritten_between_the_passes(writer):
    def job():
        shift = torch.zeros(64, 8 * WIDTH)
        write = WRITERS[writer](shift)
        model = Model(lambda: Block(lambda _, hidden: (hidden + shift).sin()))

        def loss():
            result = model(batch()).square().mean()
            write()
            return result

        return train(model, loss, steps=4)

    assert same_as_plain(job) > 0


@pytest.mark.parametrize("is_taken_early", [False, True])
def test_a_bias_may_be_overwritten_through_numpy_between_the_passes(is_taken_early):
    def job():
        model = Model()
        bias = model.blocks[1].up.bias.detach()
        early = bias.numpy() if is_taken_early else None

        def loss():
            result = model(batch()).square().mean()
            (bias.numpy() if early is None else early).__iadd__(1)
            return result

        return train(model, loss, steps=4)

    assert same_as_plain(job) > 0


def compiled(write):
    return torch.compile(write, backend="aot_eager")


def add_to_data(bias):
    bias.data += 1


def compiled_step(bias):
    optimizer = torch.optim.SGD([bias], 1.0, foreach=True)
    step = compiled(optimizer.step)

    def write():
        bias.grad = torch.ones_like(bias)
        step()

    return write


PARAMETER_WRITERS = {
    "on another thread": lambda bias: partial(on_another_thread, lambda: bias.detach().add_(1)),
    "through data on a thread": lambda bias: partial(on_another_thread, lambda: add_to_data(bias)),
    "compiled": lambda bias: partial(compiled(lambda x: x.detach()[:64].add_(1)), bias),
    "compiled, through data": lambda bias: partial(compiled(lambda x: x.data.add_(1)), bias),
    "by a compiled optimizer": compiled_step,
    "by another process": by_another_process,
}


@pytest.mark.parametrize("writer", PARAMETER_WRITERS)
def test_a_bias_may_be_overwritten_by_code_that_is_not_recorded(writer):
    def job():
        torch.compiler.reset()
        model = Model()
        bias = model.blocks[1].up.bias
        write, address = PARAMETER_WRITERS[writer](bias), bias.data_ptr()

        def loss():
            result = model(batch()).square().mean()
            with torch.no_grad():
                write()
            return result

        return train(model, loss, steps=4), bias.data_ptr() == address

    assert same_as_plain(job) > 0


@pytest.mark.parametrize("written", ["parameter", "buffer"])
def test_a_write_that_nothing_sees_is_warned_of_and_spoils_only_one_pass(written):
    def gradients():
        torch.manual_seed(0)
        shift = torch.zeros(8 * WIDTH)
        model = Model(lambda: Block(lambda _, hidden: (hidden + shift).sin()))
        floats = floats_of(model.blocks[1].up.bias if written == "parameter" else shift)
        found = []
        for _ in range(4):
            loss = model(batch()).square().mean()
            floats += 1
            found.append(torch.autograd.grad(loss, [*model.parameters()]))
        return found

    expected = gradients()
    with pytest.warns(haversack.HaversackWarning) as said, haversack.register(memory=NO_ROOM):
        found = gradients()
    assert sum("shape [128] was overwritten" in str(each.message) for each in said) == 1
    torch.testing.assert_close(found[1:], expected[1:], rtol=0, atol=0)


def test_a_thread_that_trains_or_compiles_runs_as_it_would_without_haversack():
    def job():
        found = []

        def work():
            x = (1 + torch.randn(16, 16) / 8).requires_grad_()
            found.append(torch.autograd.grad(x.cumprod(1).prod(0).sum() + x.det(), x))
            found.append(torch.compile(lambda x: x.sin(), backend="eager", fullgraph=True)(x))
            found.append(train(Model()))

        torch.compiler.reset()
        on_another_thread(work)
        assert len(found) == 3
        return found

    same_as_plain(job)


def test_another_thread_may_draw_from_the_generator_that_dropout_uses():
    """The mask is unknown here, but the gradient must be the one of the mask that was applied."""
    stop = threading.Event()

    def draw():
        while not stop.is_set():
            torch.rand(1)

    scales = nn.ModuleList(nn.PReLU(init=1) for _ in range(8))

    def check_gradients():
        for _ in range(4):
            x = y = torch.ones(1 << 16, requires_grad=True)
            for scale in scales:
                y = nn.functional.dropout(scale(y), 0.1)
            y.sum().backward()
            torch.testing.assert_close(x.grad, y.detach())

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        with pytest.warns(haversack.HaversackWarning), haversack.register(memory=NO_ROOM):
            check_gradients()
    finally:
        stop.set()
        thread.join()


def test_a_kernel_is_replayed_with_the_settings_that_it_had():
    def convolves(block, hidden):
        with torch.backends.mkldnn.flags(enabled=False):
            return block.convolution(hidden.view(4, 32, 8, 8)).view(hidden.shape)

    def make():
        block = Block(convolves)
        block.convolution = nn.Conv2d(32, 32, 3, padding=1)
        return block

    assert same_as_plain(lambda: train(Model(make), steps=1)) > 0.2


def test_a_recurrent_layer_and_a_lazy_one():
    def make():
        block = Block(lambda block, hidden: block.lazy(block.recurrent(hidden)[0]))
        block.recurrent, block.lazy = nn.LSTM(8 * WIDTH, 32), nn.LazyLinear(8 * WIDTH)
        return block

    assert same_as_plain(lambda: train(Model(make))) > 0


@pytest.mark.parametrize("memory", [NO_ROOM, AMPLE])
def test_the_scripts_own_mode_may_end_before_the_pass_does(memory):
    def job():
        model, counts = Model(), []

        def loss():
            with FlopCounterMode(display=False) as counter:
                result = model(batch()).square().mean()
            counts.append(counter.get_total_flops())
            return result

        return train(model, loss), counts

    same_as_plain(job, memory)
    assert torch._C._len_torch_dispatch_stack() == 0


@pytest.mark.parametrize("memory", [NO_ROOM, AMPLE])
def test_a_pass_may_end_under_inference_mode(memory):
    def job():
        model = Model()
        for _ in range(3):
            loss = model(batch()).square().mean()
            with torch.inference_mode():
                loss.backward()
        return [each.grad.clone() for each in model.parameters()]

    same_as_plain(job, memory)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this release has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_model_may_be_traced_while_a_pass_is_open():
    def job():
        model = Model()

        def loss():
            result = model(batch()).square().mean()
            return result + torch.jit.trace(model, batch())(batch()).mean()

        return train(model, loss, steps=2)

    same_as_plain(job, tolerance=1e-6)


def test_a_script_with_no_module_is_limited_from_its_second_step():
    def job():
        weights = [torch.randn(WIDTH, WIDTH, requires_grad=True) for _ in range(12)]
        optimizer = torch.optim.SGD(weights, 0.01)
        for _ in range(4):
            x = batch(512)
            for weight in weights:
                x = (x @ weight).sin().tanh()
            x.square().mean().backward()
            optimizer.step()
        return weights

    assert same_as_plain(job) > 0.2


@pytest.mark.parametrize("memory", [AMPLE, NO_ROOM])
def test_a_kernel_that_refuses_sealed_tensors(memory):
    def job():
        model = Model()

        def loss():
            scores = model(batch()).view(16, 4, WIDTH).log_softmax(2)
            ctc = nn.functional.ctc_loss(scores, torch.arange(1, 13), [16] * 4, [3] * 4)
            return ctc + scores.sin().mean()

        return train(model, loss, steps=4)

    same_as_plain(job, memory)
