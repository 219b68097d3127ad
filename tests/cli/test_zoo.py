"""`intel-ext bench --zoo`, on entries that need no download."""

import copy
import json

import pytest
import torch
from claims import assert_claims_hold
from torch import nn

from intel_ext import explain, optimize
from intel_ext.cli import main
from intel_ext.cli.zoo_entries import ENTRIES, Entry, Workload, _untrained


def test_a_slice_gives_stocks_answers(capsys):
    assert main(["bench", "--zoo", "squeezenet1_1", "ssdlite*", "--rounds", "1", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["models"]
    assert [row["task"] for row in rows] == ["classification", "detection"]
    for row in rows:
        assert 0 < row["difference"] < 1e-3
        assert 0 < row["share"] < 1
        assert row["speedup"] == pytest.approx(row["stock_ms"] / row["optimized_ms"])


def test_every_family_of_torchvision_classifiers_is_there():
    from torchvision import models

    families = {
        name: models.get_model_builder(name).__module__ for name in models.list_models(models)
    }
    assert {families[name] for name in ENTRIES if name in families} == set(families.values())
    assert len(ENTRIES) >= 40


def test_a_head_of_zeros_hides_nothing(no_grad):
    head = nn.Linear(8, 8, bias=False)
    head.weight.zero_()
    assert head(_untrained(head, 8)).all()


def test_each_fault_is_told_in_its_row_and_the_rest_still_run(capsys, monkeypatch):
    x = torch.randn(4, 8)

    def add(name, call):
        entry = Entry("test", "test", lambda: Workload(nn.Linear(8, 8), "4x8", call))
        monkeypatch.setitem(ENTRIES, f"test:{name}", entry)

    def absent():
        raise OSError("no | network\nat all")

    monkeypatch.setitem(ENTRIES, "test:absent", Entry("test", "test", absent))
    add("raises", lambda model: model(x.T))
    add("values", lambda model: model(x) + explain(model).optimized)
    add("tokens", lambda model: (model(x), torch.tensor(explain(model).optimized)))
    add("right", lambda model: model(x))
    assert main(["bench", "--zoo", "test:*", "--rounds", "1"]) == 1
    lines = capsys.readouterr().out.splitlines()[2:]
    assert {line.replace(r"\|", "").count("|") for line in lines} == {9}
    errors = [line.removesuffix(" |").rpartition(" | ")[2] for line in lines[2:]]
    assert errors[0] == r"cannot be had: OSError: no \| network"
    assert errors[1].startswith("failed: RuntimeError")
    assert errors[2:] == [
        "wrong answer: the difference is above 0.001",
        "wrong answer: its tokens or labels are not stock's",
        "",
    ]


def test_a_bad_command_names_the_cause(capsys):
    for words, message in [
        (["resnet5000"], "the zoo has no 'resnet5000'; it has alexnet"),
        (["--batch", "2"], "takes no --dtype, --quantize, --train, --batch"),
    ]:
        assert main(["bench", "--zoo", *words]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.full  # some download a model
@pytest.mark.parametrize("name", ENTRIES)
def test_explain_fits_a_screen_and_its_claims_are_the_profilers(name, no_grad):
    class Called(Exception):
        pass

    def note(module, args, kwargs):
        raise Called(args, kwargs)

    workload = ENTRIES[name].build()
    hook = workload.model.register_forward_pre_hook(note, with_kwargs=True)
    with hook, pytest.raises(Called) as first_call:
        workload.call(workload.model.eval())
    model, (args, kwargs) = optimize(workload.model, inplace=True), first_call.value.args
    report = explain(model, *args, **kwargs)
    args, kwargs = copy.deepcopy((args, kwargs))
    assert_claims_hold(report, lambda: model(*args, **kwargs))
