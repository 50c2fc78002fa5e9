"""Each way of confining a script, for this user and, if that is root, for an ordinary one."""

import contextlib
import fcntl
import functools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pytest

from haversack.estimate import sandbox
from haversack.estimate.sandbox.launcher import linux, seccomp

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can confine a script")

ORDINARY_USER = 61_234
OTHER_GROUP = 61_235
LARGE = 2 << 20
"""More bytes than are copied beforehand."""
PRELUDE = """
import os, shutil, socket, subprocess, sys, time
from pathlib import Path

def fails(function, *arguments):
    try:
        function(*arguments)
    except OSError:
        return True
    return False
"""


class Project:
    """A user's folders, and a way to run a script in them."""

    def __init__(self, top, way, is_ordinary):
        self.top = top
        self.way = way
        self.home = top / "home"
        self.work = self.home / "a project, with: signs"
        self.elsewhere = self.home / "elsewhere"
        self.results = top / "results"
        self.scratch = top / "scratch"
        self.python = ordinary_python() if is_ordinary else sys.executable
        self.user = as_ordinary_user() if is_ordinary else {}
        for folder in (self.work / "out/old", self.elsewhere, self.results, self.scratch):
            folder.mkdir(parents=True)
        for folder in (self.work, self.work / "out/old", self.elsewhere):
            (folder / "small.txt").write_text("real")
            (folder / "large.pt").write_bytes(b"r" * LARGE)
        # An ordinary user may not be able to read the checkout.
        shutil.copytree(Path(sandbox.__file__).with_name("launcher"), top / "launcher")
        if is_ordinary:
            for path in (top, *top.rglob("*")):
                os.chown(path, ORDINARY_USER, ORDINARY_USER)

    def command(self, code, *arguments):
        script = [self.python, "-S", "-c", PRELUDE + textwrap.dedent(code), *map(str, arguments)]
        command = sandbox._command(self.way, script, self.scratch, [self.results])
        swaps = {sys.executable: self.python, str(Path(sandbox.__file__).parent): str(self.top)}
        return [swaps.get(word, word) for word in command]

    def start(self, code, *arguments, before=(), env=None):
        return subprocess.Popen(
            [*before, *self.command(code, *arguments)],
            cwd=self.work,
            env={"PATH": os.defpath, "HOME": str(self.home), **(env or {})},
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
            **self.user,
        )

    def run(self, code, *arguments, **options):
        """The script must succeed, and leave the user's files as they were."""
        before = snapshot(self.home)
        process = self.start(code, *arguments, **options)
        output, _ = process.communicate(timeout=60)
        assert snapshot(self.home) == before
        assert process.returncode == 0
        return output


def as_ordinary_user():
    return {"user": ORDINARY_USER, "group": ORDINARY_USER, "extra_groups": [OTHER_GROUP]}


@functools.cache
def ordinary_python():
    is_recent = "import sys; assert sys.version_info >= (3, 10)"
    for python in (sys.executable, "/usr/bin/python3"):
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            subprocess.run([python, "-S", "-c", is_recent], check=True, **as_ordinary_user())
            return python
    pytest.skip("an ordinary user can run no Python here")


@functools.cache
def has_landlock():
    try:
        return linux.call("landlock_create_ruleset", None, 0, 1) > 0
    except OSError:
        return False


@functools.cache
def has_namespaces(is_ordinary=False):
    command = ["unshare", "-Urmnpf", "--mount-proc", "true"]
    user = as_ordinary_user() if is_ordinary else {}
    return bool(shutil.which("unshare")) and subprocess.run(command, **user).returncode == 0


def snapshot(top):
    def describe(path):
        status = path.lstat()
        content = path.read_bytes() if path.is_file() else None
        return status.st_mode, status.st_mtime_ns, status.st_ctime_ns, hash(content)

    return {path: describe(path) for path in (top, *top.rglob("*"))}


@pytest.fixture
def top():
    """Not `tmp_path`, which only its owner can reach, and which is too long for a socket."""
    folder = Path(tempfile.mkdtemp())
    yield folder
    sandbox.remove(folder)


