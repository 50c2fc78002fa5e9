"""What the user of `haversack run` sees at the end, on each rank, and beside a progress bar."""

import fcntl
import os
import pty
import re
import struct
import sys
import termios

import pytest

from haversack.log import say
from tests.cli.command import execute, haversack

TRAIN = """
import logging, os, signal, sys, torch, tqdm

logging.getLogger("haversack").setLevel(sys.argv[1])
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell ignores it.
model = torch.nn.Linear(64, 64)
optimizer = torch.optim.SGD(model.parameters())
for step in tqdm.trange(6, mininterval=0):
    model(torch.ones(4 + int(os.environ.get("RANK", 0)), 64)).sum().backward()
    optimizer.step()
    if step == 3 and "interrupt" in sys.argv:
        os.kill(os.getpid(), signal.SIGINT)
"""


@pytest.mark.slow
def test_ctrl_c_ends_with_the_summary_even_if_the_log_is_silenced(write):
    done = haversack("run", "--memory=1GiB", write(TRAIN, "train.py"), "ERROR", "interrupt")
    before, _, after = done.stderr.partition("KeyboardInterrupt\n")
    assert "haversack: " not in before
    lines = [line for line in after.splitlines() if "haversack: " in line]
    assert lines[0].startswith("haversack: interrupted after 4 steps: peak")
    assert len(lines) == 3


@pytest.mark.slow
def test_each_rank_sums_up_on_lines_of_its_own(write):
    launch = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"
    flags = (
        "--local-addr=127.0.0.1",
        "-m",
        "haversack",
        "run",
        "--memory=1GiB",
        "--keep-checkpoints",
    )
    done = execute(*launch, *flags, write(TRAIN, "train.py"), "INFO")
    assert done.returncode == 0, done.stderr
    for rank in (0, 1):
        line = rf"haversack: rank {rank}: finished 6 steps: peak .* batch of \[{4 + rank}, 64\]"
        assert len(re.findall(line, done.stderr)) == 1
    assert done.stderr.count("haversack: ") == done.stderr.count("haversack: rank ") == 8


def test_a_line_and_a_warning_do_not_run_into_tqdms_bar():
    code = (
        "import tqdm; from haversack import errors, log\n"
        "for _ in tqdm.trange(1): log.log('one'); errors.warn('two')"
    )
    lines = execute(sys.executable, "-c", code).stderr.splitlines()
    assert "haversack: one" in lines
    assert any(re.match(r"\S+ HaversackWarning: two", line) for line in lines)
    assert "100%" in lines[-1]


def test_on_a_terminal_a_line_leaves_one_that_is_open(monkeypatch):
    reader, writer = pty.openpty()
    with os.fdopen(reader, "rb", 0) as screen, os.fdopen(writer, "w") as terminal:
        fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", 24, 40, 0, 0))
        monkeypatch.setattr(sys, "stderr", terminal)
        terminal.write("50%")
        say("one")
        seen = b""
        while not seen.endswith(b"\n"):
            seen += screen.read(1000)
        assert seen == b"50%" + b" " * 40 + b"\rhaversack: one\r\n"
