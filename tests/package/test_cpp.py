"""C++ programs that link the library."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import skimage.data
import torch
import torch.nn.functional as F
import torchvision
from blocks import block, image, net, randomize
from graphs import boxes, trace
from paths import ROOT
from PIL import Image
from reference import assert_same, rms_error

import intel_ext

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
TORCH = Path(torch.__file__).parent


def call(*command, check=True, **environment):
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | environment, check=False
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def configure(source, build, prefix, *settings, check=True):
    policy = "-DCMAKE_POLICY_VERSION_MINIMUM=3.5"  # CMake 4 refuses older projects without it
    arguments = "-S", source, "-B", build, "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}", policy
    return call("cmake", *arguments, *settings, check=check)


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    build = tmp_path_factory.mktemp("consumer")
    output = configure(
        ROOT / "tests/cpp", build, intel_ext.cmake_prefix_path, "-DPACKAGE=intel_ext_pt_cpu"
    )
    assert "Found INTEL_EXT_PT_CPU: TRUE" in output.stdout
    call("cmake", "--build", build)
    return build


def photograph():
    square = torchvision.transforms.functional.to_tensor(skimage.data.chelsea())[None, :, :, 75:375]
    return torchvision.transforms.functional.normalize(
        F.adaptive_avg_pool2d(square, 224), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    )


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The folder with stock.pt, ours.pt and cat.ppm, and the logits that Python gets."""
    folder = tmp_path_factory.mktemp("files")
    torch.manual_seed(0)
    model, x = randomize(torchvision.models.resnet18()), photograph()
    Image.fromarray(skimage.data.chelsea()).save(folder / "cat.ppm")
    with torch.no_grad():
        for name, contender in (("stock", model), ("ours", intel_ext.optimize(model))):
            torch.jit.freeze(torch.jit.trace(contender, x, check_trace=False)).save(
                folder / f"{name}.pt"
            )
        return folder, model(x)[0]


def test_the_library_is_linked_and_needs_no_python(programs):
    libraries = call("ldd", programs / "classify").stdout
    assert "libintel-ext-pt-cpu.so => /" in libraries
    assert "not found" not in libraries
    names = [line.split()[0] for line in libraries.splitlines()]
    assert not [name for name in names if "python" in name or "torch_cuda" in name]


@pytest.mark.parametrize("archive", ["stock.pt", "ours.pt"])
def test_the_example_agrees_with_python(programs, files, archive):
    folder, logits = files
    lines = call(programs / "classify", folder / archive, folder / "cat.ppm").stdout.splitlines()
    values, classes = logits.topk(5)
    assert [int(line.split()[1]) for line in lines[:5]] == classes.tolist()
    assert [float(line.split()[3]) for line in lines[:5]] == pytest.approx(
        values.tolist(), rel=1e-4
    )


@pytest.fixture
def probe(programs, tmp_path):
    """Runs a script module or an archive in C++, and returns the lines printed and the result."""

    def run(script, inputs, *steps, **environment):
        archive = script if isinstance(script, Path) else tmp_path / "archive.pt"
        if archive is not script:
            script.save(archive)
        torch.save(inputs, tmp_path / "call.pt")
        output = call(programs / "probe", archive, tmp_path / "call.pt", *steps, **environment)
        return output.stdout.splitlines(), torch.load(tmp_path / "call.pt", weights_only=False)

    with torch.no_grad():
        yield run


def test_the_header_s_ops_agree_with_stock(programs):
    errors = list(map(float, call(programs / "probe").stdout.split()))
    assert errors == pytest.approx([0, 0, 0], abs=1e-4)


@pytest.mark.parametrize(("setting", "ours", "stock"), [("1", 20, 0), ("0", 0, 20)])
def test_linking_fuses_a_stock_archive_unless_turned_off(probe, files, setting, ours, stock):
    inputs = (image(1, 3, 64, 64),)
    ops, _ = probe(files[0] / "stock.pt", inputs, INTEL_EXT_JIT_FUSION=setting)
    assert (ops.count("intel_ext::convolution"), ops.count("aten::_convolution")) == (ours, stock)


@pytest.mark.parametrize("steps", [(), ("for-inference",)])
def test_linking_fuses_an_archive_that_is_not_frozen(probe, steps):
    model, x = net(), image()
    ops, result = probe(torch.jit.script(model), (x,), *steps)
    assert (ops.count("intel_ext::convolution"), ops.count("intel_ext::linear")) == (2, 1)
    assert "aten::batch_norm" not in ops
    assert_same(result, model(x))


