"""Haversack is turned on from outside: by a variable alone, and through any launcher."""

import re
import sys
from pathlib import Path

import pytest

from tests.cli.command import complaint, execute, haversack
from tests.cli.launched import TRAIN
from tests.servers import free_port

ON = {"HAVERSACK_MEMORY": "1GiB"}
MODULES = "import sys; print(*sys.modules)"
WITH_HELPERS = """
import torch
from torch._inductor.compile_worker.subproc_pool import SubprocPool

if __name__ == "__main__":
    model = torch.nn.Linear(64, 64)
    optimizer = torch.optim.SGD(model.parameters())
    for start in ("fork", "spawn"):
        data = torch.utils.data.DataLoader(
            torch.ones(8, 64), batch_size=4, num_workers=1, multiprocessing_context=start
        )
        for batch in data:
            model(batch).sum().backward()
            optimizer.step()
    pool = SubprocPool(1)
    print(pool.submit(eval, "'haversack' in __import__('sys').modules").result())
    pool.shutdown()
"""


def endings(done):
    """The first line of each summary."""
    assert done.returncode == 0, done.stderr
    return sorted(re.findall(r"haversack: ((?:rank \d: )?finished \d+ steps)", done.stderr))


def test_a_process_without_torch_loads_only_the_hook_and_without_a_variable_nothing():
    plain = set(execute(sys.executable, "-c", MODULES).stdout.split())
    assert not [name for name in plain if "haversack" in name]
    for variables in (ON, {"HAVERSACK_OBSERVE": "1"}, {"HAVERSACK_MEMORY": "plenty"}):
        done = execute(sys.executable, "-c", MODULES, env=variables)
        assert set(done.stdout.split()) - plain == {"haversack_startup"}
        assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("variable", "cause"),
    [("HAVERSACK_MEMORY", ': memory takes "auto"'), ("HAVERSACK_OBSERVE", " takes 1 or 0")],
)
def test_a_bad_variable_is_named_before_the_job_trains(variable, cause, write, tmp_path):
    """An empty package stands for torch, which takes seconds to import."""
    (tmp_path / "torch").mkdir()
    write("import torch._dynamo", "torch/__init__.py")
    write("", "torch/_dynamo.py")
    script = write("try: import torch\nexcept Exception: pass\nprint('training')", "job.py")
    done = execute(sys.executable, script, env={variable: "plenty"})
    assert variable + cause in complaint(done, 2)
    assert done.stdout == ""
    done = execute(sys.executable, script, env={"HAVERSACK_OBSERVE": "0"})
    assert (done.stdout, done.stderr) == ("training\n", "")


@pytest.mark.slow
def test_torchrun_starts_planned_ranks_and_says_nothing_itself(write):
    flags = "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    done = haversack("run", "--memory=1GiB", "torchrun", *flags, write(TRAIN, "train.py"))
    assert endings(done) == ["rank 0: finished 3 steps", "rank 1: finished 3 steps"]
    assert done.stderr.count("haversack: ") == done.stderr.count("haversack: rank ")


