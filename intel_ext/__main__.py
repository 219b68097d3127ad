"""`python -m intel_ext`, the same as the `intel-ext` command."""

import sys

from .cli import main

sys.exit(main())
