"""`intel-ext run` starts scripts as asked, and ends them all."""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import processes
import pytest
from devices import CPUS

from intel_ext.cli import main, run, supervisor

EACH_CPU = ["--cores-list", ",".join(map(str, CPUS)), "--ninstances", str(len(CPUS))]

# Waits until the test makes a file, and for a minute at most.
LATER = "for i in $(seq 3000); do [ -e go ] && break; sleep 0.02; done"
REPORT = """
import json, os, sys
facts = [sorted(os.sched_getaffinity(0)), os.environ["OMP_NUM_THREADS"], __name__, sys.argv[1:]]
os.write(1, (json.dumps(facts) + "\\n").encode())
"""


@pytest.fixture
def script(tmp_path):
    def write(text):
        (tmp_path / "script.py").write_text(text)
        return str(tmp_path / "script.py")

    return write


def reports(text):
    return sorted(map(json.loads, text.splitlines()))


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return None


def is_gone(pid):
    return state(pid) in ("Z", None)


def test_arguments_arrive_untouched_and_each_instance_has_its_cores(script, capfd, tmp_path):
    arguments = ["--", "-h", "--ninstances", "a b", "$HOME; echo *", "", "'", "--"]
    logs = tmp_path / "new/logs"
    assert main(["run", *EACH_CPU, "--log_dir", str(logs), script(REPORT), *arguments]) == 0
    expected = [[[cpu], "1", "__main__", arguments] for cpu in CPUS]
    assert reports(capfd.readouterr().out) == expected
    assert [json.loads(log.read_text()) for log in sorted(logs.iterdir())] == expected


def test_modules_and_other_programs_run_too(script, capfd, tmp_path, monkeypatch):
    script(REPORT)
    monkeypatch.chdir(tmp_path)
    last = str(len(CPUS) - 1)
    for command in (["-m", "script"], ["--no_python", sys.executable, "script.py"]):
        assert main(["run", *EACH_CPU, f"--instance-idx={last}", *command, "-m"]) == 0
        assert reports(capfd.readouterr().out) == [[CPUS[-1:], "1", "__main__", ["-m"]]]


def test_binding_threads_does_not_cost_the_instances_their_cores(script):
    done = processes.run("-m", "intel_ext", "run", *EACH_CPU, script(REPORT), OMP_PROC_BIND="true")
    assert [cpus for cpus, *_ in reports(done.stdout)] == [[cpu] for cpu in CPUS], done.stderr


