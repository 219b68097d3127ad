"""`tune`, and IPEX's `autotune`. Time is played by a count of bytes, so that no test is timed."""

import time

import pytest
import torch
from quantizing import schemes
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import intel_ext
from intel_ext.inspection.difference import relative_rms
from intel_ext.optimize import defaults
from intel_ext.quantization import Static, autotune, convert, prepare, search

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture(autouse=True)
def smaller_is_faster(monkeypatch):
    def turn(self, model):
        return sum(t.nbytes for t in (*model.parameters(), *model.buffers())) * 1e-9

    monkeypatch.setattr(search.Search, "_turn", turn)


def mlp(fragile=False):
    model = nn.Sequential(*(m for _ in range(5) for m in (nn.Linear(256, 256), nn.Tanh()))).eval()
    if fragile:  # the others of each group are lost beside a weight that meets a zero
        model[0].weight[:, ::16] = 30
    return model


def batches(count=4):
    return [torch.randn(16, 256).index_fill(1, torch.arange(0, 256, 16), 0) for _ in range(count)]


@pytest.mark.parametrize(("budget", "scheme"), [(0.02, "int8"), (0.5, "int4")])
def test_it_returns_the_fastest_within_the_budget_and_the_line_that_rebuilds_it(
    capsys, budget, scheme
):
    model, inputs, (unseen,) = mlp(), batches(), batches(1)
    tuned = intel_ext.tune(model, inputs, budget)
    assert not schemes(model) and len(schemes(tuned)) == 5
    assert all(scheme in own for own in schemes(tuned).values())
    assert 0 < relative_rms(tuned(unseen), model(unseen)) <= budget
    output = capsys.readouterr()
    assert "trying Dynamic" in output.err and output.out.count("chosen") == 1
    scope = {"intel_ext": intel_ext, "torch": torch, "model": model, "inputs": inputs}
    exec(output.out.splitlines()[-1], scope)
    assert torch.equal(scope["model"](unseen), tuned(unseen))


def test_it_leaves_the_most_sensitive_layer_in_floats():
    model, (unseen,) = mlp(fragile=True), batches(1)
    tuned = intel_ext.tune(model, batches(), 0.02)
    assert [*schemes(tuned)] == ["2", "4", "6", "8"]
    assert relative_rms(tuned(unseen), model(unseen)) <= 0.02


def test_if_nothing_qualifies_it_returns_the_float_model_and_says_so(capsys):
    model, inputs = mlp(), batches(2)
    tuned = intel_ext.tune(model, inputs, 1e-7)
    assert "No lower precision keeps the budget" in capsys.readouterr().out
    assert tuned is not model and relative_rms(tuned(inputs[0]), model(inputs[0])) < 1e-5


def test_a_precision_that_the_metric_refuses_is_named(capsys):
    def metric(model):
        if "int4 weight" in schemes(model).values():
            raise ValueError("the input contains NaN")
        return 1

    intel_ext.tune(mlp(), batches(), metric=metric)
    lines = capsys.readouterr().out.splitlines()
    (line,) = (line for line in lines if line.startswith("WeightOnly(4)"))
    assert line.endswith("was left out: the input contains NaN")


