"""`intel-ext run` starts scripts as asked, and ends them all."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from intel_ext.cli import main, run

CPUS = sorted(os.sched_getaffinity(0))[:2]
EACH_CPU = ["--cores-list", ",".join(map(str, CPUS)), "--ninstances", str(len(CPUS))]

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


def test_torchrun_starts_ranks_that_have_their_own_cores(script, capfd):
    text = REPORT + f"assert os.environ['WORLD_SIZE'] == '{len(CPUS)}'"
    flags = [*EACH_CPU[:2], "--nnodes", "1", "--nprocs_per_node", str(len(CPUS))]
    assert main(["run", *flags, script(text), "--n", "a b"]) == 0
    expected = [[[cpu], "1", "__main__", ["--n", "a b"]] for cpu in CPUS]
    assert reports(capfd.readouterr().out) == expected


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
from intel_ext.difference import relative_difference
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
        (["--hostfile", __file__], "unrecognized arguments: --hostfile"),
        (["--latency-mode"], "name the script"),
    ],
)
def test_a_bad_command_names_the_cause(capsys, words, message):
    with pytest.raises(SystemExit) as exit:
        sys.exit(main(["run", *words]))
    assert exit.value.code
    assert message in capsys.readouterr().err
