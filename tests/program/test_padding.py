"""Programs leave out the tokens that nothing needs, and the others' answers stay stock's."""

import pytest
import torch
import torch.nn.functional as F
from blocks import ops_run
from counts import HOSTS
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_close, assert_same, rms_error
from torch import nn

import intel_ext
from intel_ext.quantization import Dynamic

pytestmark = [
    pytest.mark.usefixtures("no_grad"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
]
WIDTH = 24


class Layer(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 40), nn.Linear(40, WIDTH)
        self.norm, self.between = nn.LayerNorm(WIDTH), between

    def forward(self, x, mask):
        batch, tokens, _ = x.shape
        q, k, v = self.qkv(x).reshape(batch, tokens, 3, 2, -1).permute(2, 0, 3, 1, 4).unbind(0)
        y = F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)
        x = self.between(self.norm(x + self.out(y.reshape(batch, tokens, WIDTH))))
        return x + self.down(F.gelu(self.up(x)))


class Encoder(nn.Module):
    def __init__(self, finish=lambda x: x[:, 0].tanh(), between=lambda x: x):
        super().__init__()
        self.layers, self.finish = nn.ModuleList(Layer(between) for _ in range(2)), finish
        self.eval()

    def forward(self, x, mask=None):
        for layer in self.layers:
            x = layer(x, mask)
        return self.finish(x)


def inputs(real, causal=False):
    batch, tokens = real.shape
    mask = real[:, None, None].expand(batch, 1, tokens, tokens)
    return torch.randn(batch, tokens, WIDTH), mask.tril() if causal else mask


def right_padded(*lengths):
    return torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]


@st.composite
def paddings(draw):
    """On either side, with holes, and with rows that have no token."""
    real = right_padded(*draw(st.lists(st.integers(0, 40), max_size=4)), draw(st.integers(1, 220)))
    real = real.flip(1) if draw(st.booleans()) else real
    return real & (torch.rand(real.shape) >= draw(st.sampled_from([0, 0, 0.3])))


class Attends(nn.Module):
    def __init__(self, finish, query=lambda q: q, scale=None):
        super().__init__()
        self.layer, self.finish, self.query, self.scale = (
            nn.Linear(WIDTH, WIDTH),
            finish,
            query,
            scale,
        )
        self.eval()

    def forward(self, x, mask):
        k = self.layer(x).view(x.shape[0], x.shape[1], 2, -1).transpose(1, 2)
        y = F.scaled_dot_product_attention(self.query(k), k, k, mask, scale=self.scale)
        return self.finish(x, y.transpose(1, 2))[:, 0]


def rows_computed(model, *arguments):
    """By each linear layer, in order."""
    model(*arguments)
    with torch.profiler.profile(record_shapes=True) as profile:
        model(*arguments)
    layers = (e for e in profile.events() if e.name == "intel_ext::linear")
    return [torch.Size(e.input_shapes[0][:-1]).numel() for e in layers]


@pytest.mark.parametrize("host", HOSTS)
@settings(max_examples=10)
@given(reals=st.lists(paddings(), min_size=2, max_size=3), causal=st.booleans())
def test_a_classifier_computes_only_what_its_first_tokens_need(target, host, reals, causal):
    model = Encoder()
    fast = host(model, *inputs(right_padded(5, 3)))
    for real in (*reals, reals[-1], reals[-1]):
        assert_same(fast(*(call := inputs(real, causal))), model(*call))
    kept = int(real.sum() + (~real[:, 0]).sum())
    assert rows_computed(fast, *call) == [kept] * 5 + [len(real)] * 3


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("finish", [lambda x: x[:, 0], lambda x: x[:, :1, :5]])
def test_without_a_mask_the_last_layer_drops_the_unread_rows(host, finish):
    model = Encoder(finish)
    fast = host(model, torch.randn(2, 9, WIDTH))
    for shape in [(1, 1), (3, 1), *[(1, 30)] * 4, *[(3, 30)] * 4]:
        assert_same(fast(x := torch.randn(*shape, WIDTH)), model(x))
    assert rows_computed(fast, x) == [90] * 5 + [3] * 3


