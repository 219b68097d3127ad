"""No tensor that a caller gets holds another call's data, in any byte of its storage."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from blocks import block, image
from quantizing import quantized
from torch import nn
from torch.utils._pytree import tree_leaves

import intel_ext
from intel_ext.quantization import Dynamic, Static, WeightOnly

SECRET = 12345.678


def leave_secrets():
    """In the pool, and in what malloc will hand out next."""
    for count in (1 << 22, *[1 << size for size in range(6, 17)] * 4):
        torch.ops.intel_ext.linear(torch.full((count // 64, 1), SECRET), torch.ones(64, 1))


def assert_no_secret(tensors):
    assert tensors
    for tensor in tensors:
        whole = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        assert not (whole[: len(whole) // 4 * 4].view(torch.float32) == SECRET).any()


def boxes():
    corners = torch.rand(5000, 2) * 20
    return torch.cat([corners, corners + 9], 1)


def attends(self, x):
    return F.scaled_dot_product_attention(self.a(x)[..., 1:, :32], x[..., :32], x[..., 1:])


FORWARDS = {
    "slice": lambda s, x: s.b(s.bn(s.a(x)).relu())[:, ::2],
    "linear": lambda s, x: s.fc(s.fc(x[:, :, ::2])).softmax(-1),
    "norms": lambda s, x: (F.layer_norm(s.a(x)[:, 1:], (33,)), F.group_norm(s.a(x), 2)),
    "pools": lambda s, x: (F.max_pool2d(s.a(x), 2), F.avg_pool2d(s.a(x), 2), s.a(x).mean((2, 3))),
    "attention": attends,
    "lstm": lambda s, x: s.lstm(x.flatten(0, 1)),
    "nms": lambda s, x: (s.a(x), intel_ext.ops.nms(boxes(), torch.rand(5000), 0.1)),
    "roi_align": lambda s, x: intel_ext.ops.roi_align(s.a(x), [boxes()[:99]] * 3, 7),
}


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("forward", FORWARDS)
def test_results_and_gradients(forward, learns):
    model = block(FORWARDS[forward], fc=nn.Linear(33, 33), lstm=nn.LSTM(33, 19))
    model, x = intel_ext.optimize(model.train(learns)), image(3, 8, 37, 33).requires_grad_(learns)
    for _ in range(3):  # the third repeats the steps of the second
        leave_secrets()
        with torch.set_grad_enabled(learns):
            results = tree_leaves(model(x))
        if learns:
            inputs = [x, *model.parameters()]
            found = torch.autograd.grad(results[0].sum(), inputs, allow_unused=True)
            results += [gradient for gradient in found if gradient is not None]
        assert_no_secret(results)


@pytest.mark.parametrize("config", [Dynamic(), Static(), WeightOnly(4)])
def test_quantized_results(no_grad, config):
    model, x = block(lambda s, x: (s.a(x), s.fc(x)), fc=nn.Linear(33, 19)), image(3, 8, 37, 33)
    model = quantized(model, config, x)
    leave_secrets()
    assert_no_secret(model(x))


def test_keys_and_values_that_an_attention_function_gets(no_grad):
    def keeping(module, query, key, value, *args, **settings):
        kept.extend((key, value))
        return transformers.AttentionInterface()["sdpa"](
            module, query, key, value, *args, **settings
        )

    transformers.AttentionInterface.register("keeping", keeping)
    sizes = {"hidden_size": 256, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 9}
    config = transformers.LlamaConfig(**sizes, attn_implementation="keeping", eos_token_id=None)
    model, kept = intel_ext.llm.optimize(transformers.LlamaForCausalLM(config)), []
    leave_secrets()
    model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=4)
    assert not kept[-1].is_contiguous()  # it lies in the room
    assert_no_secret(kept)
