"""Random blocks, with branches, reuse, views and in-place ops."""

import torch
import torch.nn.functional as F
from blocks import block, image
from hypothesis import strategies as st
from torch import nn

STEPS = [
    "s.a({0})",
    "s.b({0})",
    "s.bn({0})",
    "F.relu({0})",
    "F.relu({0}, inplace=True)",
    "{0} + {1}",
    "{0} * {1}.sigmoid()",
    "{0} - {1}",
    "{0}.add_({1})",
    "{0} * s.gain",
    "F.max_pool2d({0}, 3, 1, 1)",
    "F.dropout({0}, 0.5, False)",
    "{0}.sin()",
    "{0}.flatten(2).mul_(0.5).view_as({0})",
    "s.wide(torch.cat([{0}, {1}], 1))",
    "{0} * s.a({1}.mean((2, 3), keepdim=True))",
    "s.fc({0}.permute(0, 2, 3, 1)).permute(0, 3, 1, 2).contiguous()",
]


@st.composite
def sources(draw, steps=STEPS):
    lines = []
    count = draw(st.integers(2, 9))
    for index in range(count):
        earlier = st.one_of(st.just(index), st.integers(0, index))
        step = draw(st.sampled_from(steps + steps[:3] * (len(steps) // 8)))
        lines.append(f"v{index + 1} = " + step.format(f"v{draw(earlier)}", f"v{draw(earlier)}"))
    results = draw(st.sets(st.integers(0, count), max_size=2)) | {count}
    return "\n    ".join(
        ["def forward(s, v0):", *lines, f"return {', '.join(f'v{i}' for i in results)}"]
    )


def random_block(source, channels_last):
    """The module and an input."""
    scope = {"torch": torch, "F": F}
    exec(source, scope)
    torch.manual_seed(0)
    extras = {
        "wide": nn.Conv2d(16, 8, 1),
        "fc": nn.Linear(8, 8),
        "gain": nn.Parameter(image(8, 1, 1)),
    }
    model, x = block(scope["forward"], **extras), image()
    if channels_last:
        model, x = (
            model.to(memory_format=torch.channels_last),
            x.to(memory_format=torch.channels_last),
        )
    return model, x