@settings(max_examples=20)
@given(reals=st.lists(paddings(), min_size=2, max_size=3), causal=st.booleans())
def test_with_consent_padded_rows_are_zeros(reals, causal):
    model = Encoder(lambda x: (x, x[:, 0].tanh()))
    fast = intel_ext.optimize(model, skip_padding=True)
    for real in (*reals, reals[-1], reals[-1]):
        rows, first = model(*(call := inputs(real, causal)))
        assert_same(fast(*call), (rows * real[..., None], first))
        assert not fast(*call)[0][~real].any()
    assert set(rows_computed(fast, *call)) == {int(real.sum() + (~real[:, 0]).sum())}


MIXING = {
    "returned rows": {"finish": lambda x: x},
    "the last token": {"finish": lambda x: x[:, -1]},
    "the first sequence": {"finish": lambda x: x[0]},
    "a mean over tokens": {"finish": lambda x: x.mean(1)},
    "a neighbour's row": {"between": lambda x: x + x.roll(1, 1)},
    "a norm over tokens": {"between": lambda x: F.layer_norm(x, x.shape[1:])},
    "a view across tokens": {"between": lambda x: x.view(3, WIDTH, -1).relu().transpose(1, 2)},
    "a write": {"between": lambda x: x.mul_(2)},
}


@pytest.mark.parametrize("name", MIXING)
def test_padding_that_is_read_is_computed(name):
    model, call = Encoder(**MIXING[name]), inputs(right_padded(9, 4, 1))
    fast = intel_ext.optimize(model)
    for _ in range(6):
        assert_same(fast(*call), model(*call))
    assert set(rows_computed(fast, *call)) == {27}


@pytest.mark.parametrize("hooked", [None, 0, 1])
@pytest.mark.parametrize(
    "settings",
    [
        MIXING["a neighbour's row"],
        MIXING["a mean over tokens"],
        {"finish": lambda x: F.cross_entropy(x, x.softmax(1))},
    ],
)
def test_consent_does_not_cover_padding_that_the_model_reads(settings, hooked):
    model, call = Encoder(**settings), inputs(right_padded(9, 4, 1))
    if hooked is not None:
        model.layers[hooked].register_forward_hook(lambda *_: None)
    assert_same(intel_ext.optimize(model, skip_padding=True)(*call), model(*call))


