"""Starts a Haversack server on a free port, runs two jobs through it, and stops the server.

The first is plain.py, unchanged, within a limit on all its memory. The second is train.py, which
compares a budget with a peak. Arguments are passed on to train.py.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

SERVER = [sys.executable, "-m", "haversack_server", "--log-format", "json"]
FREE_PORTS = ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"]


def wait_until_ready(log: IO[str]) -> str:
    """Read the server's log until it gives its address."""
    lines = []
    for line in log:
        if line.startswith("{") and (record := json.loads(line)).get("event") == "ready":
            return str(record["listen"])
        lines.append(line)
    sys.exit(f"The server did not start:\n{''.join(lines)}")


@contextmanager
def running_server() -> Iterator[str]:
    server = subprocess.Popen([*SERVER, *FREE_PORTS], stderr=subprocess.PIPE, text=True)
    assert server.stderr is not None
    try:
        target = wait_until_ready(server.stderr)
        # A full pipe would block the server.
        threading.Thread(target=server.stderr.read, daemon=True).start()
        yield target
    finally:
        server.terminate()
        server.wait()


def main() -> int:
    print("Starting a server (the first start compiles the solver)", flush=True)
    with running_server() as target:
        print(f"The server is ready on {target}\n", flush=True)
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Silences PyTorch's profiler.
        limited = ["haversack", "run", "--memory", "48MiB", "--target", target]
        print(*limited, "plain.py", flush=True)
        subprocess.check_call(
            [sys.executable, "-m", *limited, Path(__file__).with_name("plain.py")]
        )
        job = Path(__file__).with_name("train.py")
        print("\nThe same model's graph alone, under a budget and under a peak", flush=True)
        return subprocess.call([sys.executable, job, "--target", target, *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