@pytest.fixture(params=["namespaces", "landlock"])
def way(request):
    return request.param


@pytest.fixture(params=["this user", "ordinary user"])
def project(request, top, way):
    is_ordinary = request.param == "ordinary user"
    if is_ordinary and os.geteuid() != 0:
        pytest.skip("this user is an ordinary one")
    if not (has_landlock() if way == "landlock" else has_namespaces(is_ordinary)):
        pytest.skip(f"this system has no {way}")
    return Project(top, way, is_ordinary)


only_namespaces = pytest.mark.parametrize("way", ["namespaces"])
only_landlock = pytest.mark.parametrize("way", ["landlock"])
one_user = pytest.mark.parametrize("project", ["this user"], indirect=True)


def test_a_script_handles_its_checkpoints_and_changes_nothing(project):
    (project.work / "latest").symlink_to("out/old")
    project.run(
        """
        Path("out/new.tmp").mkdir()
        Path("out/new.tmp/weights").write_text("garbage")
        Path("out/new.tmp/done").touch()
        os.rename("out/new.tmp", "out/new")
        shutil.copytree("out/new", "best")
        assert sorted(os.listdir("out")) == ["new", "old"]
        assert sorted(os.listdir("best")) == ["done", "weights"]

        for name in ("small.txt", "large.pt"):
            size = os.path.getsize(name)
            with open(name, "a") as file:
                file.write("more")
            assert os.path.getsize(name) == size + 4
            Path("latest", name).write_text("garbage")
            assert Path("out/old", name).read_text() == "garbage"
            os.replace(name, "out/" + name)
        shutil.rmtree("out/old")
        os.mkdir("out/old")
        assert os.listdir("out/old") == []

        subprocess.run("echo shell > log && mv log best/ && chmod 0 best", shell=True, check=True)
        Path(sys.argv[1].partition("=")[2], "by argument").touch()
        assert os.path.exists("out/by argument")
        assert Path("../elsewhere/small.txt").read_text() == "real"
        Path(sys.argv[2], "result").write_text("kept")
        """,
        f"--output={project.work}/out",
        project.results,
    )
    assert (project.results / "result").read_text() == "kept"


def test_writes_to_other_folders_are_thrown_away_or_refused(project):
    output = project.run(
        """
        os.chdir(sys.argv[1])
        fails(os.chmod, "small.txt", 0)
        fails(os.utime, "small.txt", (1, 1))
        fails(os.setxattr, "small.txt", "user.note", b"1")
        fails(os.open, "small.txt", os.O_RDONLY | os.O_TRUNC)
        fails(os.link, "large.pt", Path(sys.argv[2], "link"))
        print({
            fails(Path("large.pt").write_text, "garbage"),
            fails(os.truncate, "large.pt", 1),
            fails(os.rename, "large.pt", "moved.pt"),
            fails(os.unlink, "small.txt"),
            fails(os.mkdir, "new"),
        })
        """,
        project.elsewhere,
        project.results,
    )
    assert output == ("{True}\n" if project.way == "landlock" else "{False}\n")


def test_a_tracker_hears_nothing(project):
    addresses = [
        (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
        (socket.AF_UNIX, socket.SOCK_STREAM, str(project.elsewhere / "stream")),
        (socket.AF_UNIX, socket.SOCK_DGRAM, str(project.elsewhere / "datagram")),
        (socket.AF_UNIX, socket.SOCK_STREAM, f"\0{project.top}"),
    ]
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(serve(*address)) for address in addresses]
        targets = [(int(s.family), int(s.type), s.getsockname()) for s in servers]
        project.run(
            f"""
            def log(family, kind, address):
                client = socket.socket(family, kind)
                if kind == socket.SOCK_DGRAM:
                    client.sendto(b"loss", address)
                else:
                    client.connect(address)

            for target in {targets}:
                fails(log, *target)
            assert fails(log, socket.AF_UNIX, socket.SOCK_STREAM, "../elsewhere/stream")
            """
        )
        for server in servers:
            with pytest.raises(BlockingIOError):
                server.accept() if server.type == socket.SOCK_STREAM else server.recv(4)


