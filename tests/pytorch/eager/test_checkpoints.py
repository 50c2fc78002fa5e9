"""What becomes of the script's checkpoints, and of uncompiled code beside compiled graphs."""

import functools

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import haversack
from tests.pytorch.eager.loops import (
    AMPLE,
    NO_ROOM,
    WIDTH,
    Block,
    Model,
    batch,
    outcome,
    same_as_plain,
    train,
)
from tests.pytorch.metered import run

SMALL = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, "vocab_size": 20}


def runs_of_last_step(wrap, memory, make=Block, **settings):
    """How often a block's first layer ran, with gradients that are those of the plain script."""
    counts = []

    def job():
        model = Model(make)
        for block in model.blocks:
            block.up.register_forward_hook(lambda *_: counts.append(1))

        def loss():
            counts.clear()
            x = model.stem(batch())
            for block in model.blocks:
                x = wrap(block, x)
            return x.square().mean()

        return train(model, loss, steps=5)

    same_as_plain(job, memory, **settings)
    return len(counts) // 3


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize(
    ("memory", "keeps", "runs"), [(AMPLE, False, 1), (NO_ROOM, False, 1), (AMPLE, True, 2)]
)
def test_the_scripts_checkpoints_are_undone_unless_they_are_to_stay(
    is_reentrant, memory, keeps, runs
):
    wrap = functools.partial(checkpoint, use_reentrant=is_reentrant)
    assert runs_of_last_step(wrap, memory, keep_checkpoints=keeps) == runs


def test_so_are_those_inside_a_block():
    class Checkpointing(Block):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    assert runs_of_last_step(lambda block, x: block(x), AMPLE, Checkpointing) == 1


def test_a_keyword_that_is_changed_later_is_no_error_as_in_pytorchs_own():
    def wrap(block, x):
        result = checkpoint(
            lambda x, unused: block(x), x, unused=(extra := batch()), use_reentrant=False
        )
        extra.zero_()
        return result

    assert runs_of_last_step(wrap, NO_ROOM) == 1


def test_a_selective_checkpoint_stays():
    policy = functools.partial(
        create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_RECOMPUTE
    )
    wrap = functools.partial(checkpoint, use_reentrant=False, context_fn=policy)
    assert runs_of_last_step(wrap, AMPLE) == 2


def test_one_whose_batch_norm_moves_twice_stays():
    def make():
        block = Block(lambda block, hidden: block.norm(hidden))
        block.norm = nn.BatchNorm1d(8 * WIDTH)
        return block

    assert runs_of_last_step(functools.partial(checkpoint, use_reentrant=False), AMPLE, make) == 2


def test_one_with_a_generator_of_its_own_stays():
    """PyTorch does not put that generator back, so undoing it would change the gradients."""

    def make():
        own = torch.Generator().manual_seed(1)
        return Block(lambda _, hidden: hidden * torch.rand(hidden.shape, generator=own))

    assert runs_of_last_step(functools.partial(checkpoint, use_reentrant=False), AMPLE, make) == 2


def test_a_reentrant_ones_own_backward_pass_rounds_as_it_does_without_haversack():
    def make():
        return Block(lambda _, hidden: hidden * (1 - hidden.sigmoid() / 64).cumprod(1))

    reentrant = functools.partial(checkpoint, use_reentrant=True)
    assert runs_of_last_step(reentrant, NO_ROOM, make, keep_checkpoints=True) == 2


def test_a_reentrant_one_whose_parameters_are_used_twice_stays():
    def twice(block, x):
        with torch.autocast("cpu"):
            once = checkpoint(block, x, use_reentrant=True)
            return checkpoint(block, once, use_reentrant=True)

    assert runs_of_last_step(twice, AMPLE) == 4


@pytest.mark.parametrize("first_step", [0, 2])
def test_what_a_reentrant_one_keeps_gets_no_gradient(first_step):
    def job():
        kept, steps = [], []

        def keeps(_, hidden):
            if len(steps) > first_step and not torch._C._current_graph_task_id() >= 0:
                kept.append(hidden.square().mean())
            return hidden

        model = Model(lambda: Block(keeps))

        def loss():
            kept.clear()
            steps.append(None)
            x = model.stem(batch())
            for block in model.blocks:
                x = checkpoint(block, x, use_reentrant=True)
            return x.square().mean() + sum(kept)

        return train(model, loss, steps=4)

    same_as_plain(job, AMPLE)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_reentrant_one_with_no_gradient_to_its_input_still_gives_its_weights_none():
    def job():
        model = Model()
        return train(
            model,
            lambda: model(checkpoint(model.blocks[0].forward, batch(), use_reentrant=True)).sum(),
        )

    same_as_plain(job, AMPLE)


