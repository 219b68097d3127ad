"""However an archive was made, it gains."""

import collections
import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from blocks import block, calibrate, conv, image, net, ops_run, runs_our_kernels, steps
from graphs import agree, boxes, frozen, reloaded, trace
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import python
from programs import random_block, sources
from reference import assert_close, assert_same
from torch import nn

import intel_ext

pytestmark = [
    pytest.mark.usefixtures("no_grad"),
    pytest.mark.filterwarnings(
        "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
    ),
]
NET = ["convolution+batch_norm+relu", "convolution+batch_norm+add+leaky_relu", "linear"]
STOCK = {"aten::batch_norm", "aten::relu", "aten::relu_", "aten::_convolution", "aten::conv2d"}


def warm_ops(script, *inputs):
    for _ in range(3):
        script(*inputs)
    return collections.Counter(ops_run(script, *inputs))


def test_optimizing_before_the_trace_fuses_as_much_as_after():
    x = image(1, 3, 64, 64)
    model = calibrate(timm.create_model("tf_mobilenetv3_small_100"), image(4, 3, 64, 64))
    before = reloaded(frozen(intel_ext.optimize(model), x))
    after = intel_ext.optimize(frozen(model, x))
    ours, best = warm_ops(before, x), warm_ops(after, x)
    assert ours["intel_ext::convolution"] == best["intel_ext::convolution"] >= 53
    assert not set(ours) & {*STOCK, "aten::hardswish_"}
    assert ours["intel_ext::match_layout"] <= best["intel_ext::match_layout"]
    for other in (x, image(2, 3, 49, 70)):
        torch.testing.assert_close(before(other), model(other), rtol=1e-3, atol=1e-4)


def untraceable(model):
    """Hooks keep the tracer from joining the steps of a block, and leave no mark in a trace."""
    for module in model.modules():
        if not isinstance(module, nn.Conv2d | nn.Linear):
            module.register_forward_hook(lambda *_: None)
    return model


@settings(max_examples=40)
@given(source=sources(), channels_last=st.booleans())
def test_a_finished_trace_matches_stock(source, channels_last):
    model, x = random_block(source, channels_last)
    agree(trace(intel_ext.optimize(untraceable(model)), x), model, x, calls=3)


@pytest.mark.parametrize(("folding", "norms"), [(True, 0), (False, 2)])
def test_a_trace_is_finished_only_as_its_switches_allow(folding, norms):
    model, x = untraceable(net()), image()
    script = trace(intel_ext.optimize(model, conv_bn_folding=folding), x)
    assert warm_ops(script, x)["aten::batch_norm"] == norms
    agree(script, model, x)


