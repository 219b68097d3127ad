"""`lower`: exported programs that hold our ops."""

import pytest
import torch
import torch.nn.functional as F
from blocks import block, image, net, runs_our_kernels
from graphs import agree, bert, boxes, resnet50
from patterns import GROUPS
from reference import assert_same, rms_error
from torch import nn

import intel_ext

pytestmark = [
    pytest.mark.usefixtures("no_grad"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]


def lowered(model, *inputs, dtype=None, **settings):
    program = torch.export.export(model, tuple(x.clone() for x in inputs), **settings)
    return intel_ext.lower(program, dtype)


def targets(program):
    return [str(node.target) for node in program.graph.nodes if node.op == "call_function"]


@pytest.mark.parametrize("core", [False, True])
def test_it_saves_and_takes_the_shapes_that_the_program_took(tmp_path, core):
    model, free = net(), torch.export.Dim.DYNAMIC
    program = torch.export.export(model, (image(),), dynamic_shapes=[{0: free, 2: free}])
    program = program.run_decompositions() if core else program
    before = str(program)
    torch.export.save(intel_ext.lower(program), tmp_path / "net.pt2")
    assert str(program) == before
    loaded = torch.export.load(tmp_path / "net.pt2")
    assert [name.split(".")[1] for name in targets(loaded)] == [
        "convolution",
        "convolution",
        "mean",
        "linear",
    ]
    assert list(loaded.state_dict) == list(program.state_dict)
    module = loaded.module()
    for x in (image(), image(5, 8, 11, 5)):
        agree(module, model, x, calls=2)
        assert runs_our_kernels(module, x)
    assert intel_ext._C.kept_bytes(module.body.conv.weight) > 0
    module.load_state_dict((other := net()).state_dict())
    agree(module, other, image(), calls=1)


class Several(nn.Module):
    """One export is cheaper than one for each."""

    def __init__(self, forwards, **layers):
        super().__init__()
        self.blocks = nn.ModuleList(block(forward, **layers) for forward in forwards)

    def forward(self, x):
        return [part(x.clone()) for part in self.blocks]


def test_only_valid_groups_are_fused():
    model, x = Several([f for f, _ in GROUPS], other=nn.BatchNorm2d(8)).eval(), image()
    module = lowered(model, x).module()
    agree(module, model, x, calls=1)
    assert runs_our_kernels(module, x)


LAYOUTS = [
    lambda s, x: s.a(x).relu().view(2, -1),
    lambda s, x: s.fc(s.a(x).view(-1, 5)),
    lambda s, x: s.a(x).permute(0, 2, 3, 1),
    lambda s, x: s.a(x).sin().as_strided((4, 7), (9, 2), 3),
    lambda s, x: s.a(x)[:, 2:].as_strided((4, 7), (9, 2)) * 2,
    lambda s, x: s.a(x).split(3, 1),
    lambda s, x: s.a(x).view(torch.int32) * 0,
    lambda s, x: F.max_pool2d(s.a(x), 2, return_indices=True),
    lambda s, x: x.transpose(2, 3).contiguous().transpose(2, 3) + s.fc(x),
    lambda s, x: F.conv2d(x, s.a.weight, padding="same", dilation=2).tanh(),
    lambda s, x: F.conv_transpose2d(x, s.a.weight, None, 2, 1, 1, 1, 2).relu(),
    lambda s, x: F.conv1d(x[0].transpose(0, 1), s.a.weight[..., 0]).tanh(),
    lambda s, x: F.conv3d(x[..., None], s.a.weight[..., None]).relu(),
    lambda s, x: s.a(x[0]),
]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_whatever_can_tell_gets_stocks_layout(layout):
    forwards = LAYOUTS if layout == torch.contiguous_format else LAYOUTS[2:]
    model, x = Several(forwards, fc=nn.Linear(5, 5)).eval(), image().to(memory_format=layout)
    program = lowered(model, x)
    assert not [name for name in targets(program) if name.startswith("aten.conv")]
    agree(program.module(), model, x, calls=1)


def test_a_weight_that_the_program_writes_to_is_read_afresh():
    def forward(s, x):
        s.kernel.mul_(2)
        return F.conv2d(x, s.kernel).relu()

    models = [block(forward), block(forward)]
    for model in models:
        model.register_buffer("kernel", torch.linspace(-1, 1, 72).view(1, 8, 3, 3))
    agree(lowered(models[0], image()).module(), models[1], image())


def test_it_takes_a_dtype():
    model, x = net(), image(16, 8, 9, 9)
    result = lowered(model, x, dtype=torch.bfloat16).module()(x)
    with torch.autocast("cpu"):
        stock = model(x)
    assert result.dtype == torch.float32
    assert 1e-6 < rms_error(result, model(x)) < 1.25 * rms_error(stock, model(x))


def test_detection_ops_become_ours():
    model, inputs = boxes()
    program = lowered(model, *inputs)
    assert {"intel_ext.nms.default", "intel_ext.roi_align.default"} <= set(targets(program))
    agree(program.module(), model, *inputs, calls=1)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"lower: expected the ExportedProgram .* but got Net"):
        intel_ext.lower(net())
    with pytest.raises((TypeError, ValueError), match=r"lower: dtype"):
        lowered(net(), image(), dtype=torch.int8)


@pytest.mark.full
@pytest.mark.parametrize(("make", "dtype"), [(resnet50, None), (bert, torch.bfloat16)])
def test_aotinductor_runs_our_ops_and_takes_new_weights(tmp_path, make, dtype):
    model, x, other = make()
    free = torch.export.Dim.AUTO
    x = torch.cat([x, x])
    shapes = [dict.fromkeys({0, x.dim() - 2, x.dim() - 1}, free)]
    program = lowered(model, x, dtype=dtype, dynamic_shapes=shapes)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    package = torch._inductor.aoti_load_package(path)

    def check(stock, input):
        if dtype is None:
            assert_same(package(input), stock(input))
        else:
            assert 1e-6 < rms_error(package(input), stock(input)) < 1e-2

    check(model, other)
    check(model, x)
    assert runs_our_kernels(package, x)
    changed = make()[0]
    state = changed.state_dict() | dict(changed.named_buffers())
    package.load_constants(
        {n: state[n] for n in package.get_constant_fqns()}, check_full_update=True
    )
    check(changed, x)
