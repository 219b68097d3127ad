"""Models to capture whole, and ways to try what was made of them."""

import io

import torch
import torchvision
import transformers
from blocks import image, randomize
from reference import assert_same
from torch import nn


def trace(model, *inputs):
    return torch.jit.trace(model, tuple(x.clone() for x in inputs), check_trace=False, strict=False)


def frozen(model, *inputs):
    return torch.jit.freeze(trace(model, *inputs))


def reloaded(script):
    file = io.BytesIO()
    torch.jit.save(script, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def agree(script, model, *inputs, calls=4):
    for _ in range(calls):
        ours, theirs = ([x.clone() for x in inputs] for _ in range(2))
        assert_same((script(*ours), ours), (model(*theirs), theirs))


def resnet50():
    return randomize(torchvision.models.resnet50()), image(1, 3, 64, 64), image(2, 3, 40, 72)


class Boxes(nn.Module):
    """What a detector does with torchvision's ops."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3)

    def forward(self, x, boxes, scores):
        kept = torchvision.ops.batched_nms(boxes, scores, (scores * 7).long() % 2, 0.3)
        return torchvision.ops.roi_align(self.conv(x), [boxes[kept]], [3, 3], 0.5, 2, True)


def boxes():
    corners = torch.rand(60, 2) * 20
    return Boxes().eval(), (
        image(1, 3, 16, 16),
        torch.cat([corners, corners + 8], 1),
        torch.rand(60),
    )


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        self.bert = transformers.BertModel(
            transformers.BertConfig(num_hidden_layers=2, vocab_size=99)
        )

    def forward(self, tokens):
        return self.bert(tokens).last_hidden_state


def bert():
    return Bert().eval(), torch.randint(99, (1, 512)), torch.randint(99, (2, 30))
