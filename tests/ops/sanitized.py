"""Shows that `make sanitize` is watching our kernels. Nothing else collects this file."""

from processes import run

OVERRUN = """
import ctypes, torch, intel_ext
intel_ext._C.force_route("intel_ext")
weight = torch.ones(8, 64)
too_long = (ctypes.c_float * (9 * 64)).from_address(weight.data_ptr())
weight_and_more = torch.frombuffer(too_long, dtype=torch.float32).view(9, 64)
torch.ops.intel_ext.linear(torch.ones(1, 64), weight_and_more)
"""


def test_a_kernel_that_reads_past_a_tensor_is_reported():
    result = run("-c", OVERRUN)
    assert result.returncode != 0
    assert "AddressSanitizer: heap-buffer-overflow" in result.stderr
    first_frame = next(line for line in result.stderr.splitlines() if " #0 " in line)
    assert "cpu/kernels/" in first_frame
