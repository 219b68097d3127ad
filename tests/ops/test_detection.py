"""ROIAlign, NMS and frozen norms, against torchvision."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from blocks import block, image, ops_run, runs_our_kernels, steps
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import DTYPES, assert_close, assert_same
from strategies import LAYOUTS, size, tensor
from torch import nn
from torchvision import ops as theirs
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

import intel_ext
from intel_ext import ops as ours

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def random_boxes(count, extent, whole=False, ordered=True):
    corners = torch.rand(count, 2, 2) * 1.4 * extent - 0.2 * extent
    corners = corners.round() if whole else corners
    return (corners.sort(1).values if ordered else corners).flatten(1)


def pooled_and_gradient(function, x, *arguments):
    x = x.detach().requires_grad_()
    pooled = function(x, *arguments)
    upstream = torch.randn(pooled.shape, generator=torch.Generator().manual_seed(1))
    return pooled, *torch.autograd.grad(pooled, x, upstream.bfloat16().half().to(x.dtype))


@settings(max_examples=80)
@given(data=st.data(), flags=st.lists(st.booleans(), min_size=3, max_size=3))
def test_roi_align(target, threads, data, flags):
    torch.manual_seed(0)
    threads(data.draw(st.sampled_from([1, 2, 5])))
    aligned, whole, as_list = flags
    shape = [data.draw(s) for s in (size((1, 3)), size((1, 9), (60, 150)), *[size((1, 40))] * 2)]
    x = tensor(shape, data.draw(st.sampled_from(LAYOUTS)), data.draw(st.sampled_from(DTYPES)))
    ratio, count = data.draw(st.integers(-1, 3)), data.draw(size((1, 2), (3, 30)))
    # With adaptive sampling, torchvision cannot allocate for a box that is inside out.
    boxes = [random_boxes(count, 2 * max(shape[2:]), whole) for _ in x]
    if ratio > 0 or not aligned:
        boxes[0][0] = boxes[0][0, [2, 3, 0, 1]]
    rois = boxes if as_list else theirs._utils.convert_boxes_to_roi_format(boxes).flip(0)
    rest = rois, (data.draw(size((1, 7))), data.draw(size((1, 7)))), 0.5, ratio, aligned
    actual = pooled_and_gradient(ours.roi_align, x, *rest)
    assert actual[0].is_contiguous()
    assert actual[0].dtype == x.dtype
    for pair in zip(actual, pooled_and_gradient(theirs.roi_align, x.float(), *rest), strict=True):
        assert_close(*pair)


def test_the_backward_pass_is_the_same_on_any_number_of_threads(threads):
    x, results = torch.randn(2, 64, 20, 20), []
    boxes = [random_boxes(200, 20) for _ in x]
    for count in (1, 2, 7):
        threads(count)
        results.append(pooled_and_gradient(ours.roi_align, x, boxes, 7)[1])
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.mark.parametrize("ratio", [-1, 2])
def test_boxes_that_are_far_away_vast_or_not_finite(ratio):
    x = torch.randn(1, 3, 9, 9)
    far = torch.tensor([[0, 50, 50, 60, 60], [0, -300, -200, 400, 300], [0, 4, 4, 4, 4.0]])
    assert_same(ours.roi_align(x, far, 3, 1, ratio), theirs.roi_align(x, far, 3, 1, ratio))
    # Here torchvision reads out of bounds, or runs out of memory.
    wild = torch.tensor([[0, 1, 1, 1e9, 1e9], [0, 1, 1, torch.inf, 5], [0, torch.nan, 1, 5, 5]])
    pooled, _ = pooled_and_gradient(ours.roi_align, x, wild, 3, 1.0, ratio)
    assert pooled[0].abs().max() < 1e-9
    assert pooled[1:].isnan().flatten(1).any(1).all() if ratio > 0 else not pooled[1:].any()


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_a_nan_in_the_first_pixel_reaches_bins_beyond_the_image_as_in_torchvision(target, layout):
    x = tensor([1, 3, 9, 9], layout)
    x[0, 1, 0, 0] = torch.nan
    inside, right, below = [0, 3, 3, 7, 7.0], [0, 3, 3, 20, 7], [0, 3, 3, 7, 20]
    arguments = x, torch.tensor([inside, right, below]), 3, 1.0, 2
    expected = theirs.roi_align(*arguments)
    assert expected.isnan().flatten(1).any(1).tolist() == [False, True, True]
    torch.testing.assert_close(ours.roi_align(*arguments), expected, equal_nan=True)


def test_roi_align_passes_opcheck_and_gradcheck():
    x, rois = torch.randn(2, 3, 6, 7), torch.tensor([[1, 0.3, 1, 5.2, 4], [0, 2, 2, 9, 3.5]])
    for input in (x, x.contiguous(memory_format=torch.channels_last).requires_grad_()):
        torch.library.opcheck(torch.ops.intel_ext.roi_align.default, (input, rois, 1.0, 2, 3))
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(
            lambda t: ours.roi_align(t, rois, 2), x.double().requires_grad_(), fast_mode=True
        )
    boxes, scores = random_boxes(9, 9), torch.rand(9)
    torch.library.opcheck(torch.ops.intel_ext.nms.default, (boxes, scores, 0.3))
    torch.library.opcheck(
        torch.ops.intel_ext.batched_nms.default, (boxes, scores, scores > 0.5, 0.3)
    )


@settings(max_examples=60)
@given(
    count=size((0, 20), (21, 1500)),
    extent=st.sampled_from([4, 30, 500]),
    threshold=st.sampled_from([-1, 0, 0.1, 0.2, 1 / 3, 0.5, 0.7, 1]),
    flags=st.lists(st.booleans(), min_size=3, max_size=3),
)
def test_nms_gives_torchvisions_very_indices(target, count, extent, threshold, flags):
    torch.manual_seed(count)
    boxes, scores = random_boxes(count, extent, *flags[:2]), torch.rand(count).round(decimals=1)
    classes = torch.randint(4, (count,))
    if flags[2] and count > 9:
        boxes[3, 0], boxes[5, 3], boxes[7, 2], scores[2] = (
            torch.nan,
            torch.inf,
            torch.nan,
            torch.nan,
        )
    assert torch.equal(ours.nms(boxes, scores, threshold), theirs.nms(boxes, scores, threshold))
    call = boxes, scores, classes, threshold
    assert torch.equal(ours.batched_nms(*call), theirs.batched_nms(*call))


def test_no_boxes_give_no_results():
    x = torch.randn(2, 3, 5, 5)
    for boxes in (torch.zeros(0, 5), [], [torch.zeros(0, 4)] * 2):
        pooled, gradient = pooled_and_gradient(ours.roi_align, x, boxes, 2)
        assert pooled.shape == (0, 3, 2, 2)
        assert not gradient.any()


@pytest.mark.parametrize(
    ("rois", "bins", "message"),
    [
        ([[2, 0, 0, 1, 1]], 2, "box 0 has batch index 2, but the input has 2 images"),
        ([[0] * 5, [-1, 0, 0, 1, 1]], 2, "box 1 has batch index -1"),
        ([[torch.nan, 0, 0, 1, 1]], 2, "batch index nan"),
        ([[0, 0, 1, 1]], 2, r"boxes of shape \[count, 5\]"),
        ([[0] * 5], 0, "an output size above 0"),
        ([[0] * 5], 2**31, "more memory than this machine has"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_bad_boxes_are_named(rois, bins, message, dtype):
    with pytest.raises((IndexError, RuntimeError), match=message):
        ours.roi_align(torch.ones(2, 3, 4, 4, dtype=dtype), torch.tensor(rois, dtype=dtype), bins)


def test_they_can_be_scripted():
    x, boxes, scores = torch.randn(1, 4, 9, 9), random_boxes(6, 9), torch.rand(6)
    for bins in (3, (2, 3)):
        scripted = torch.jit.script(intel_ext.nn.RoIAlign(bins, 1, 2, True))
        assert_same(scripted(x, [boxes]), theirs.RoIAlign(bins, 1, 2, True)(x, [boxes]))
    assert_same(torch.jit.script(ours.nms)(boxes, scores, 0.2), theirs.nms(boxes, scores, 0.2))


def test_torchvisions_ops_are_taken_over_only_where_asked():
    def run():
        pooled_and_gradient(theirs.roi_align, x, [boxes], 2)
        theirs.nms(boxes, boxes[:, 0], 0.5)

    x, boxes = torch.randn(1, 4, 9, 9), random_boxes(6, 9)
    names = {"intel_ext::roi_align", "intel_ext::_roi_align_backward", "intel_ext::nms"}
    with intel_ext.overrides():
        assert names <= set(ops_run(run))
    assert not names & set(ops_run(run))


class Divided(theirs.FrozenBatchNorm2d):
    def forward(self, x):
        w, b, m, v = (
            t[None, :, None, None]
            for t in (self.weight, self.bias, self.running_mean, self.running_var)
        )
        return w * (x - m) / torch.sqrt(1e-3 + v) + b


class Unlike(theirs.FrozenBatchNorm2d):
    def forward(self, x):
        w, b, m, v = (
            t.view(1, -1, 1, 1)
            for t in (self.weight, self.bias, self.running_mean, self.running_var)
        )
        return w * (x - m) / (v.sqrt() + 1e-5) + b


class Interrupted(theirs.FrozenBatchNorm2d):
    def forward(self, x):
        w, b, m, v = (
            t.view(1, -1, 1, 1)
            for t in (self.weight, self.bias, self.running_mean, self.running_var)
        )
        centred = x - m
        x.mul_(2)
        return w * centred / (v + 1e-5).sqrt() + b


def with_norm(kind, channels=8):
    norm = kind(channels)
    for buffer in norm.buffers():
        buffer.uniform_(0.5, 1.5)
    return block(lambda self, x: self.b((self.norm(self.a(x)) + x).relu()), norm=norm)


@pytest.mark.parametrize(
    "kind",
    [
        theirs.FrozenBatchNorm2d,
        DetrFrozenBatchNorm2d,
        intel_ext.nn.FrozenBatchNorm2d,
        Divided,
        Unlike,
    ],
)
def test_a_frozen_norm_is_known_by_what_it_computes(kind):
    model, x = with_norm(kind), image()
    optimized = intel_ext.optimize(model)
    assert ("conv2d+batch_norm+add+relu" in steps(optimized, x)) == (kind is not Unlike)
    for contender in (model, optimized):
        contender.norm.running_var.add_(1)
    assert_same(*(pooled_and_gradient(contender, x) for contender in (optimized, model)))


def test_a_frozen_norm_broadcasts_and_promotes_as_written(no_grad):
    for model, x in ((with_norm(Divided, 1), image()), (with_norm(Divided), image(8, 6, 5))):
        assert_same(intel_ext.optimize(model)(x), model(x))
    model = nn.Sequential(model.a, model.norm)
    with torch.autocast("cpu"):
        assert intel_ext.optimize(model)(image()).dtype == model(image()).dtype == torch.float32


def test_a_frozen_norm_reads_its_input_before_a_write_to_it(no_grad):
    model, x = with_norm(Interrupted), image()
    assert_same(intel_ext.optimize(model)(x), model(x))


def test_a_frozen_norm_reads_its_statistics_before_a_norm_in_training_updates_them(no_grad):
    def forward(self, x):
        y, bn = self.a(x), self.bn
        w, b, m, v = (
            t.view(1, -1, 1, 1) for t in (bn.weight, bn.bias, bn.running_mean, bn.running_var)
        )
        scaled = w * (y - m) / (v + 1e-5).sqrt()
        updated = F.batch_norm(x, bn.running_mean, bn.running_var, training=True)
        return scaled + b, updated

    model, x = block(forward), image() + 3
    optimized = intel_ext.optimize(model)
    assert_same(optimized(x), model(x))
    assert runs_our_kernels(optimized, x)


def test_our_frozen_norm_loads_a_batch_norm():
    norm, frozen = block(None).bn, intel_ext.nn.FrozenBatchNorm2d(8)
    frozen.load_state_dict(norm.state_dict())
    assert torch.equal(frozen.train()(x := image()), norm(x))


@pytest.mark.parametrize("name", ["maskrcnn", "fasterrcnn", "retinanet"])
def test_torchvisions_detectors(no_grad, name):
    detection = torchvision.models.detection
    backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    settings = {"num_classes": 3, "min_size": 64, "max_size": 96}
    if name == "retinanet":
        model = detection.RetinaNet(backbone, score_thresh=0, detections_per_img=5, **settings)
    else:
        kind = detection.MaskRCNN if name == "maskrcnn" else detection.FasterRCNN
        model = kind(backbone, rpn_post_nms_top_n_test=20, box_detections_per_img=5, **settings)
    optimized, x = intel_ext.optimize(model.eval()), [torch.rand(3, 64, 80)]
    torch.testing.assert_close(optimized(x), model(x), rtol=1e-3, atol=1e-3)
    names = ops_run(optimized, x)
    assert "intel_ext::nms" in names
    assert "aten::rsqrt" not in names
    assert ("intel_ext::roi_align" in names) == (name != "retinanet")
