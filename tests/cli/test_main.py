"""What all commands share: help, extras, progress and Ctrl-C."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.cli.command import HAVERSACK, complaint, execute, haversack, printed, rows, without


def test_help_lists_the_commands_and_loads_nothing_heavy():
    done = execute(sys.executable, "-X", "importtime", "-m", "haversack")
    assert {"run", "solve", "curve", "status"} <= {row[0] for row in rows(done.stdout) if row}
    loaded = {row[-1].partition(".")[0] for row in rows(done.stderr)}
    assert "click" in loaded
    assert not loaded & {"torch", "numba", "matplotlib", "rich"}


@pytest.mark.parametrize("command", ["run", "solve", "curve", "status"])
def test_every_flag_is_documented(command, pytestconfig):
    page = (pytestconfig.rootpath / "docs/cli.md").read_text()
    options = printed(command, "--help").partition("Options:")[2]
    flags = {line.split()[0] for line in options.splitlines() if line.startswith("  --")}
    assert "--target" in flags
    assert not [flag for flag in flags if f"`{flag}" not in page]


def test_a_mistyped_command_is_one_line():
    assert "slove" in complaint(haversack("slove"), 2)


def test_a_missing_extra_is_one_line(items, tmp_path):
    assert "'plot' extra" in complaint(without("matplotlib", "curve", items, "--plot", "c.png"))
    assert "'torch' extra" in complaint(without("torch", "run", items))


def test_a_picture_is_checked_before_the_work(items, tmp_path):
    assert ".png" in complaint(haversack("curve", items, "--plot", "curve.bmp"), 2)
    assert "no folder" in complaint(haversack("curve", items, "--plot", tmp_path / "a/c.png"), 2)


@pytest.mark.usefixtures("ctrl_c")
def test_long_work_shows_progress_on_a_terminal_and_stops_on_ctrl_c(write, server, remote):
    sizes = np.random.default_rng(0).integers(2**50, 2**51, 80).tolist()
    file = write(json.dumps({"memory": sizes, "runtime": sizes}), "hard.json")
    screen, terminal = pty.openpty()
    command = [*HAVERSACK, "solve", file, "--budget=50%", f"--effort={10**12}", remote]
    with subprocess.Popen(command, stderr=terminal, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(terminal)
        shown = b""
        try:
            while b"Solving" not in shown:
                shown += os.read(screen, 4096)
            server.await_metric("haversack_solves_running", 1, lane="main")
        finally:
            process.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):  # How Linux says that the terminal was closed.
            while more := os.read(screen, 4096):
                shown += more
    os.close(screen)
    assert process.returncode == 130
    assert b"Traceback" not in shown
    server.await_metric("haversack_solves_running", 0, lane="main")