def serve(family, kind, address):
    server = socket.socket(family, kind)
    server.bind(address)
    server.setblocking(False)
    if kind == socket.SOCK_STREAM:
        server.listen()
    if isinstance(address, str) and address.startswith("/"):
        Path(address).chmod(0o777)
    return server


def test_workers_talk_to_each_other_and_only_harmless_devices_open(project):
    devices = [str(path) for path in Path("/dev").glob("*") if path.name.startswith("nvidia")]
    project.run(
        f"""
        import multiprocessing

        with multiprocessing.Manager() as manager:
            shared, lock = manager.list(), multiprocessing.Lock()
            worker = multiprocessing.get_context("fork").Process(target=shared.append, args=[1])
            worker.start()
            worker.join()
            assert list(shared) == [1]

        open("/dev/null", "w").write("nothing")
        assert open("/dev/urandom", "rb").read(1)
        # Anyone may open /dev/fuse, so it stands in for a GPU where there is none.
        for device in ("/dev/fuse", *{devices}):
            assert fails(os.open, device, os.O_RDONLY)
        status = dict(line.split(":", 1) for line in open("/proc/self/status"))
        assert int(status["CapPrm"], 16) < 32 and int(status["NoNewPrivs"])
        """
    )


@one_user
def test_the_environment_and_the_status_pass_through(project):
    variables = {"PYTHONPATH": str(project.results), "LD_PRELOAD": "libm.so.6"}
    (project.results / "json.py").write_text("raise ImportError('not for the launcher')")
    code = "print(os.environ['PYTHONPATH'], os.environ['LD_PRELOAD']); sys.exit(7)"
    process = project.start(code, env=variables)
    assert process.communicate()[0].split() == list(variables.values())
    assert process.returncode == 7


@one_user
def test_a_signal_becomes_a_status(project):
    process = project.start("os.kill(os.getpid(), 15); time.sleep(30)")
    process.communicate()
    assert process.returncode == 128 + signal.SIGTERM


