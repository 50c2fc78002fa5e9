"""Scripts that change something between the passes of their last step, in which memory runs short.

Whatever Haversack computes again has to see the state of the forward pass all the same.
"""

import ctypes
import gc
import os
import threading
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn

import haversack

ROWS, WIDTH, LAYERS = 4096, 32, 6
SAVED_BYTES = LAYERS * ROWS * 10 * WIDTH * 4
LAST_STEP = 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        up, down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.inner = nn.Sequential(nn.LayerNorm(WIDTH), up, nn.GELU(), down)

    def forward(self, x):
        return x + self.inner(x)


class Script:
    """Its graph only adds `shift`, so PyTorch's backward pass never reads that."""

    backend = "aot_eager"
    room = 1.25
    """Its limit leaves this multiple of what PyTorch saves."""

    def __init__(self):
        gc.collect()
        torch.compiler.reset()
        torch.manual_seed(0)
        self.model = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.shift = torch.randn(WIDTH)
        self.kept = []
        self.set_up()
        self.compiled = self.graph
        if self.backend:
            self.compiled = torch.compile(self.graph, backend=self.backend, fullgraph=True)

    def set_up(self):
        pass

    def graph(self, x):
        return self.model(x + self.shift).square().mean()

    def forward(self, x):
        return self.compiled(x)

    def before_shortage(self):
        pass

    def shortage(self):
        torch.empty(SAVED_BYTES * 2 // 3, dtype=torch.uint8)

    def after_shortage(self):
        pass

    def backward(self, loss):
        loss.backward()

    def last_gradient(self, memory=None):
        """That of the batch, which has passed through every layer."""
        optimizer = torch.optim.SGD(self.model.parameters(), 0.0)
        options = {"memory": memory, "chunk": False, "effort": 10**7}
        with haversack.register(**options) if memory else nullcontext():
            for self.step in range(LAST_STEP + 1):
                x = torch.randn(ROWS, WIDTH, requires_grad=True)
                loss = self.forward(x)
                if self.step == LAST_STEP:
                    self.before_shortage()
                    self.shortage()
                    self.after_shortage()
                self.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
        return x.grad


class NeedsLeanerPlan(Script):
    def shortage(self):
        self.kept.append(torch.empty(SAVED_BYTES * 3 // 5, dtype=torch.uint8))


class HasLargeShift(Script):
    room = 1.45

    def set_up(self):
        self.shift = torch.randn(3, ROWS, WIDTH)

    def graph(self, x):
        return self.model(x + self.shift.sum(0)).square().mean()


# Writes.


def zero_by_pointer(tensor):
    ctypes.memset(tensor.data_ptr(), 0, tensor.nbytes)


def add_ones_by_all_reduce(tensor):
    """The other rank is a thread."""
    store = dist.HashStore()
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]

    def run(rank, own):
        group = dist.ProcessGroup(store, rank, 2)
        gloo = dist.ProcessGroup.BackendType.GLOO
        backend = dist.ProcessGroupGloo(store, rank, 2, options)
        group._register_backend(torch.device("cpu"), gloo, backend)
        group._set_default_backend(gloo)
        dist.all_reduce(own, group=group)

    other = threading.Thread(target=run, args=(1, torch.ones_like(tensor)))
    other.start()
    run(0, tensor)
    other.join()


class AllReducesParameter(Script):
    def before_shortage(self):
        add_ones_by_all_reduce(self.model[0].inner[0].bias.data)


class AllReducesBuffer(HasLargeShift):
    def after_shortage(self):
        add_ones_by_all_reduce(self.shift)


class WritesParameterInHook(Script):
    def backward(self, loss):
        def write(_gradient):
            self.model[0].inner[1].bias.data.add_(1)

        if self.step == LAST_STEP:
            loss.register_hook(write)
        (2 * loss).backward()


class ExtensionWritesBuffer(Script):
    def before_shortage(self):
        zero_by_pointer(self.shift)


class ProcessWritesBuffer(Script):
    def set_up(self):
        self.shift.share_memory_()

    def before_shortage(self):
        address = self.shift.data_ptr()
        if (child := os.fork()) == 0:
            ctypes.memset(address, 0, 4 * WIDTH)
            os._exit(0)
        os.waitpid(child, 0)


class ExtensionOptimizer(torch.optim.Optimizer):
    def step(self):
        for each in self.param_groups[0]["params"]:
            zero_by_pointer(each)


class ExtensionStepsParameter(Script):
    def set_up(self):
        self.shift = nn.Parameter(self.shift)

    def before_shortage(self):
        ExtensionOptimizer([self.shift], {}).step()


class UpdatesRunningMean(Script):
    """The statistics are too large to be copied at each call."""

    def set_up(self):
        self.norm = nn.BatchNorm1d(ROWS * WIDTH // 4, affine=False)

    def graph(self, x):
        shift = self.norm.running_mean.view(-1, WIDTH).repeat(4, 1)
        return self.model(x - shift).square().mean()

    def before_shortage(self):
        self.norm(torch.randn(2, ROWS * WIDTH // 4) + 3)


class CompiledActivationWorksInPlace(HasLargeShift):
    def after_shortage(self):
        activation = nn.Sequential(nn.LeakyReLU(0.1, inplace=True))
        torch.compile(activation, backend="aot_eager")(self.shift)


class WritesStaticTensor(Script):
    def set_up(self):
        torch._dynamo.mark_static_address(self.shift, guard=True)

    def before_shortage(self):
        self.shift.add_(1)


class CompiledOptimizerSteps(Script):
    def set_up(self):
        self.shift = nn.Parameter(self.shift)
        self.shift.grad = torch.ones(WIDTH)
        self.optimizer = torch.optim.Adam([self.shift], 1.0)
        self.before_shortage = torch.compile(self.optimizer.step, backend="aot_eager")
        self.before_shortage()


# Parameters that leave and come back.


class SwapsParametersOut(Script):
    def after_shortage(self):
        self.away = {each: each.data for each in self.model.parameters()}
        for each in self.away:
            each.data = torch.empty(0)
        self.kept.append(self.other(torch.ones(2, requires_grad=True)))
        for each, data in self.away.items():
            each.data = data

    def set_up(self):
        self.other = torch.compile(torch.sin, backend="aot_eager")


class GathersParametersAgain(Script):
    """Does what FSDP does: it frees their storages, and refills them by a collective or a copy."""

    def before_shortage(self):
        self.shards = {each: each.detach().clone() for each in self.model.parameters()}
        for each in self.shards:
            each.untyped_storage().resize_(0)

    def after_shortage(self):
        for each, shard in self.shards.items():
            each.untyped_storage().resize_(shard.nbytes)
            each.data.fill_(torch.nan)
            each.data.copy_(shard)


class GathersFlatParameterAgain(Script):
    """As under FSDP1, the graph gets a view, and the storage must stay empty until it is filled."""

    room = 1.45

    def set_up(self):
        self.flat = nn.Parameter(torch.randn(5 * ROWS * WIDTH))
        self.storage = self.flat.untyped_storage()

    def graph(self, x, view):
        return self.model(x + view).square().mean()

    def forward(self, x):
        self.flat.grad = None
        return self.compiled(x, self.flat[: x.numel()].view_as(x))

    def before_shortage(self):
        self.shard = self.flat.detach().clone()
        self.storage.resize_(0)

    def after_shortage(self):
        assert self.storage.nbytes() == 0
        self.storage.resize_(self.shard.nbytes)
        self.flat.data.fill_(torch.nan)
        self.flat.data.copy_(self.shard)


class RunsShortWhileGathering(GathersFlatParameterAgain):
    def shortage(self):
        pass

    def after_shortage(self):
        self.storage.resize_(self.shard.nbytes)
        self.flat.data.fill_(torch.nan)
        Script.shortage(self)
        self.flat.data.copy_(self.shard)


# Settings that hold only during the forward pass.

SCALE = {"now": 1.0}


@torch.compiler.allow_in_graph
def scaled(x):
    return x * SCALE["now"]


class SwitchesAnOpaqueFunction(NeedsLeanerPlan):
    def graph(self, x):
        return self.model(scaled(x)).square().mean()

    def forward(self, x):
        SCALE["now"] = 2.0
        loss = self.compiled(x)
        SCALE["now"] = 1.0
        return loss


class PatchesInductor(NeedsLeanerPlan):
    backend = "inductor"

    def graph(self, x):
        return self.model(x + torch.randn_like(x)).square().mean()

    def forward(self, x):
        with torch._inductor.config.patch(fallback_random=True):
            return self.compiled(x)


# Inputs that are hard to copy.


class TakesJaggedInput(Script):
    def graph(self, x):
        return self.model(x)

    def forward(self, x):
        jagged = torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 100, ROWS]))
        return self.compiled(jagged).values().square().mean()


class TakesConjugate(Script):
    def set_up(self):
        self.shift = torch.randn(WIDTH, dtype=torch.cfloat).conj()

    def graph(self, x):
        return self.model(x + self.shift.imag + (2 * self.shift).imag).square().mean()


class StridesOverSlice(Script):
    def set_up(self):
        self.shift = torch.randn(4 * WIDTH)[1 : 2 * WIDTH + 1]

    def graph(self, x):
        return self.model(x + self.shift.as_strided([WIDTH], [1], 1)).square().mean()
