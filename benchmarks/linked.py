"""Times examples/cpp on a stock frozen ResNet-50 archive, linked with the library and not."""

import statistics
import subprocess
import tempfile
from pathlib import Path

import torch
import workloads
from PIL import Image

import intel_ext
from intel_ext.cli.info import cpu_name

SOURCE = Path(__file__).parents[1] / "examples/cpp/classify.cpp"
PROJECT = f"""
cmake_minimum_required(VERSION 3.18)
project(linked LANGUAGES CXX)
find_package(intel_ext_pt_cpu REQUIRED)
add_library(program OBJECT "{SOURCE}")
target_link_libraries(program PUBLIC intel_ext::libtorch)
add_executable(unlinked)
target_link_libraries(unlinked program)
add_executable(linked)
target_link_libraries(linked program intel_ext::pt_cpu)
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():

        def call(*command: str) -> str:
            return subprocess.check_output(command, cwd=folder, text=True)

        model, input = workloads.load("resnet50-b1")
        torch.jit.freeze(torch.jit.trace(model, input)).save(Path(folder, "model.pt"))
        Image.effect_noise((224, 224), 64).convert("RGB").save(Path(folder, "image.ppm"))
        Path(folder, "CMakeLists.txt").write_text(PROJECT)
        call("cmake", ".", "-GNinja", f"-DCMAKE_PREFIX_PATH={intel_ext.cmake_prefix_path}")
        call("cmake", "--build", ".")

        times: dict[str, list[float]] = {"unlinked": [], "linked": []}
        for _ in range(7):
            for program, found in times.items():
                last_line = call(f"./{program}", "model.pt", "image.ppm").splitlines()[-1]
                found.append(float(last_line.split()[0]))

    print(f"{cpu_name()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for program, found in times.items():
        print(f"{program:10}{statistics.median(found):7.1f} ms")
    ratios = [a / b for a, b in zip(*times.values(), strict=True)]
    print(f"speed-up  {statistics.median(ratios):7.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
