"""The deployment examples run, offline, and every way gives the same class."""

from pathlib import Path

import pytest
from processes import run

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("script", "ways"), [("torchscript.py", 4), ("torch_compile.py", 3), ("torch_export.py", 3)]
)
def test_example(script, ways):
    result = run(EXAMPLES / script, "--model", "resnet10t", "--random-weights")
    assert result.returncode == 0, result.stderr
    classes = [line.partition("class ")[2].partition(",")[0] for line in result.stdout.splitlines()]
    assert classes == [classes[0]] * ways
    assert classes[0].isdecimal()