@pytest.mark.parametrize("memory", [AMPLE, NO_ROOM])
def test_a_checkpoint_around_a_graph_stays(memory, caplog):
    def job():
        model = Model()
        blocks = [torch.compile(block, backend="aot_eager") for block in model.blocks]

        def loss():
            x = model.stem(batch())
            for block in blocks:
                x = checkpoint(block, x, use_reentrant=False)
            return x.square().mean()

        torch.compiler.reset()
        return train(model, loss)

    same_as_plain(job, memory)
    assert "stays, because it runs a collective, a compiled graph" in caplog.text


@pytest.mark.parametrize(
    ("tag", "keeps", "recomputes"),
    [
        ("PREFER_RECOMPUTE", False, False),
        ("PREFER_RECOMPUTE", True, True),
        ("MUST_RECOMPUTE", False, True),
    ],
)
def test_checkpoints_inside_a_graph(tag, keeps, recomputes):
    policy = functools.partial(
        create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy[tag]
    )

    def job():
        model = Model()

        @torch.compile(backend="aot_eager", fullgraph=True)
        def loss(x):
            for block in model.blocks:
                x = checkpoint(block, x, use_reentrant=False, context_fn=policy)
            return x.square().mean()

        torch.compiler.reset()
        return train(model, lambda: loss(batch()))

    assert (same_as_plain(job, AMPLE, 1e-6, keep_checkpoints=keeps) > 0.2) == recomputes


def test_compiled_and_uncompiled_blocks_mix():
    def job():
        torch.compiler.reset()
        model = Model(depth=4)
        for block in model.blocks[::2]:
            block.compile(backend="aot_eager")
        return train(model)

    assert same_as_plain(job, tolerance=1e-6) > 0.2


@pytest.mark.slow
def test_dynamo_compiles_a_model_once_as_without_haversack():
    config = transformers.LlamaConfig(num_hidden_layers=3, use_cache=False, **SMALL)

    def job():
        model, tokens = transformers.LlamaForCausalLM(config), torch.randint(20, (2, 8))
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        with torch._dynamo.config.patch(error_on_recompile=True):
            train(model, lambda: compiled(tokens, labels=tokens).loss, steps=1)
            train(model, lambda: compiled(tokens, labels=tokens).loss, steps=1)

    assert outcome(job, AMPLE)[1].recomputed_share == 0


def test_closing_gives_pytorch_its_own_calls_back():
    call, model = nn.Module.__call__, Model()
    before = [dict(vars(module)) for module in model.modules()]
    outcome(lambda: train(model), AMPLE)
    assert nn.Module.__call__ is call
    assert [vars(module) for module in model.modules()] == before


@pytest.mark.slow
def test_a_checkpointed_model_is_compiled_whole_and_once_though_hooks_pile_up(monkeypatch):
    stock = torch.compile
    monkeypatch.setattr(torch, "compile", functools.partial(stock, backend="aot_eager"))
    config = transformers.LlamaConfig(num_hidden_layers=2, use_cache=False, **SMALL)
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(20, (2, 8))

    def loss():
        model.gradient_checkpointing_enable()  # As TRL's trainers do in every step.
        return model(tokens, labels=tokens).loss

    with haversack.register(memory=AMPLE, compile=True) as registration:
        train(model, loss, steps=3)
    assert len(registration.graphs) == 1


def test_a_model_that_cannot_be_compiled_goes_on_uncompiled(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("no compiler here")

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", fail)
    expected = outcome(lambda: train(Model()))[0][0]
    torch.manual_seed(0)
    with (
        haversack.register(memory=AMPLE, compile=True) as registration,
        pytest.warns(haversack.HaversackWarning, match="goes on uncompiled.*no compiler here"),
    ):
        torch.testing.assert_close(train(Model()), expected)
    assert registration.step.settled


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "kept"), [("plain", 0), ("checkpointed", 2)])
def test_ranks_never_disagree_on_repeating_a_collective(tmp_path, kind, kept):
    job = run(tmp_path, "eager/two_ranks.py", kind, ranks=2)
    assert job.log.count("the checkpoint around Checkpointed stays") == kept
    assert [plain == planned for plain, planned in (s["numbers"] for s in job.steps)] == [True] * 2