def test_the_users_own_sitecustomize_still_runs(script, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys; sys.marker = 7")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    assert main(["run", script("import sys; sys.exit(sys.marker)")]) == 7


def test_a_spawned_worker_has_the_old_name_too(script):
    text = """
import multiprocessing, sys
def work():
    import intel_extension_for_pytorch.cpu.runtime as runtime
    sys.exit(7 * (runtime.__name__ == "intel_ext.cpu.runtime"))
if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=work)
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
"""
    assert main(["run", script(text)]) == 7


def test_death_by_a_signal_is_reported_as_a_shell_would(script):
    assert main(["run", script("import os; os.kill(os.getpid(), 9)")]) == 128 + 9


def test_a_failure_ends_the_other_instances_and_their_children(script, tmp_path):
    text = f"""
import os, pathlib, subprocess, sys, time
folder, index = pathlib.Path(sys.argv[1]), os.environ["INTEL_EXT_INSTANCE"]
child = subprocess.Popen(["sleep", "100"])
(folder / index).write_text(f"{{os.getpid()}} {{child.pid}}")
(folder / index).rename(folder / f"{{index}}.pids")
while index != "0" or len(list(folder.glob("*.pids"))) < {len(CPUS)}:
    time.sleep(0.01)
sys.exit(3)
"""
    assert main(["run", *EACH_CPU, script(text), str(tmp_path)]) == 3
    pids = [pid for file in tmp_path.glob("*.pids") for pid in file.read_text().split()]
    assert len(pids) == 2 * len(CPUS)
    eventually(lambda: all(map(is_gone, pids)))


def test_signals_reach_the_script_and_it_does_not_outlive_the_launcher(script):
    text = """
import os, signal, time
for number in (signal.SIGINT, signal.SIGUSR1):
    signal.signal(number, lambda number, _: os.write(1, b"%d\\n" % number))
os.write(1, b"%d\\n" % os.getpid())
time.sleep(60)
"""
    command = [sys.executable, "-m", "intel_ext", "run", script(text)]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as launcher:
        try:
            pid = int(launcher.stdout.readline())
            for number in (signal.SIGINT, signal.SIGUSR1):
                launcher.send_signal(number)
                assert int(launcher.stdout.readline()) == number
            launcher.send_signal(signal.SIGTSTP)
            eventually(lambda: state(pid) == state(launcher.pid) == "T")
            launcher.send_signal(signal.SIGCONT)
            eventually(lambda: state(pid) != "T")
        finally:
            launcher.kill()
    started = time.monotonic()
    eventually(lambda: is_gone(pid))
    assert time.monotonic() - started < 30


def test_torchrun_starts_ranks_that_have_their_own_cores(script, capfd, tmp_path):
    text = REPORT + f"assert os.environ['WORLD_SIZE'] == '{len(CPUS)}'\n"
    text += f"os.system('cd {tmp_path}; ({LATER}; touch done) &')"
    flags = [*EACH_CPU[:2], "--nnodes", "1", "--nprocs_per_node", str(len(CPUS))]
    assert main(["run", *flags, "--log-dir", str(tmp_path), script(text), "--n", "a b"]) == 0
    (tmp_path / "go").touch()
    eventually((tmp_path / "done").exists)
    expected = [[[cpu], "1", "__main__", ["--n", "a b"]] for cpu in CPUS]
    assert reports(capfd.readouterr().out) == expected


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """Runs a shell's command with a log, in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    flags = ["run", "--log-dir", "logs", "--no-python"]
    return lambda text, *more: main([*flags, *more, "sh", "-c", text])


def logged():
    return "".join(log.read_text() for log in sorted(Path("logs").iterdir()))


@contextmanager
def redirected(number, descriptor):
    """Takes `descriptor` over. None closes the stream."""
    before = os.dup(number)
    if descriptor is not None:
        os.dup2(descriptor, number)
    os.close(number if descriptor is None else descriptor)
    try:
        yield
    finally:
        os.dup2(before, number)
        os.close(before)


def test_no_log_is_overwritten(shell, monkeypatch):
    monkeypatch.setattr(run.time, "strftime", lambda form: "now")
    assert [shell(f"echo {word}") for word in "abc"] == [0, 0, 0]
    assert logged() == "a\nb\nc\n"


def test_a_background_job_outlives_the_launcher_and_is_still_logged(shell, capfd):
    assert shell(f"({LATER}; echo late; echo later >&2) & echo early") == 0
    assert logged() == "early\n"
    Path("go").touch()
    eventually(lambda: sorted(logged().split()) == ["early", "late", "later"])


def test_a_failure_spares_the_background_job_of_an_instance_that_succeeded(shell):
    ended = "until [ -s pid ] && grep -q ') Z' /proc/$(cat pid)/stat; do sleep 0.02; done"
    first, second = f"({LATER}; touch done) & echo $$ > pid", f"{ended}; exit 3"
    cpus = os.sched_getaffinity(0)
    jobs = [supervisor.Job(["sh", "-c", t], dict(os.environ), cpus, None) for t in (first, second)]
    assert supervisor.supervise(jobs) == 3
    Path("go").touch()
    eventually(Path("done").exists)


def test_instances_that_are_asked_to_end_all_get_their_time(shell, monkeypatch):
    monkeypatch.setattr(supervisor, "_GRACE_SECONDS", 0)
    saver = "sleep 0.4 & trap 'wait $! && touch saved; exit' TERM; kill $PPID; wait; " + LATER
    cpus = os.sched_getaffinity(0)
    jobs = [supervisor.Job(["sh", "-c", t], dict(os.environ), cpus, None) for t in (LATER, saver)]
    assert supervisor.supervise(jobs) == 128 + signal.SIGTERM
    assert Path("saved").exists()


@pytest.mark.parametrize("blocking", [True, False])
def test_a_slow_reader_gets_everything(shell, blocking):
    def read():
        time.sleep(0.3)
        with open(source, "rb") as pipe:
            seen.append(pipe.read())

    (source, sink), seen = os.pipe(), []
    os.set_blocking(sink, blocking)
    reader = threading.Thread(target=read)
    reader.start()
    with redirected(1, sink):
        assert shell("seq 20000") == 0
    expected = "".join(f"{n + 1}\n" for n in range(20000))
    assert logged() == expected
    reader.join()
    assert seen == [expected.encode()]


def test_a_signal_ends_the_wait_for_a_reader_and_loses_nothing(shell, monkeypatch):
    monkeypatch.setattr(supervisor, "_FLUSH_SECONDS", 0)
    flush = supervisor.Relay.flush
    monkeypatch.setattr(
        supervisor.Relay, "flush", lambda relay: (flush(relay), signal.raise_signal(signal.SIGTERM))
    )
    source, sink = os.pipe()
    with redirected(1, sink):
        assert shell("head -c 100000 /dev/zero") == 128 + signal.SIGTERM
    with open(source, "rb") as pipe:
        assert len(pipe.read()) == len(logged()) == 100_000


def test_a_reader_that_leaves_ends_the_script(shell):
    source, sink = os.pipe()
    os.close(source)
    with redirected(1, sink):
        assert shell("timeout 60 yes") == 128 + signal.SIGPIPE
    assert logged().startswith("y\n")


@pytest.mark.parametrize("number", [1, 2])
def test_a_console_that_cannot_be_written_fails_the_run(shell, capfd, number):
    with redirected(number, os.open("/dev/full", os.O_WRONLY)):
        assert shell(f"echo result >&{number}") == 1
    assert logged() == "result\n"
    assert ("standard output: No space left" in capfd.readouterr().err) == (number == 1)


def test_a_log_that_cannot_be_written_fails_the_run_but_lets_it_finish(shell):
    source, sink = os.pipe()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with redirected(2, os.dup(sink)), redirected(1, sink):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4, limits[1]))
        try:
            assert shell("echo first; sleep 0.1; echo second") == 1
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with open(source) as pipe:
        text = pipe.read()
    assert text.endswith("second\n") and ".log': File too large" in text


@pytest.mark.parametrize("number", [0, 1, 2])
def test_a_closed_stream_disturbs_neither_the_log_nor_the_others(shell, capfd, number):
    with redirected(number, None):
        assert shell("echo out; echo err >&2") == 0
    assert sorted(logged().split()) == ["err", "out"]
    assert capfd.readouterr().out == ("" if number == 1 else "out\n")


def test_streams_that_are_one_file_keep_their_order(shell):
    with redirected(2, os.dup(1)):
        assert shell("for i in $(seq 200); do echo a; echo b >&2; done") == 0
    assert logged() == "a\nb\n" * 200


def test_a_log_is_up_to_date_when_the_script_is_killed(script, shell, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    text = "import os; print('step 1'); os.kill(os.getpid(), 9)"
    assert main(["run", "--log-dir", "logs", script(text)]) == 128 + 9
    assert logged() == "step 1\n"


def test_inherited_descriptors_reach_the_script_and_no_others_do(shell):
    def listing(launch):
        launch(f"ls /proc/self/fd > {os.path.abspath('listing')}")
        return Path("listing").read_text().split()

    with open("data", "w") as file:
        os.set_inheritable(file.fileno(), True)
        assert str(file.fileno()) in listing(shell)
        assert listing(shell) == listing(os.system)


def test_the_status_survives_a_parent_that_ignores_its_children(shell):
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert shell("exit 3") == 3
    finally:
        signal.signal(signal.SIGCHLD, before)


@pytest.fixture
def planned(monkeypatch):
    """The jobs of a command, which are not started."""
    jobs = []
    monkeypatch.setattr(run, "supervise", jobs.extend)
    return jobs


def test_several_machines_are_handed_to_torchrun(script, planned):
    from torch.distributed.run import parse_args

    flags = ["--nnodes", "4", "--node_rank", "2", "--master-addr", "localhost"]
    main(["run", *flags, "--master_port=1234", "--nproc-per-node=1", script(""), "x"])
    (job,) = planned
    seen = parse_args(job.command[3:])
    assert (seen.nnodes, seen.node_rank, seen.nproc_per_node) == ("4", 2, "1")
    assert (seen.master_addr, seen.master_port, seen.standalone) == ("localhost", 1234, False)
    assert seen.training_script_args == [script(""), "x"]


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ("--node_id 1 --core_list 4-7", "--nodes-list 1 --cores-list 4-7"),
        (
            "--ncore_per_instance 2 --use_logical_core",
            "--ncores-per-instance 2 --use-logical-cores",
        ),
        ("--log_path logs", "--log-dir logs"),
        ("--enable_tcmalloc", "--memory-allocator tcmalloc"),
        ("--enable_jemalloc", "--memory-allocator jemalloc"),
        ("--enable_jemalloc --use_default_allocator", ""),
    ],
)
def test_both_generations_of_ipexrun_s_flags_mean_the_same(monkeypatch, earlier, later):
    parsed = []
    monkeypatch.setattr(run, "run", parsed.append)
    for flags in (earlier, later):
        main(["run", *flags.split(), "script.py"])
    assert parsed[0] == parsed[1]


def test_ipexruns_other_flags_are_taken_and_those_without_meaning_get_a_notice(script, capfd):
    words = "cpu --bind-numa-node --strategy scatter --use-e-cores --omp-runtime intel --benchmark"
    assert main(["run", *words.split(), script(REPORT)]) == 0
    output = capfd.readouterr()
    assert len(reports(output.out)) == 1 and output.err.count("is ignored") == 2


@pytest.mark.parametrize(("which", "count"), [("0", 1), ("-1", None), (f"0-{len(CPUS) - 1}", None)])
def test_some_of_the_instances_may_be_started(script, capfd, which, count):
    assert main(["run", *EACH_CPU, "--instance-idx", which, script(REPORT)]) == 0
    assert len(reports(capfd.readouterr().out)) == (count or len(CPUS))


def test_ipexs_launch_module_is_the_launcher(script, capfd):
    assert main(["run", "-m", "intel_extension_for_pytorch.cpu.launch", script(REPORT), "x"]) == 0
    assert reports(capfd.readouterr().out)[0][2:] == ["__main__", ["x"]]


def test_auto_ipex_quantizes_leaves_a_model_out_and_says_what_it_did(script, capfd):
    text = """
import torch
from torch import nn
class Kept(nn.Sequential): pass
class Learner(nn.Sequential): pass
models = [cls(nn.Linear(8, 8)).eval() for cls in (nn.Sequential, Kept, Learner)]
x = torch.ones(2, 8)
models[2](x)
with torch.no_grad():
    models[0](x), models[1](x), models[1][0](x)
print([hasattr(model[0], "weight_levels") for model in models], "_call_impl" in vars(models[1][0]))
models[0].train()(x)
"""
    words = "--auto-ipex --quantize weight8 --skip-model Ke* --skip-model Absent".split()  # noqa: SIM905
    assert main(["run", *words, script(text)]) == 1
    output = capfd.readouterr()
    assert output.out.strip() == "[True, False, False] False"
    for part in (
        "rounded Sequential, which now trains",
        "Sequential, 72 parameters: quantized to weight8",
        "Kept, 72 parameters: left alone",
        "Learner, 72 parameters: optimized in float32; not quantized",
        "Absent matched no model",
    ):
        assert part in output.err


@pytest.mark.parametrize(
    "line", ["nn.Sequential(model, nn.Linear(8, 1)).train()(x)", "model(x); optimizer.step()"]
)
def test_auto_ipex_does_not_let_a_rounded_model_seem_to_train(script, capfd, line):
    text = f"""
import torch
from torch import nn
model, x = nn.Sequential(nn.Linear(8, 8)).eval(), torch.ones(2, 8)
optimizer = torch.optim.SGD(model.parameters())
with torch.no_grad():
    model(x)
{line}
"""
    assert main(["run", "--auto-ipex", "--quantize", "weight8", script(text)]) == 1
    assert "rounded Sequential, which now trains" in capfd.readouterr().err


def test_what_is_never_used_may_be_turned_off(script, planned):
    for flags in ([], ["--disable_iomp", "--disable_numactl", "--disable-ipex-graph-mode"]):
        assert main(["run", *flags, script("")]) == 0
    assert planned[0] == planned[1]


def test_an_allocator_is_preloaded_or_said_to_be_missing(
    script, planned, tmp_path, monkeypatch, capsys
):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libjemalloc.so.2").touch()
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(run.ctypes.util, "find_library", lambda name: None)
    monkeypatch.delenv("CONDA_PREFIX", raising=False)
    monkeypatch.setenv("LD_PRELOAD", "mine.so")
    for choice in ("jemalloc", "auto", "default"):
        main(["run", "--memory_allocator", choice, script("")])
    both = f"{tmp_path}/lib/libjemalloc.so.2:mine.so"
    assert [job.environment["LD_PRELOAD"] for job in planned] == [both, both, "mine.so"]
    assert main(["run", "--memory-allocator", "tcmalloc", script("")]) == 1
    assert "libtcmalloc.so is neither" in capsys.readouterr().err


def test_auto_ipex_optimizes_a_script_that_never_asks(script):
    text = """
import torch
from torch import nn
def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Linear(7, 7))
model, x = build(), torch.randn(2, 8, 9, 9)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
y = model(x)
nn.MSELoss()(y, torch.ones_like(y)).backward()
optimizer.step()
assert not torch.equal(model(x), y)