@pytest.mark.slow
def test_accelerate_starts_a_planned_script(write, tmp_path):
    flags = "--cpu", "--num_processes=1", f"--main_process_port={free_port()}"
    command = "accelerate", "launch", *flags, write(TRAIN, "train.py")
    variables = {"HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = haversack("run", "--memory=1GiB", *command, env=variables)
    assert endings(done) == ["finished 3 steps"]
    assert "nothing was planned" not in done.stderr


@pytest.mark.slow
def test_a_shell_script_starts_a_planned_console_script(write, tmp_path):
    write(TRAIN, "trainer.py")
    write(f"#!{sys.executable}\nfrom trainer import main\nmain()", "trainer").chmod(0o755)
    job = write(f'"{sys.executable}" -c pass && ./trainer && echo done', "job.sh")
    done = haversack("run", "--memory=1GiB", "bash", job, cwd=tmp_path)
    assert endings(done) == ["finished 3 steps"]
    assert "nothing was planned" not in done.stderr
    assert done.stdout == "done\n"


@pytest.mark.slow
@pytest.mark.long
def test_loaders_and_compile_workers_stay_silent(write):
    done = execute(sys.executable, write(WITH_HELPERS, "train.py"), env=ON)
    assert endings(done) == ["finished 4 steps"]
    alone = execute(sys.executable, write(TRAIN, "plain.py"), env=ON)
    assert done.stderr.count("haversack: ") == alone.stderr.count("haversack: ")
    assert done.stdout == "False\n"


@pytest.mark.slow
@pytest.mark.long
def test_a_script_that_registers_for_itself_keeps_its_limit(write):
    script = write(f"import haversack; haversack.register(memory='2GiB')\n{TRAIN}", "train.py")
    done = execute(sys.executable, script, env=ON)
    assert endings(done) == ["finished 3 steps"]
    assert "2.0 GiB" in done.stderr
    assert "1.0 GiB" not in done.stderr


@pytest.mark.slow
@pytest.mark.long
def test_a_variable_alone_observes_the_ranks_of_torchrun(write):
    torchrun = Path(sys.executable).with_name("torchrun")
    flags = "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=1"
    done = execute(torchrun, *flags, write(TRAIN, "train.py"), env={"HAVERSACK_OBSERVE": "1"})
    assert endings(done) == ["rank 0: finished 3 steps"]


WRAPPED_LOADER = """
import importlib.util, sys

class Loader:
    def __init__(self, inner):
        self.create_module, self.inner = inner.create_module, inner

    def exec_module(self, module):
        self.inner.exec_module(module)

class Finder:
    def find_spec(self, name, *_):
        if name == "torch":
            sys.meta_path.remove(self)
            spec = importlib.util.find_spec(name)
            spec.loader = Loader(spec.loader)
            return spec

sys.meta_path.insert(0, Finder())
"""
BY_HAND = """
import torch

class Model(torch.nn.Linear):
    def parameters(self):
        return [{"params": [self.weight]}]

model = Model(4, 4)
for _ in range(2):
    model(torch.ones(1, 4)).sum().backward()
print("trained")
"""


@pytest.mark.slow
def test_another_import_hook_and_a_model_with_parameter_groups_are_followed(write):
    done = execute(sys.executable, write(WRAPPED_LOADER + BY_HAND, "train.py"), env=ON)
    assert re.search(r"haversack: finished \d steps?: peak", done.stderr)
    assert done.returncode == 0


@pytest.mark.slow
def test_a_job_goes_on_if_the_compiler_cannot_be_loaded(write):
    script = write(BY_HAND, "train.py")
    done = execute(sys.executable, script, env=ON | {"TORCHINDUCTOR_CACHE_DIR": f"{script}/x"})
    assert (done.returncode, done.stdout) == (0, "trained\n")
    assert done.stderr.count("no step will be followed") == 1


@pytest.mark.slow
@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-"])
def test_a_log_that_cannot_be_written_changes_neither_status_nor_output(write, redirection):
    command = f'"$0" "$1" {redirection}'
    variables = ON | {"PYTHONUNBUFFERED": ""}
    done = execute("sh", "-c", command, sys.executable, write(BY_HAND, "train.py"), env=variables)
    assert (done.returncode, done.stdout) == (0, "trained\n")


COMPILES = """
from functorch.compile import make_boxed_func
import torch

model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
torch.compile(model, backend="aot_eager")(torch.ones(1, 4)).sum().backward()
"""
STARTS_A_THREAD = """
import concurrent.futures, torch

def has_mode():
    return torch._C._len_torch_dispatch_stack()

print(concurrent.futures.ThreadPoolExecutor().submit(has_mode).result())
"""


@pytest.mark.slow
def test_a_script_whose_first_import_is_functorch_is_planned(write):
    done = haversack("run", "--memory=1GiB", write(COMPILES, "train.py"))
    assert "planned 1 graph" in done.stderr


@pytest.mark.slow
def test_a_thread_that_starts_before_the_first_module_call_is_watched(write):
    done = execute(sys.executable, write(STARTS_A_THREAD, "train.py"), env=ON)
    assert (done.returncode, done.stdout) == (0, "1\n")