@pytest.mark.parametrize("make", [trace, lambda model, x: torch.jit.script(model)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_executor_fuses_an_archive_that_is_not_frozen(process_wide, make, layout):
    model, x = net(), image()
    script = reloaded(make(model, x))
    names = warm_ops(script, x)
    assert (names["intel_ext::convolution"], names["intel_ext::linear"]) == (2, 1)
    assert not set(names) & STOCK
    assert steps(script) == NET
    other = net().to(memory_format=layout)
    script.load_state_dict(other.state_dict())
    agree(script, other, x)


def test_a_result_s_layout_follows_weights_that_the_pass_could_not_see(process_wide):
    model, x = nn.Sequential(conv(), nn.ReLU(), conv()), image()
    script = trace(model, x)  # which shares the parameters
    agree(script, model, x)
    model[0].to(memory_format=torch.channels_last)
    assert not model(x).is_contiguous()
    agree(script, model, x, calls=1)
    assert runs_our_kernels(script, x)


@settings(max_examples=40)
@given(source=sources(), channels_last=st.booleans())
def test_random_blocks_that_are_not_frozen_match_stock(process_wide, source, channels_last):
    model, x = random_block(source, channels_last)
    agree(trace(model, x), model, x, calls=3)


@pytest.mark.parametrize("by_executor", [False, True])
def test_a_scripted_norm_is_fused_and_still_follows_its_mode(request, by_executor):
    model, x = net(), image()
    script = torch.jit.script(copy.deepcopy(model))
    if by_executor:
        script = reloaded(script)  # or every scripted `Net` would share its fused plan
        request.getfixturevalue("process_wide")
    else:
        script = intel_ext.optimize(script)
        agree(reloaded(script), model, x)
    assert not set(warm_ops(script, x)) & STOCK
    for training in (True, False):
        for contender in (script, model):
            contender.body.bn.train(training)
        agree(script, model, x, calls=2)
        assert_same(script.body.bn.running_mean, model.body.bn.running_mean)


def test_a_scripted_norm_still_checks_its_input_s_rank():
    script = intel_ext.optimize(torch.jit.script(net().stem))
    assert steps(script) == NET[:1]
    with pytest.raises(torch.jit.Error, match="expected 4D input"):
        script(image(8, 8, 5))


def mobile(s, x):
    y = F.hardswish(s.bn(s.a(x)))
    y = F.relu6(s.depthwise(y)) * F.hardsigmoid(s.b(F.adaptive_avg_pool2d(y, 1))) + x
    z = F.max_pool2d(torch.cat([y, s.grouped(y).clamp(-1.0, 0.5) * 2], 1), 2)
    return s.last(F.gelu(s.fc(z.mean((2, 3))))), y, x


@pytest.mark.parametrize("by_executor", [False, True])
def test_optimize_for_inference_is_undone(request, by_executor):
    layers = {"depthwise": conv(groups=8), "grouped": conv(groups=2)}
    model, x = block(mobile, fc=nn.Linear(16, 8), last=nn.Linear(8, 4), **layers), image()
    script = torch.jit.optimize_for_inference(trace(model, x))
    assert "prim::mkldnn_convolution" in str(script.graph)
    if by_executor:
        request.getfixturevalue("process_wide")
    else:
        script = reloaded(intel_ext.optimize(script))
    names = warm_ops(script, x)
    assert {"intel_ext::convolution", "intel_ext::linear"} <= set(names)
    assert not [name for name in names if "mkldnn" in name.lower() or "matmul" in name]
    agree(script, model, x)


def test_a_model_s_own_onednn_tensors_are_left_alone(process_wide):
    model, x = block(lambda s, x: s.a(x).to_mkldnn().relu()), image()
    script = frozen(model, x)
    assert "intel_ext::convolution" in warm_ops(script, x)
    assert script(x).is_mkldnn
    assert_close(script(x).to_dense(), model(x).to_dense())


@pytest.mark.parametrize("way", ["before", "after", "by the executor"])
def test_a_frozen_transformer_encoder_gets_our_kernels(request, route, way):
    route("intel_ext")
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), image(2, 20, 64)
    script = frozen(intel_ext.optimize(model) if way == "before" else model, x)
    if way == "by the executor":
        request.getfixturevalue("process_wide")
    script = reloaded(intel_ext.optimize(script) if way == "after" else script)
    names = warm_ops(script, x)
    assert (names["intel_ext::attention"], names["intel_ext::row_norm"]) == (2, 4)
    assert names["intel_ext::product"] + names["intel_ext::linear"] == 8
    agree(script, model, x)
    agree(script, model, image(3, 5, 64), calls=1)


def test_an_optimized_archive_holds_our_detection_ops(tmp_path):
    model, inputs = boxes()
    script = intel_ext.optimize(torch.jit.script(model))
    assert "torchvision::" not in str(script.graph)
    agree(script, model, *inputs)
    script.save(tmp_path / "ours.pt")
    torch.jit.script(model).save(tmp_path / "stock.pt")
    torch.save((inputs, model(*inputs)), tmp_path / "call.pt")
    # We are imported first here, and second in every other test.
    python(f"""
import torch, intel_ext
inputs, expected = torch.load("{tmp_path}/call.pt")
torch.testing.assert_close(torch.jit.load("{tmp_path}/ours.pt")(*inputs), expected)
assert not hasattr(torch.ops.torchvision, "nms")
import torchvision
assert torch.ops.torchvision.nms.overloads() == ["default"]
torch.testing.assert_close(torch.jit.load("{tmp_path}/stock.pt")(*inputs), expected)
""")


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("freeze", [False, True])
def test_explain_compares_with_the_stock_graph(process_wide, freeze, wrapped):
    model, x = net(), image()
    script = intel_ext.optimize((frozen if freeze else trace)(model, x), dtype=torch.bfloat16)
    subject = nn.Sequential(script) if wrapped else script
    error = (script(x) - model(x)).abs().max() / model(x).abs().max()
    names = ops_run(lambda: setattr(model, "report", intel_ext.explain(subject, x)))
    assert model.report.difference == pytest.approx(error.item(), rel=0.01)
    assert (model.report.dtype, error > 1e-4) == ("bfloat16", True)
    # Three calls of each come first, so that the timed ones run the executor's final plans.
    assert (names.count("aten::linear"), names.count("intel_ext::linear")) == (4, 6)
    assert runs_our_kernels(subject, x)


def test_explain_claims_no_comparison_where_there_is_no_stock_graph():
    x = image()
    report = intel_ext.explain(trace(intel_ext.optimize(net()), x), x)
    assert (report.stock_seconds, report.difference) == (None, None)
    assert "no stock graph" in str(report)


def test_explain_says_what_a_script_leaves_and_why():
    def forward(s, x):
        y = s.a(x)
        return y, s.bn(y), F.conv2d(x, s.b.weight * 2).tanh()

    script = trace(block(forward), image())
    report = intel_ext.explain(nn.ModuleDict({"part": intel_ext.optimize(script)}))
    assert [group.name for group in report.fused] == ["part.a"]
    assert [(left.name, left.type, left.reason) for left in report.left] == [
        ("part.bn", "aten::batch_norm", "its input has another reader"),
        ("part", "aten::_convolution", "its weight is computed, or passed in, on each call"),
        ("part", "aten::tanh", "it does not directly follow a fused layer"),
    ]
    assert not intel_ext.explain(script).optimized
