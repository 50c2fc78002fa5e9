"""Jobs that offload, on a CPU that stands in for the device: their gradients, and their host."""

import gc
import json
import mmap
import warnings

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.utils.checkpoint import checkpoint

import haversack
from haversack import HaversackWarning
from haversack.cli.main import command
from haversack.pytorch.offload import host
from haversack.pytorch.offload.host_copy import HostCopy
from haversack.pytorch.runtime.cpu_meter import CpuMeter
from haversack.step.limit import Offload
from tests.caches import with_shared_kernels
from tests.marks import long
from tests.pytorch.offload import stand_in

pytestmark = pytest.mark.filterwarnings("error::haversack.HaversackWarning")

CPU, WIDTH, ROWS, LAYERS = torch.device("cpu"), 32, 2048, 12
INPUT = 4 * WIDTH * ROWS
SLOW_WAYS = [pytest.param(way, marks=pytest.mark.slow) for way in ("by block", "whole")]
WAYS = "uncompiled", pytest.param("checkpointed", marks=pytest.mark.slow), *SLOW_WAYS


@pytest.fixture(autouse=True)
def link(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", with_shared_kernels(tmp_path))
    yield stand_in.install(monkeypatch)
    host.use(host.HostPools(Offload(0)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.mix(self.norm(x)).tanh()


class Model(nn.Module):
    def __init__(self, is_checkpointed):
        super().__init__()
        self.first, self.is_checkpointed = nn.Linear(2, WIDTH), is_checkpointed
        self.layers = nn.ModuleList(Block() for _ in range(LAYERS))

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.is_checkpointed else layer(x)
        return x.square().mean()


def plain(loss_of, step):
    loss_of(ROWS).backward()


def uneven(loss_of, step):
    """In turn: a retained graph, a skipped backward pass, accumulation, and smaller batches."""
    if step == 3:
        (loss := loss_of(ROWS)).backward(retain_graph=True)
        loss.backward()
    elif step == 4:
        loss_of(ROWS)
    for rows in {5: [ROWS] * 3, 6: [ROWS - 96], 7: [ROWS - 200, ROWS // 2]}.get(step, [ROWS]):
        loss_of(rows).backward()


def off_the_heap(tensors):
    """A copy that the CPU's meter does not take for the job's memory."""
    values = torch.cat([each.flatten() for each in tensors])
    copy = np.frombuffer(mmap.mmap(-1, values.nbytes), np.float32)
    copy[:] = values.numpy()
    return copy


def train(way, loop=plain, steps=4, backend="aot_eager"):
    """Each step's gradients."""
    torch.compiler.reset()
    gc.collect()
    torch.manual_seed(0)
    model, gradients = Model(way == "checkpointed"), []
    for module in {"by block": model.layers, "whole": [model]}.get(way, ()):
        module.compile(backend=backend)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def loss_of(rows):
        batch = torch.randn(rows, 2)
        if loop is uneven:
            torch._dynamo.maybe_mark_dynamic(batch, 0)
        return model(batch)

    for step in range(steps):
        loop(loss_of, step)
        gradients.append(off_the_heap([each.grad for each in model.parameters()]))
        optimizer.step()
        optimizer.zero_grad()
    return gradients


def limit_of(inputs):
    """Room for so many of the blocks' inputs, whatever else this process holds."""
    with haversack.register(memory="1TB") as registration:
        train("uncompiled", steps=2)
    return registration.step.resident_bytes + int(inputs * INPUT)


def run(limit, way, *arguments, offload="auto", **options):
    """With the warnings that the job got."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", HaversackWarning)
        with haversack.register(memory=limit, offload=offload, chunk=False) as registration:
            gradients = train(way, *arguments, **options)
            gc.collect()
            assert not (own := host.of(CPU)) or own.used_bytes == 0
    texts = [str(each.message) for each in said if each.category is HaversackWarning]
    assert not [text for text in texts if "enforced" in text]
    return registration.step, gradients, texts


def tight(way):
    """A graph for each block has to keep every block's input, and so needs most."""
    return limit_of(11 if way == "by block" else 7.5)


@pytest.mark.parametrize("way", WAYS)
def test_a_job_that_only_fits_with_the_host_does_with_the_same_gradients(way, link):
    limit, expected = tight(way), train(way, steps=6)
    alone, _, said = run(limit, way, offload=False)
    assert (alone.fits, alone.offloaded_bytes, link.copies) == (False, 0, 0)
    assert any("cannot fit" in text for text in said)
    step, gradients, _ = run(limit, way, steps=6)
    assert (step.settled, step.fits) == (True, True)
    assert step.offloaded_bytes >= INPUT
    assert step.planned_bytes == pytest.approx(step.measured_bytes, abs=INPUT / 2)
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)


@pytest.mark.parametrize("way", ["uncompiled", *SLOW_WAYS])
def test_steps_that_differ_keep_their_gradients_and_leak_nothing(way, link):
    with torch._functorch.config.patch(donated_buffer=False):  # Or stock refuses to retain.
        limit, expected = tight(way), train(way, uneven, 10)
    step, gradients, _ = run(limit, way, uneven, 10)
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)
    assert step.offloaded_bytes
    assert link.ended == link.copies
    assert host.of(CPU).pinned_bytes == 0


@pytest.mark.slow
@pytest.mark.parametrize("way", ["by block", long("whole")])
def test_inductor_leaves_a_tensor_alone_while_it_is_in_flight(way):
    def accumulating(loss_of, step):
        for rows in ROWS, ROWS:
            loss_of(rows).backward()

    limit, expected = limit_of(6 if way == "whole" else 9), train("uncompiled", accumulating, 3)
    step, gradients, _ = run(limit, way, accumulating, 3, backend="inductor")
    assert step.offloaded_bytes
    torch.testing.assert_close(gradients, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("way", ["uncompiled", SLOW_WAYS[1]])
def test_auto_offloads_nothing_if_recomputing_is_enough(way, link):
    step, _, _ = run(limit_of(16 if way == "uncompiled" else 22), way)
    assert (step.fits, step.offloaded_bytes, link.slabs) == (True, 0, 0)
    assert step.recomputed_share > 0


@pytest.mark.slow
def test_a_size_lets_it_offload_where_that_is_cheaper_and_is_kept_to():
    limit = limit_of(14)
    alone, both = (run(limit, "whole", offload=each)[0] for each in ("auto", 10 * INPUT))
    assert (alone.fits, both.fits) == (True, True)
    assert 0 == alone.offloaded_bytes < both.offloaded_bytes <= 10 * INPUT
    assert both.recomputed_share < alone.recomputed_share


@pytest.mark.parametrize("way", ["uncompiled", SLOW_WAYS[1]])
def test_a_host_that_fills_up_is_left_alone_with_a_message(way, monkeypatch, link):
    def beside_a_hog(loss_of, step):
        monkeypatch.setattr(host, "_free_on_host", lambda: 1000)
        plain(loss_of, step)

    limit, expected = tight(way), train(way)
    _, gradients, said = run(limit, way, beside_a_hog, offload="100MB")
    assert any("only 1000 B of its memory is free" in text for text in said)
    assert link.slabs == 0
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)


@pytest.mark.slow
def test_a_peak_is_reached_with_the_host_and_the_scripts_hooks_never_see_a_ticket():
    seen, losses = set(), []

    def pack(tensor):
        seen.add(tensor.dtype)
        return tensor.clone()

    def under_hooks(loss_of, step):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            losses.append(loss_of(ROWS))
        losses[-1].backward()

    expected = train("whole")
    with (
        haversack.register(peak=7 * INPUT, chunk=False) as registration,
        pytest.warns(HaversackWarning, match="saved-tensor hooks"),
    ):
        torch.testing.assert_close(train("whole", under_hooks), expected, rtol=0, atol=0)
    [plan] = registration.plans
    assert plan.fits
    assert plan.offloaded_bytes
    assert (seen, host.of(CPU).used_bytes) == ({torch.float32}, 0)


@pytest.fixture
def always_short(monkeypatch):
    """As on a full device, every call that was not foreseen offloads the earlier ones."""
    mark = CpuMeter.mark
    monkeypatch.setattr(CpuMeter, "mark", lambda meter: [mark(meter), 1 << 50][1])


def in_a_first_step(job, link):
    """Returns the copies that were made, if the gradients are those of the plain job."""
    torch.manual_seed(0)
    expected = job()
    torch.compiler.reset()
    torch.manual_seed(0)
    with haversack.register(memory="1TB", on_error="raise"):
        torch.testing.assert_close(job(), expected, rtol=0, atol=0)
    return link.copies


def layer():
    """Every plan saves its dropout's mask."""
    drop = nn.functional.dropout
    return torch.compile(lambda x, weight: drop(x @ weight).tanh() * 2, backend="aot_eager")


def test_weights_stay_that_are_views_of_a_flat_parameter(link, always_short):
    def job():
        run, x = layer(), torch.randn(ROWS, WIDTH)
        flats = [nn.Parameter(torch.randn(WIDTH**2 + 1) / 6) for _ in range(4)]
        gathered = [flat.detach().clone() for flat in flats]
        for flat in flats:
            x = run(x, flat[1:].view(WIDTH, WIDTH))
            flat.data.zero_()  # As when FSDP frees it.
        for flat, values in zip(flats, gathered, strict=True):
            flat.data.copy_(values)
        x.sum().backward()
        return [flat.grad for flat in flats]

    assert in_a_first_step(job, link)


def test_a_slice_does_not_take_along_what_it_is_cut_from(link, always_short):
    def job():
        run, weight = layer(), nn.Parameter(torch.randn(WIDTH, WIDTH))
        data, features = torch.randn(50 * ROWS, WIDTH), torch.randn(50 * ROWS, WIDTH) @ weight
        parts = (each[n * ROWS : (n + 1) * ROWS] for each in (data, features) for n in range(3))
        sum(run(part, weight).sum() for part in parts).backward()
        return weight.grad

    assert in_a_first_step(job, link)
    assert host.of(CPU).take_peak() <= 12 * INPUT


def test_a_call_without_a_backward_pass_may_have_its_weight_changed(link, always_short):
    def job():
        run, x = layer(), torch.randn(ROWS, WIDTH, requires_grad=True) * 1
        teacher, student = (nn.Parameter(torch.randn(WIDTH, WIDTH)) for _ in "ab")
        target = run(x, teacher)
        teacher.detach().mul_(0.5)
        (run(run(x, student), student) - target.detach()).square().sum().backward()
        return student.grad

    assert in_a_first_step(job, link)


def test_a_block_whose_input_needs_no_gradient_gets_none(link, always_short):
    class Paired(Block):
        def forward(self, pair):
            return (super().forward(pair[0]),)

    def job():
        model = nn.Sequential(*(Paired() for _ in range(LAYERS)))
        model((torch.randn(ROWS, WIDTH),))[0].sum().backward()
        return [each.grad for each in model.parameters()]

    torch.manual_seed(0)
    expected = job()
    torch.manual_seed(0)
    with warnings.catch_warnings(), haversack.register(memory=1 << 20):
        warnings.simplefilter("ignore", HaversackWarning)
        torch.testing.assert_close(job(), expected, rtol=0, atol=0)
    assert link.copies


def test_an_outer_registration_has_its_own_host_again():
    with haversack.register(memory="auto", offload="1GB"):
        outer = host.of(CPU)
        with haversack.register(memory="auto", offload=False):
            assert host.of(CPU) is None
        assert host.of(CPU) is outer


@pytest.mark.parametrize("way", ["uncompiled", "by block"])
def test_an_offloaded_input_that_is_changed_in_place_is_refused_as_without_haversack(way):
    def changing(loss_of, step):
        seen = []

        def note(module, args):
            seen.extend(args[:1] * isinstance(module, Block))

        with (
            nn.modules.module.register_module_forward_pre_hook(note)
            if step == 3
            else warnings.catch_warnings()
        ):
            loss = loss_of(ROWS)
        for tensor in seen[:1]:
            tensor.detach().zero_()
        loss.backward()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        run(tight(way), way, changing)


def test_tensors_of_any_sizes_share_the_pinned_memory(link):
    own, draw = host.HostPool(link, 1 << 20, True), torch.Generator().manual_seed(0)
    host_copies = []
    for _ in range(300):
        size = int(torch.randint(1, 150_000, (), generator=draw))
        while own.used_bytes + size > own.room.limit_bytes:
            host_copy, data = host_copies.pop(size % len(host_copies))
            assert torch.equal(host_copy.take(), data)
            del host_copy
        data = torch.randint(256, (size,), dtype=torch.uint8, generator=draw)
        host_copies.append((HostCopy.send(own, data.clone()), data))
        host_copies[-1][0].release()
    assert own.pinned_bytes <= 1 << 20
    with pytest.warns(HaversackWarning, match="this rank may take 1.0 MiB"):
        assert HostCopy.send(own, torch.zeros(1 << 20, dtype=torch.uint8)) is None
    host_copies.clear()
    assert own.used_bytes == 0


def test_each_rank_gets_its_share_of_the_free_memory(monkeypatch):
    monkeypatch.setattr(host, "_free_on_host", lambda: 64 << 30)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    host.use(host.HostPools(Offload.parse("auto")))
    assert host.of(CPU).room.limit_bytes == pytest.approx(6 << 30, rel=0.02)
    host.use(host.HostPools(Offload.parse("10GiB")))
    with pytest.warns(HaversackWarning, match="share of the free host memory is 8.0 GiB"):
        host.of(CPU)


def test_a_real_cpu_has_nothing_to_offload_to(monkeypatch):
    monkeypatch.undo()
    step, _, said = run(tight("uncompiled"), "uncompiled", offload="1GB")
    assert (step.fits, step.offloaded_bytes) == (False, 0)
    assert any("cannot fit" in text for text in said)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"memory": "auto", "offload": True}, TypeError, 'offload takes "auto", a size'),
        ({"memory": "auto", "offload": "50%"}, ValueError, 'offload takes "auto", a size'),
        ({"memory": "auto", "offload": 64}, ValueError, "add a unit"),
        ({"budget": 0.3, "offload": "1GB"}, ValueError, "needs a limit on the device"),
    ],
)
def test_a_bad_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        haversack.register(**arguments)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["uncompiled", SLOW_WAYS[1]])
def test_a_recording_shows_what_each_limit_offloads(way, tmp_path):
    limit, folder = tight(way), tmp_path / "graphs"
    with warnings.catch_warnings(), haversack.register(memory=limit, record=folder, chunk=False):
        warnings.simplefilter("ignore", HaversackWarning)  # On a CPU, the first step cannot tell.
        train(way)
    points = json.loads(CliRunner().invoke(command, ["curve", str(folder), "--json"]).output)[
        "points"
    ]
    assert points[0]["offloaded_bytes"] > points[-1]["offloaded_bytes"] == 0
    assert "Offloaded" in CliRunner().invoke(command, ["curve", str(folder)]).output
    files = [folder, *folder.glob("graph-*.json")]
    said = ["to the host" in CliRunner().invoke(command, ["solve", str(f)]).output for f in files]
    assert (said[0], any(said[1:])) == (True, way == "whole")