class Untraced(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (Layer(lambda x: x) for _ in range(2))

    def forward(self, x, mask):
        with torch.no_grad():
            return self.second(self.first(x, mask).roll(1, 1), mask)


def test_consent_does_not_reach_the_layers_of_an_untraced_parent():
    model, call = Untraced(), inputs(right_padded(9, 4, 1))
    assert_same(intel_ext.optimize(model, skip_padding=True)(*call), model(*call))


class Pooled(Encoder):
    def forward(self, x, mask, weights):
        for layer in self.layers:
            x = layer(x, mask)
        x = F.layer_norm(x, (WIDTH,))
        return (x * weights.unsqueeze(-1)).sum(1) / weights.sum(1, keepdim=True)


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("padding_weighs", [0.0, 0.5])
def test_mean_pooling_skips_the_padding_that_it_hides(host, padding_weighs):
    model, real = Pooled(), right_padded(9, 4, 1).flip(1)
    call = *inputs(real), torch.where(real, 1.0, padding_weighs)
    fast = host(model, *call)
    for _ in range(6):
        assert_same(fast(*call), model(*call))
    assert set(rows_computed(fast, *call)) == {27 if padding_weighs else 16}


@pytest.mark.parametrize(
    "finish",
    [
        lambda x: x[..., :5][:, 0],
        lambda x: x.chunk(2, -1)[1].float()[:, 0],
        lambda x: x[:, 0].as_strided((3, 5), (WIDTH, 1)),
        lambda x: x[:, 0],
    ],
)
def test_first_tokens_keep_stocks_strides_and_storage(finish):
    model, (x, mask) = Encoder(finish), inputs(right_padded(9, 4, 1))
    fast = intel_ext.optimize(model)
    for given_input in (x, x.transpose(0, 1).contiguous().transpose(0, 1)):
        assert_same(fast(given_input, mask), model(given_input, mask))


def test_what_broadcasts_and_what_counts_tokens_see_the_whole():
    def between(x):
        return x * torch.arange(x.shape[1])[:, None].cos() / x.shape[1] + torch.ones(len(x), 1, 1)

    model, call = Encoder(between=between), inputs(right_padded(9, 4, 1))
    fast = intel_ext.optimize(model)
    assert_same(fast(*call), model(*call))
    assert rows_computed(fast, *call) == [14] * 5 + [3] * 3


@pytest.mark.parametrize(
    "change",
    [
        lambda mask: mask.triu(-2).tril(2),
        lambda mask: mask.expand(-1, 2, -1, -1) & torch.tensor([True, False])[:, None, None],
        lambda mask: torch.where(mask, 0.0, -3.0),
        lambda mask: mask[:1],
        lambda mask: mask[:, :, :1],
        lambda mask: mask[0, 0],
        lambda mask: mask.transpose(2, 3),
    ],
)
def test_any_other_mask_gives_stocks_answers(change):
    model, (x, mask) = Encoder(), inputs(right_padded(7, 9, 1))
    assert_same(intel_ext.optimize(model)(x, change(mask)), model(x, change(mask)))


class Adds(nn.Module):
    def __init__(self, addend):
        super().__init__()
        self.addend = addend

    def forward(self, x):
        return x + self.addend


@pytest.mark.parametrize("token", [1, 7])
@pytest.mark.parametrize("enters_later", [False, True])
def test_a_nan_reaches_what_it_does_in_stock(token, enters_later):
    x, mask = inputs(right_padded(9, 4, 1))
    added = torch.zeros_like(x)
    model = Encoder()
    model.layers[0].between = Adds(added)
    (added if enters_later else x)[1, token, 3] = torch.nan
    torch.testing.assert_close(intel_ext.optimize(model)(x, mask), model(x, mask), equal_nan=True)


def test_padding_that_may_overflow_is_computed():
    x, mask = inputs(right_padded(9, 4, 1))
    x[1, 7, 3] = 1e30
    assert rows_computed(intel_ext.optimize(Encoder()), x, mask)[-1] == 27


def test_attention_on_stock_ops_skips_padding_too(route):
    route("onednn")
    model, call = Encoder(), inputs(right_padded(9, 4, 0).flip(1), causal=True)
    fast = intel_ext.optimize(model, aten_overrides=False)
    assert_same(fast(*call), model(*call))
    assert "program::packed_attention" in ops_run(fast, *call)


def test_under_autocast_the_error_is_stocks():
    model, call = Encoder(), inputs(right_padded(*range(3, 40)))
    fast = intel_ext.optimize(model)
    with torch.autocast("cpu"):
        ours, stock = fast(*call), model(*call)
        assert "program::packed_attention" in ops_run(fast, *call)
    assert ours.dtype == stock.dtype
    assert rms_error(ours, model(*call)) <= 1.25 * rms_error(stock, model(*call))


def test_a_quantized_model_skips_padding():
    model, real = Encoder(lambda x: x), right_padded(9, 4, 1)
    whole, packed = (intel_ext.quantize(model, Dynamic(), skip_padding=s) for s in (False, True))
    assert_close(packed(*(call := inputs(real))), whole(*call) * real[..., None])
    assert not packed(*call)[~real].any()


def test_gradients_are_stocks():
    model, (x, mask) = Encoder(), inputs(right_padded(9, 4, 1))
    fast = intel_ext.optimize(model, skip_padding=True)
    with torch.enable_grad():
        x.requires_grad_()
        assert_same(*(torch.autograd.grad(m(x, mask).sum(), x) for m in (fast, model)))


def test_skip_padding_is_checked():
    with pytest.raises(TypeError, match="skip_padding must be True or False"):
        intel_ext.optimize(Encoder(), skip_padding="yes")
    with pytest.raises(ValueError, match="script module cannot hold skip_padding"):
        intel_ext.optimize(torch.jit.script(nn.Linear(2, 2)), skip_padding=True)


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize(
    "settings", [{"scale": -0.3}, {"scale": 0.0}, {"query": torch.Tensor.contiguous}, {}]
)
@pytest.mark.parametrize("turned", [False, True])
def test_odd_scales_and_layouts_are_stocks(host, settings, turned):
    model = Attends(lambda x, y: x + y.flatten(2) if turned else y * 2, **settings)
    x, mask = inputs(right_padded(9, 4, 1), causal=True)
    x = torch.randn(3, WIDTH, 10).mT[:, 1:] if turned else x
    found, wanted = host(model, x, mask)(x, mask), model(x, mask)
    assert_close(found, wanted)
    assert found.stride() == wanted.stride()


def test_a_view_that_stock_refuses_is_refused():
    model = Attends(lambda x, y: y.view(x.shape[0], x.shape[1], -1).neg(), torch.Tensor.contiguous)
    fast = intel_ext.optimize(model)
    fast(*inputs(right_padded(1, 1)))
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        fast(*inputs(right_padded(9, 4, 1)))