def test_a_metric_takes_the_errors_place():
    def metric(model):
        return 1 - 0.5 * ("int4 weight" in schemes(model).values())

    found = schemes(intel_ext.tune(mlp(fragile=True), batches(), metric=metric)).values()
    assert len(found) == 5 and all("int8" in scheme for scheme in found)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None,), "needs some batches"),
        (([],), "needs some batches"),
        (([torch.ones(2, 3)],), "batch 0 failed"),
        ((batches(1), -1), "max_error must be"),
        ((batches(1), 0.1, "top-1"), "metric must be"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        intel_ext.tune(mlp(), *arguments)


@pytest.mark.parametrize("way", ["loader", "function", "prepared"])
def test_autotune_gives_a_prepared_model_that_keeps_the_criterion(way):
    model, x = mlp(fragile=True), torch.cat(batches())
    data = {"calib_dataloader": DataLoader(TensorDataset(x, x[:, 0]), batch_size=16)}
    tuned = autotune(
        prepare(model, Static()) if way == "prepared" else model,
        **{"calib_func": lambda m: m(x)} if way == "function" else data,
        eval_func=lambda candidate: 1 - relative_rms(candidate(x), model(x)),
        accuracy_criterion={"absolute": 0.04},
    )
    small = convert(tuned)
    assert schemes(small) and "0" not in schemes(small)
    assert relative_rms(small(x), model(x)) <= 0.04


class Awkward(nn.Module):
    """It masks an output, draws noise, and keeps state."""

    def __init__(self):
        super().__init__()
        self.layers, self.calls = mlp(), nn.Buffer(torch.zeros(()))

    @torch.no_grad()
    def forward(self, x, noise=0.1):
        self.calls += 1
        y = self.layers(x)
        return (y + noise * torch.randn_like(y)).index_fill(1, torch.tensor([0]), -1e4)


def test_a_mask_noise_state_and_switches_do_not_mislead_it(capsys):
    tuned = intel_ext.tune(intel_ext.optimize(Awkward(), weights_prepack=False), batches(), 0.01)
    assert {*schemes(tuned).values()} and all("int8" in s for s in schemes(tuned).values())
    assert tuned.calls == 0 and "weights_prepack=False" in capsys.readouterr().out
    assert search.switches_of(tuned) == {"weights_prepack": False}
    with pytest.raises(ValueError, match="quantized already"):
        intel_ext.tune(tuned, batches())


def test_a_config_that_refuses_the_inputs_is_left_out(capsys):
    inputs = batches(3)
    inputs[1][0, 1] = torch.nan
    assert schemes(intel_ext.tune(mlp(), inputs, 0.05))
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "Static" in line)
    assert line.startswith("Static() was left out:") and "NaN or infinity" in line


def test_autotune_takes_a_decorated_forward_and_a_list_of_alphas():
    def calibrate(model):
        model(batches(1)[0], noise=0)

    settings = {"smoothquant_args": {"alpha": [0.4, 0.6]}, "accuracy_criterion": {"relative": 0.2}}
    assert schemes(convert(autotune(Awkward(), calib_func=calibrate, **settings)))


def returning(outputs):
    class Model(nn.Sequential):
        def forward(self, x):
            return outputs(x, super().forward(x))

    return Model(*mlp())


@pytest.mark.parametrize(
    "hold",
    [
        lambda y: torch.distributions.Normal(y, 1),
        torch.Tensor.tolist,
        torch.Tensor.numpy,
        lambda y: {"score": y[0, 0].item()},
    ],
)
def test_an_output_counts_whatever_holds_it(hold):
    model = returning(lambda x, y: (hold(y), x.mean()))
    assert not schemes(intel_ext.tune(model, batches(1), 1e-4))


def test_a_constant_beside_labels_is_nothing_to_compare():
    model = returning(lambda x, y: {"labels": y.argmax(1), "threshold": 0.5})
    with pytest.raises(ValueError, match="pass a metric"):
        intel_ext.tune(model, batches(1))


def test_a_timing_among_the_outputs_is_no_error():
    start = time.perf_counter()
    model = returning(lambda x, y: {"logits": y, "seconds": time.perf_counter() - start})
    trial, _ = search.Search("tune", model, batches(1), 0.05, None).attempt(
        search.Recipe(torch.float16)
    )
    assert trial.qualifies
    assert intel_ext.explain(intel_ext.optimize(model), *batches(1)).difference < 1e-4


def test_nested_lists_have_the_error_of_their_tensor():
    exact = torch.randn(256, 1).double()
    near = exact + 1e-3 * torch.randn(256, 1)
    assert relative_rms(near.tolist(), exact.tolist()) == relative_rms(near, exact)


def test_outputs_may_be_linked_or_answer_to_any_name():
    class Cell:
        def __getattr__(self, name):
            if name.startswith("__"):
                raise AttributeError(name)
            raise KeyError(name)

    def cells(value):
        made = [Cell() for _ in range(20)]
        for cell in made:
            cell.neighbours, cell.value = list(made), torch.tensor(value)
        return made

    assert relative_rms(cells(3.0), cells(2.0)) == 0.5


def test_an_infinite_score_does_not_win():
    def metric(model):
        return torch.inf if schemes(model) else 1

    assert not schemes(intel_ext.tune(mlp(), batches(1), metric=metric))


def test_an_exported_model_and_a_coarse_math_mode_are_refused(monkeypatch):
    with pytest.raises(TypeError, match="tune first"):
        intel_ext.tune(torch.export.export(mlp(), (*batches(1),)).module(), batches(1))
    monkeypatch.setattr(defaults, "fp32_mode", "BF32")
    with pytest.raises(ValueError, match="set_fp32_math_mode set BF32"):
        intel_ext.tune(mlp(), batches(1))
