"""Jobs that score rows with a wide head, whole or cut by hand. See memory_job.py."""

import ctypes
import json
import sys

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

BATCH, LENGTH, WIDTH, WORDS, CHUNKS = 8, 256, 48, 4000, 16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, tokens):
        x = self.table(tokens).cumsum(1) / 8
        return (x + self.down(self.up(x).tanh())).flatten(0, 1)


def by_rows(function, *rows):
    if not BY_HAND:
        return function(*rows)
    parts = zip(*(each.chunk(CHUNKS) for each in rows), strict=True)
    return torch.cat([checkpoint(function, *part, use_reentrant=False) for part in parts])


def logps(model, tokens):
    def picked(states, labels):
        return model.head(states).log_softmax(-1).gather(-1, labels[:, None])[:, 0]

    return by_rows(picked, model(tokens), tokens.roll(-1, 1).flatten()).view_as(tokens)


def compiled(function):
    """A hand-cut job runs as it is written, as such jobs do."""
    return function if BY_HAND else torch.compile(function, backend=BACKEND)


def train(model, loss_of, steps=4):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for step in range(steps):
        (loss := loss_of(torch.randint(WORDS, (BATCH, LENGTH)), step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def dpo():
    """The reference is frozen, and scores the pairs while the policy's graph waits."""
    policy, reference = Model(), Model().requires_grad_(False)
    score = compiled(lambda model, tokens: logps(model, tokens).sum(-1))

    def loss_of(tokens, _):
        chosen, rejected = (score(policy, tokens) - score(reference, tokens)).chunk(2)
        return -F.logsigmoid(0.01 * (chosen - rejected)).mean()

    return train(policy, loss_of)


def grpo():
    model = Model()
    score = compiled(lambda tokens: logps(model, tokens))

    @compiled
    def clipped(tokens, old):
        ratio, advantage = (logps(model, tokens) - old).exp(), tokens[:, :1] % 3 - 0.8
        return -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()

    def loss_of(tokens, _):
        with torch.no_grad():
            old = score(tokens) + 0.1
        return clipped(tokens, old)

    return train(model, loss_of)


def contrastive():
    model = Model()

    @compiled
    def symmetric(tokens):
        images, texts = (F.normalize(model(each)) for each in (tokens, tokens.roll(1, 1)))
        labels = torch.arange(len(images))
        if not BY_HAND:
            logits = 10 * images @ texts.T
            return F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)

        def half(rows, others):
            def losses(part, own):
                return F.cross_entropy(10 * part @ others.T, own, reduction="none")

            return by_rows(losses, rows, labels).mean()

        return half(images, texts) + half(texts, images)

    return train(model, lambda tokens, _: symmetric(tokens))


def distillation():
    student, teacher = Model(), Model().requires_grad_(False)

    @compiled
    def loss_of(tokens):
        def losses(states, known, labels):
            logits, target = student.head(states), (teacher.head(known) / 2).log_softmax(-1)
            soft = F.kl_div((logits / 2).log_softmax(-1), target, log_target=True, reduction="none")
            return soft.sum(-1) + F.cross_entropy(logits, labels, reduction="none")

        return by_rows(losses, student(tokens), teacher(tokens), tokens.flatten()).mean()

    return train(student, lambda tokens, _: loss_of(tokens))


def evaluation():
    """Before the first step and between later ones, on batches that grow."""
    model = Model()
    mean = compiled(lambda tokens: -logps(model, tokens).mean())

    def loss_of(tokens, step):
        with torch.inference_mode() if step % 2 else torch.no_grad():
            score = mean(torch.cat([tokens] * (1 + step // 2))).item()
        return mean(tokens) + score

    return train(model, loss_of, 5)


if __name__ == "__main__":
    BACKEND, take_peak = sys.argv[2], ctypes.CDLL(None).meter_take_peak
    BY_HAND, take_peak.restype = BACKEND == "by_hand", ctypes.c_long
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for number in globals()[sys.argv[1]]():
        print(json.dumps({"rank": 0, "peak": take_peak(), "number": number}), flush=True)
