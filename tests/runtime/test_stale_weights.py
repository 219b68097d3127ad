"""A packed copy is never trusted while its weight may change unseen, and is kept otherwise."""

import threading
import time

import numpy as np
import pytest
import safetensors.torch
import torch
from blocks import conv, image
from processes import python
from reference import assert_same
from torch import nn
from torch.utils.dlpack import to_dlpack

import intel_ext
from intel_ext import _C

pytestmark = pytest.mark.usefixtures("no_grad")

VIEWS = {
    "numpy": lambda w: w.detach().numpy(),
    "numpy, forced": lambda w: w.numpy(force=True)[:4],
    "asarray": lambda w: np.asarray(w.data),
    "dlpack": lambda w: np.from_dlpack(w.detach()),
    "dlpack of a frozen weight": lambda w: torch.from_dlpack(w.requires_grad_(False)),
    "capsule": lambda w: torch.from_dlpack(to_dlpack(w)),
}


def pair():
    model = nn.Sequential(conv(), nn.ReLU(), conv(), nn.Linear(5, 7))
    return model, intel_ext.optimize(model)


def assert_agree(model, optimized):
    x = image()
    for _ in range(3):  # the third repeats the steps of the second
        assert_same(optimized(x), model(x))


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("layer", [0, 3])
@pytest.mark.parametrize("view", VIEWS)
def test_a_write_through_another_librarys_view_takes_effect(view, layer, warm):
    model, optimized = pair()
    if warm:
        assert_agree(model, optimized)
    weight, held = optimized[layer].weight, optimized.state_dict()
    lent = VIEWS[view](weight)
    for _ in range(2):
        assert_agree(model, optimized)
        lent *= -2
        model.load_state_dict(held)
    del lent
    assert_agree(model, optimized)
    assert _C.kept_bytes(weight) > 0


def test_a_view_from_before_the_import_is_seen():
    script = """
import numpy, torch
model = torch.nn.Sequential(*(torch.nn.Conv2d(8, 8, 1, bias=False) for _ in range(4)))
del model[3].weight
model[3].register_buffer("weight", torch.randn(8, 8, 1, 1))
x = torch.ones(1, 8, 1, 1)
views = model[0].weight.detach().numpy(), numpy.from_dlpack(model[1].weight.detach())
views += (model[3].weight.numpy(),)
held = model[2].state_dict()
import intel_ext
torch.set_grad_enabled(False)
intel_ext.optimize(model, inplace=True)
for view in views:
    before = model(x)
    view *= 2
    print(torch.equal(model(x), 2 * before))
print(intel_ext.explain(model[2]).bytes_added > 0)
"""
    assert python(script).split() == ["True"] * 4


def test_a_held_state_dict_costs_no_copy(tmp_path):
    model, optimized = pair()
    held = optimized.state_dict()
    optimized.load_state_dict(model.state_dict())
    torch.save(held, tmp_path / "weights.pt")
    safetensors.torch.save_file(held, tmp_path / "weights.safetensors")
    assert_agree(model, optimized)
    assert all(_C.kept_bytes(optimized[layer].weight) for layer in (0, 2, 3))


def test_weights_stay_linked_to_an_array_and_to_views_of_a_mapped_file(tmp_path):
    model, optimized = pair()
    safetensors.torch.save_file(model.state_dict(), tmp_path / "weights.safetensors")
    loaded = safetensors.torch.load_file(tmp_path / "weights.safetensors")
    array = model[2].weight.detach().numpy().copy()
    optimized.load_state_dict(loaded | {"2.weight": torch.from_numpy(array)}, assign=True)
    intel_ext.optimize(optimized, torch.optim.SGD(optimized.parameters()))
    assert_agree(model, optimized)
    assert _C.kept_bytes(optimized[0].weight) > 0
    array *= 2
    loaded["0.weight"].neg_()
    model[2].weight.mul_(2), model[0].weight.neg_()
    assert_agree(model, optimized)


@pytest.mark.parametrize(
    "write",
    [lambda weight, new: weight.detach().copy_(new), lambda weight, new: weight.data.copy_(new)],
    ids=["versioned", "through data"],
)
def test_a_write_while_another_thread_serves_takes_effect(write):
    model = nn.Conv2d(384, 384, 3)
    optimized, x = intel_ext.optimize(model), image(1, 384, 3, 3)

    @torch.no_grad()
    def serve():
        while not done.is_set():
            optimized(x)

    optimized(x)
    for attempt in range(20):
        model.weight.normal_()
        done = threading.Event()
        (server := threading.Thread(target=serve)).start()
        time.sleep(attempt / 4000)
        write(optimized.weight, model.weight)
        done.set()
        server.join()
        assert_same(optimized(x), model(x))


def test_a_copy_is_kept_again_once_another_threads_writes_have_ended():
    model, optimized = pair()
    assert_agree(model, optimized)
    (
        loader := threading.Thread(target=optimized.load_state_dict, args=[model.state_dict()])
    ).start()
    loader.join()
    assert_agree(model, optimized)
    time.sleep(1)
    assert_agree(model, optimized)
    assert _C.kept_bytes(optimized[0].weight) > 0
