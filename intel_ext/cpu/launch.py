"""`python -m intel_extension_for_pytorch.cpu.launch`, which is `intel-ext run`."""

import os
import sys

if __name__ == "__main__":
    os.execv(sys.executable, [sys.executable, "-m", "intel_ext", "run", *sys.argv[1:]])