@one_user
@pytest.mark.parametrize("ending", ["script ends", "group is killed", "owner is killed"])
def test_no_descendant_is_left(project, ending):
    code = """
        import fcntl
        lock = open(sys.argv[1], "w")
        fcntl.flock(lock, fcntl.LOCK_EX)
        if os.fork() == 0:
            os.setsid()
            if os.fork() == 0:
                print("started", flush=True)
                time.sleep(30)
            os._exit(0)
        os.wait()
        time.sleep(0 if sys.argv[2] == "script ends" else 30)
        """
    owner = ["sh", "-c", '"$@"; true', "sh"] if ending == "owner is killed" else []
    with project.start(code, project.results / "lock", ending, before=owner) as process:
        if ending != "script ends":
            assert process.stdout.readline() == "started\n"
            (os.kill if owner else os.killpg)(process.pid, signal.SIGKILL)
    started = time.monotonic()
    with (project.results / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
    assert time.monotonic() - started < 10


@pytest.fixture
def shared_folder():
    folder = Path(tempfile.mkdtemp(dir="/dev/shm"))
    folder.chmod(0o777)
    (folder / "model.pt").write_text("real")
    (folder / "model.pt").chmod(0o666)
    yield folder
    shutil.rmtree(folder)


def test_files_in_shared_memory_stay_as_they_were(project, shared_folder):
    (project.results / "link").symlink_to(shared_folder / "model.pt")
    project.run(
        """
        folder, link = map(Path, sys.argv[1:])
        model, new = folder / "model.pt", folder / "new.pt"
        fails(new.write_text, "garbage")
        fails(model.write_text, "garbage")
        fails(link.write_text, "garbage")
        fails(os.open, model, os.O_RDONLY | os.O_TRUNC)
        fails(os.truncate, model, 0)
        fails(os.replace, new, model)
        fails(os.link, model, folder / "alias.pt")
        fails((folder / "alias.pt").write_text, "garbage")
        fails(os.rename, model, folder / "old.pt")
        fails(model.unlink)
        fails(shutil.rmtree, folder)

        import multiprocessing
        with multiprocessing.get_context("spawn").Lock():
            pass
        """,
        shared_folder,
        project.results / "link",
    )
    assert {path.name: path.read_text() for path in shared_folder.iterdir()} == {"model.pt": "real"}


def test_a_name_in_shared_memory_that_it_has_given_up_is_left_to_others(project, shared_folder):
    name = shared_folder / "later.pt"
    process = project.start(
        """
        name, go_on = map(Path, sys.argv[1:])
        fails(name.write_text, "garbage")
        fails(name.unlink)
        print("gave it up", flush=True)
        while not go_on.exists():
            time.sleep(0.01)
        fails(name.write_text, "garbage")
        """,
        name,
        project.results / "go on",
    )
    assert process.stdout.readline() == "gave it up\n"
    name.write_text("real")
    name.chmod(0o666)
    (project.results / "go on").touch()
    process.communicate(timeout=60)
    assert (process.returncode, name.read_text()) == (0, "real")


@only_namespaces
@one_user
def test_loopback_and_shared_memory_are_the_scripts_own(project):
    shared = Path("/dev/shm", project.top.name)
    output = project.run(
        """
        server = socket.create_server(("127.0.0.1", 0))
        socket.create_connection(server.getsockname())
        Path(sys.argv[1]).touch()
        assert not os.access("/proc/sys/kernel/hostname", os.W_OK)
        assert os.statvfs("/sys").f_flag & os.ST_RDONLY
        print(os.getcwd())
        """,
        shared,
    )
    assert output == f"{project.work}\n"
    assert not shared.exists()


@only_namespaces
@pytest.mark.parametrize("project", ["ordinary user"], indirect=True)
def test_folders_of_a_shared_group_can_be_written(project):
    os.chown(project.top, 0, 0)
    project.top.chmod(0o755)
    for path in (project.home, *project.home.rglob("*")):
        os.chown(path, 0, OTHER_GROUP)
        path.chmod(0o2775 if path.is_dir() else 0o664)
    project.run(
        """
        for folder in (".", "out/old", sys.argv[1]):
            for name in ("small.txt", "new.pt"):
                Path(folder, name).write_text("garbage")
            os.replace(Path(folder, "new.pt"), Path(folder, "large.pt"))
            assert Path(folder, "large.pt").read_text() == "garbage"
        """,
        project.elsewhere,
    )


def after_mounting(commands, **paths):
    """A command's prefix, which mounts in a namespace of its own."""
    variables = [f"{name}={path}" for name, path in paths.items()]
    return ["unshare", "-Urm", "env", *variables, "sh", "-ec", f'{commands}\nexec "$@"', "sh"]


@only_namespaces
def test_a_working_directory_with_mounts_beneath_it(project):
    project.run(
        """
        assert os.path.getsize("large.pt") > 1 << 20
        fails(Path("large.pt").write_text, "garbage")
        for name in ("small.txt", "new.pt", "out/old/large.pt"):
            Path(name).write_text("garbage")
            assert Path(name).read_text() == "garbage"
        """,
        before=after_mounting('mount --bind "$FROM" out/old', FROM=project.elsewhere),
    )


@only_namespaces
@one_user
def test_a_scratch_folder_on_an_overlay_and_a_folder_that_takes_no_overlay(project):
    # The kernel stacks two overlays at most.
    commands = """
        mkdir $R/empty $R/once $R/upper $R/work
        mount -t overlay -o lowerdir=$R/empty,upperdir=$R/upper,workdir=$R/work none $SCRATCH
        mount -t overlay -o lowerdir=$DEEP:$R/empty none $R/once
        mkdir $R/upper2 $R/work2
        mount -t overlay -o lowerdir=$R/once,upperdir=$R/upper2,workdir=$R/work2 none $DEEP
        """
    paths = {"R": project.results, "SCRATCH": project.scratch, "DEEP": project.elsewhere}
    project.run(
        """
        Path("large.pt").write_text("garbage")
        assert Path("../elsewhere/small.txt").read_text() == "real"
        assert fails(Path("../elsewhere/small.txt").write_text, "garbage")
        """,
        before=after_mounting(commands, **paths),
    )


@only_landlock
@one_user
def test_the_first_version_of_landlock_truncates_nothing(project):
    launcher = project.top / "launcher/landlock.py"
    launcher.write_text(launcher.read_text() + "\n_version = lambda: 1\n")
    project.run(
        """
        assert fails(os.truncate, sys.argv[1], 0)
        assert fails(os.open, sys.argv[1], os.O_RDONLY | os.O_TRUNC)
        Path("large.pt").write_text("garbage")
        """,
        project.elsewhere / "large.pt",
    )


@only_landlock
@one_user
def test_caches_can_be_read_and_written(project):
    cache = project.home / ".cache/huggingface/hub/model"
    cache.mkdir(parents=True)
    (cache / "weights").write_bytes(bytes(LARGE))
    project.run(
        """
        model = Path(os.environ["HF_HOME"], "hub/model")
        assert (model / "weights").stat().st_size > 1 << 20
        (model / "weights.lock").touch()
        for name in ("TMPDIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME"):
            Path(os.environ[name], "new").mkdir()
        assert os.environ["NUMBA_CACHE_DIR"] == sys.argv[1]
        """,
        project.results,
        env={"NUMBA_CACHE_DIR": str(project.results)},
    )


@only_landlock
@one_user
def test_a_data_set_is_linked_and_not_copied(project):
    (project.work / "images").mkdir()
    for index in range(600):
        (project.work / f"images/{index}").touch()
    project.run("assert len(os.listdir('images')) == 600 and os.path.islink('images')")


@pytest.mark.skipif(not has_landlock(), reason="this system has no Landlock")
def test_check_falls_back_and_then_says_what_to_do(top, monkeypatch):
    """The child is denied one call after the other, as Docker's default profile denies them."""
    (top / "work").mkdir()
    monkeypatch.chdir(top / "work")
    monkeypatch.setenv("XDG_CACHE_HOME", str(top / "cache"))
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            answers = []
            for call in ("unshare", "landlock_create_ruleset"):
                linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
                os.close(seccomp.install([seccomp.Rule(call, seccomp.fail_with(1))]))
                sandbox._way.cache_clear()
                try:
                    answers.append(sandbox.check())
                    script = ["sh", "-c", f"echo garbage > {top}/checkpoint"]
                    (top / "scratch").mkdir()
                    subprocess.run(sandbox.command(script, top / "scratch", []))
                except sandbox.CannotConfine as error:
                    answers.append(str(error))
            os.write(writer, json.dumps(answers).encode())
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    with os.fdopen(reader) as pipe:
        caveat, error = json.load(pipe)
    assert "mirror" in caveat
    assert (top / "scratch/mirror").exists()
    assert not (top / "checkpoint").exists()
    assert "allow user namespaces" in error
    assert "unshare: Operation not permitted" in error
    assert "\n" not in error


def test_check_has_no_caveat_with_namespaces():
    if not has_namespaces():
        pytest.skip("this system has no user namespaces")
    assert sandbox.check() is None


def test_remove_ignores_modes_and_follows_no_link(top):
    (top / "kept").mkdir(mode=0o500)
    (top / "scratch/locked/inner").mkdir(parents=True)
    (top / "scratch/link").symlink_to(top / "kept")
    (top / "scratch/locked").chmod(0)
    sandbox.remove(top / "scratch")
    sandbox.remove(top / "scratch")
    assert [path.name for path in top.iterdir()] == ["kept"]
    assert (top / "kept").stat().st_mode & 0o777 == 0o500
