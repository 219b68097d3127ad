"""`intel-ext check`. The whole of it is among the full tests."""

import json
import os

import pytest
from devices import TARGETS
from processes import run

from intel_ext import _C
from intel_ext.cli import check, main


@pytest.fixture
def few_cases(monkeypatch):
    _C.take_failed_proofs()  # which other tests planted
    monkeypatch.setattr(check, "CASES", {"decoding step": check.CASES["decoding step"]})
    monkeypatch.setattr(check, "_scaling", lambda: {"transformer": {1: 1.0}})


def test_it_prints_a_table_and_writes_a_report(few_cases, tmp_path, capsys):
    assert main(["check", "--output", str(tmp_path / "report")]) == 0
    output, report = capsys.readouterr(), json.loads((tmp_path / "report").read_text())
    assert "decoding step" in output.err and "checks passed" in output.out
    assert report["target"] == _C.active_target() and "location" not in report
    assert all(row["error"] <= row["allowed"] for row in report["checks"])
    assert all(row["speedup"] > 0 for row in report["checks"] if row["route"] == "usual")


def test_a_fault_in_a_kernel_fails_it(few_cases, tmp_path, capsys):
    target = _C.active_target()
    _C.spoil_kernel()
    try:
        assert main(["check", "--output", str(tmp_path / "report")]) == 1
    finally:
        _C.select_target(target)
    assert (
        "FAILED decoding step, cpu, float32, usual route: wrong answer" in capsys.readouterr().out
    )


def test_a_route_that_fails_its_proof_fails_it(few_cases, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(check, "_routes", lambda case, dtype: ["tile"])
    _C.spoil_library_tile(True)
    try:
        assert main(["check", "--output", str(tmp_path / "report")]) == 1
    finally:
        _C.spoil_library_tile(False)
    assert "oneDNN's tile failed its proof" in capsys.readouterr().out


def test_a_report_that_cannot_be_written_is_named_at_once(tmp_path, capsys):
    assert main(["check", "--output", str(tmp_path / "absent/report")]) == 1
    assert "cannot write" in capsys.readouterr().err


@pytest.mark.full
@pytest.mark.parametrize("isa", [name for name in TARGETS if name != "wide"])
def test_it_passes_under_each_instruction_set(isa, tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "INTEL_EXT_ISA", isa)
    result = run("-m", "intel_ext", "check", "--output", tmp_path / "report")
    assert result.returncode == 0, result.stdout