def test_a_program_chooses_a_dtype_and_sees_what_was_fused(probe):
    model, x = net(), image()
    script = trace(model, x)
    lines, result = probe(script, (x,), "bf16", "explain", INTEL_EXT_JIT_FUSION="0")
    assert lines[:4] == [
        "3 fused groups, 0 ops left",
        "",
        "Fused",
        "  1 x convolution + batch_norm + add + leaky_relu, in BFloat16",
    ]
    assert result.dtype == torch.float32
    assert 1e-6 < rms_error(result, model(x)) < 1e-2
    lines, _ = probe(script, (x,), "explain", INTEL_EXT_JIT_FUSION="0")
    assert "  2 x aten::_convolution: it is not optimized, and fusion is off" in lines
    assert probe(script, (x,), "explain")[0][0] == "3 fused groups, 0 ops left"
    with pytest.raises(AssertionError, match="dtype must be Float, BFloat16 or Half, but got Char"):
        probe(script, (x,), "int8")


@pytest.mark.parametrize("step", ["none", "own-nms"])
def test_an_archive_with_torchvisions_ops_loads(probe, step):
    model, inputs = boxes()
    ops, result = probe(torch.jit.script(model), inputs, step)
    assert {"intel_ext::nms", "intel_ext::roi_align"} <= set(ops)
    assert ("own-nms" in ops) == (step == "own-nms")
    assert_same(result, model(*inputs))


class Overlap(torch.nn.Module):
    def forward(self, boxes, rotated: bool):
        return torchvision.ops.box_iou(boxes, boxes, "cxcywhr" if rotated else "xyxy")


def test_an_archive_needs_torchvision_only_for_the_branch_that_it_takes(probe):
    script, upright = torch.jit.script(Overlap()), torch.tensor([[0.0, 0, 2, 2], [1, 1, 3, 3]])
    assert_same(probe(script, (upright, False), "none")[1], script(upright, False))
    with pytest.raises(AssertionError, match="box_iou_rotated needs torchvision's library"):
        probe(script, (torch.ones(2, 5), True), "none")


@pytest.mark.full
@pytest.mark.parametrize("step", ["none", "optimize", "torchvision"])
def test_a_detector_runs_with_or_without_torchvisions_library(probe, step):
    detection = torchvision.models.detection
    backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    settings = {"min_size": 64, "max_size": 96, "rpn_post_nms_top_n_test": 20}
    model = detection.MaskRCNN(backbone, 3, box_detections_per_img=5, **settings).eval()
    steps = [step]
    if step == "torchvision":  # the one in its wheel needs Python's library
        steps = [*Path(torchvision.__file__).parent.glob("_C*.so")]
        steps.insert(
            0, Path(sysconfig.get_config_var("LIBDIR"), sysconfig.get_config_var("INSTSONAME"))
        )
    images = [torch.rand(3, 64, 80)]
    ops, (_, found) = probe(
        torch.jit.script(Detect(model)), (images[0],), *steps, LD_LIBRARY_PATH=str(TORCH / "lib")
    )
    assert ("intel_ext::roi_align" in ops) == (step != "torchvision")
    assert "intel_ext::convolution" in ops
    torch.testing.assert_close(found, model(images), rtol=1e-3, atol=1e-3)


class Detect(torch.nn.Module):
    def __init__(self, detector):
        super().__init__()
        self.detector = detector

    def forward(self, picture):
        return self.detector([picture])


@pytest.mark.parametrize(("bits", "is_kept"), [(1, False), (1 + 4096, True)])
def test_a_lowered_program_s_constants_are_packed_once(probe, bits, is_kept):
    def forward(s, x):
        return torch.ops.intel_ext.convolution(x, s.a.weight, auto_kernel=False, as_written=bits)

    model, x = block(forward), image()
    lines, result = probe(trace(model, x), (x,), "blobs", "double-blobs")
    assert (lines[0] != "kept 0") == is_kept
    assert_same(result, F.conv2d(x, 2 * model.a.weight))


@pytest.mark.full
def test_the_example_runs_a_package_with_no_library_path(files, tmp_path):
    torch.manual_seed(0)
    model, x = randomize(torchvision.models.resnet18()), photograph()
    program = intel_ext.lower(torch.export.export(model, (x,)))
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    (tmp_path / "half.pt2").write_bytes((tmp_path / "model.pt2").read_bytes()[:100_000])
    configure(ROOT / "examples/cpp", tmp_path, intel_ext.cmake_prefix_path)
    call("cmake", "--build", tmp_path)
    example, picture = tmp_path / "classify", files[0] / "cat.ppm"
    output = call(example, tmp_path / "model.pt2", picture, LD_LIBRARY_PATH="").stdout
    _, best, _, value = output.splitlines()[0].split()
    assert int(best) == files[1].argmax()
    assert float(value) == pytest.approx(files[1].max().item(), rel=1e-4)
    result = call(example, tmp_path / "half.pt2", picture, check=False)
    assert result.returncode == 1
    assert "half.pt2 did not load as an AOTInductor package" in result.stderr