import intel_ext
from intel_ext.inspection.difference import relative_difference
report = intel_ext.explain(model)
assert (report.dtype, report.fused[0].steps) == ("bfloat16", ("conv2d", "relu"))
own = intel_ext.optimize(build())
assert 1e-4 < relative_difference(y, own(x)) < 2e-2
assert intel_ext.explain(own).dtype is None
"""
    assert main(["run", "--auto_ipex", "--dtype", "bfloat16", script(text)]) == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.py"], "there is no script 'absent.py'"),
        (["--no-python", "absent-program"], "cannot start 'absent-program'"),
        (["--ninstances", "9999", __file__], "do not fit"),
        (["--instance-idx", "1", __file__], "--instance-idx must be from 0 to 0"),
        (["--dtype", "bf16", __file__], "--dtype needs --auto-ipex"),
        (["--nnodes", "2", __file__], "need --master-addr"),
        (["--log-dir", __file__, __file__], "--log-dir"),
        (["--cores-list", "3-1", __file__], "expected a list such as 0-3,8"),
        (["--hostfile", "hosts", "--nnodes", "2", __file__], "a --node-rank on each"),
        (["--no-such-flag", __file__], "unrecognized arguments: --no-such-flag"),
        (["--latency-mode"], "name the script"),
    ],
)
def test_a_bad_command_names_the_cause(capsys, words, message):
    with pytest.raises(SystemExit) as exit:
        sys.exit(main(["run", *words]))
    assert exit.value.code
    assert message in capsys.readouterr().err
