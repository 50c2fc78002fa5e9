"""A script that is process 1 of its own PID namespace, as in a container."""

import shutil
import subprocess
import sys

import pytest

AS_PROCESS_1 = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]
SCRIPT = """
import os, sys
from haversack.remote.courier import Courier
from haversack.remote.errands import OnSigterm

assert os.getpid() == 1
courier = Courier(sys.argv[1], tls=False, token=None)
assert courier.send(OnSigterm(None)).wait(60)

for wait in (
    os.wait,
    lambda: os.wait3(options=0),
    lambda: os.wait4(-1, 0),
    lambda: os.waitpid(-1, 0),
    lambda: os.waitid(os.P_ALL, 0, os.WEXITED),
):
    started = {os.posix_spawnp("true", ["true"], os.environ) for _ in range(2)}
    ended = set()
    try:
        while True:
            ended.add(wait()[0])
    except ChildProcessError:
        print(ended == started)
"""


def test_it_may_wait_until_no_child_is_left(dead_target):
    if not shutil.which("unshare") or subprocess.run([*AS_PROCESS_1, "true"]).returncode:
        pytest.skip("this system allows no PID namespace")
    command = [*AS_PROCESS_1, sys.executable, "-c", SCRIPT, dead_target]
    assert subprocess.check_output(command, text=True, timeout=60).split() == ["True"] * 5