def test_a_quantized_archive_gives_pythons_answers(programs, files, tmp_path):
    model, x = randomize(torchvision.models.resnet18()), photograph()
    with torch.no_grad():
        small = intel_ext.quantize(model, intel_ext.quantization.Static(), [x])
        torch.jit.freeze(torch.jit.trace(small, x)).save(tmp_path / "int8.pt")
        logits = small(x)[0].tolist()
    lines = call(programs / "classify", tmp_path / "int8.pt", files[0] / "cat.ppm").stdout
    _, best, _, value = lines.splitlines()[0].split()
    # The program resizes the picture itself, so a few roundings fall the other way.
    assert [float(value), logits[int(best)]] == pytest.approx([max(logits)] * 2, rel=0.02)


def test_bad_files_are_named(programs, files, tmp_path):
    archive, picture = files[0] / "stock.pt", files[0] / "cat.ppm"
    (tmp_path / "half.pt").write_bytes(archive.read_bytes()[:100_000])
    (tmp_path / "half.ppm").write_bytes(picture.read_bytes()[:1000])
    torch.save({"weight": torch.ones(2)}, tmp_path / "weights.pt")
    for arguments, message in [
        ((tmp_path / "missing.pt", picture), "cannot open"),
        ((tmp_path / "half.pt", picture), "half.pt is cut short, or is not a TorchScript archive"),
        ((tmp_path / "weights.pt", picture), "is not a TorchScript archive"),
        ((picture, picture), "is not a TorchScript archive"),
        ((archive, archive), "not a binary PPM"),
        ((archive, tmp_path / "half.ppm"), "half.ppm is cut short"),
    ]:
        result = call(programs / "classify", *arguments, check=False)
        assert result.returncode == 1
        assert message in result.stderr


def test_it_answers_to_ipex_and_offers_a_modern_target(tmp_path):
    for source, settings in (("tests/cpp", ["-DPACKAGE=IPEX"]), ("examples/cpp", [])):
        build = tmp_path / source
        configure(ROOT / source, build, intel_ext.cmake_prefix_path, *settings)
        assert "libintel-ext-pt-cpu.so" in (build / "build.ninja").read_text()


def libtorch_folder(folder):
    """A libtorch of its own, made of links to the installed torch."""
    for part in ("lib", "include"):
        (folder / part).mkdir(parents=True)
        for entry in (TORCH / part).iterdir():
            (folder / part / entry.name).symlink_to(entry)
    (folder.parent / "nvidia").symlink_to(TORCH.parent / "nvidia")  # where its CUDA build looks
    return folder


@pytest.mark.full
def test_it_builds_and_installs_into_a_libtorch_folder(files, tmp_path):
    libtorch = libtorch_folder(tmp_path / "lib torch")
    configure(ROOT, tmp_path / "library", libtorch)
    call("cmake", "--build", tmp_path / "library", "--target", "install", "-j", str(os.cpu_count()))
    shutil.rmtree(tmp_path / "library")
    configure(ROOT / "examples/cpp", tmp_path / "example", libtorch)
    call("cmake", "--build", tmp_path / "example")
    assert (
        f"{libtorch}/lib/libintel-ext-pt-cpu.so"
        in call("ldd", tmp_path / "example/classify").stdout
    )
    output = call(tmp_path / "example/classify", files[0] / "ours.pt", files[0] / "cat.ppm").stdout
    assert output.startswith(f"class {files[1].argmax()} ")


def test_another_libtorch_is_refused(tmp_path):
    header = tmp_path / "libtorch/include/torch/headeronly/version.h"
    header.parent.mkdir(parents=True)
    header.write_text(
        "".join(f"#define TORCH_VERSION_{part} 9\n" for part in ("MAJOR", "MINOR", "PATCH"))
    )
    (tmp_path / "libtorch/lib").mkdir()
    (tmp_path / "libtorch/lib/libtorch_cpu.so").touch()
    prefixes = f"{intel_ext.cmake_prefix_path};{tmp_path / 'libtorch'}"
    result = configure(ROOT / "examples/cpp", tmp_path / "build", prefixes, check=False)
    assert "holds torch 9.9.9" in " ".join(result.stderr.split())
