"""The Python that the fuzzer's models do beside their layers, as templates of random_modules.py.

Each answer steers a value, so a wrong one shows. None may follow the model's own float dtype, since
the referee runs it in float64. `{lt}` stands for the sign that templates use themselves.
"""

import warnings

import torch

# Their answers are addresses or depend on strides along axes of one, or they change their owner.
_NOT_ASKED = ("data_ptr", "stride", "dim_order", "storage", "backward", "retain", "tolist", "item")


def _is_simple(answer):
    kinds = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.Size)
    return type(answer) in kinds and answer == answer


def _literal(answer):
    return f"torch.{answer!r}" if type(answer) is torch.device else repr(answer)


def _questions(sample):
    """About each public attribute, and each method without arguments, with a simple answer."""
    found = []
    for name in dir(sample):
        if name.startswith("_") or name.endswith("_") or any(word in name for word in _NOT_ASKED):
            continue
        if name in ("grad_fn", "output_nr", "grad", "is_pinned", "volatile"):
            continue  # they describe how a result was made, or warn
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                member = getattr(sample, name)
                read, answer = (
                    (f".{name}()", member()) if callable(member) else (f".{name}", member)
                )
        except Exception:
            continue
        if _is_simple(answer):
            tests = ["", f" == {_literal(answer)}", " is None", " is True", " in (0, 1, 4, 'cpu')"]
            found.append(f"{read}<{'|'.join(tests)}>")
        elif callable(member) and len(found) % 16 == 0:
            found.append(f".{name}")  # a method is true
    return found


_TENSOR = torch.ones(2, 3)
TENSORS = (
    "<{any}.float()|{any}.float()|{any}.long()|{any}.sum().half()|{any}.squeeze().float()|self.aux|"
    "self.aux|(self.aux * 2)|(self.aux + {any}.float().mean())|({any} == 0)|given(extra)>"
)
SIZES = "<{any}.size(0)|{any}.shape[-1]|{any}.numel()|len({any})|(x.shape[2] // 2)|(x.size(3) / 2)>"
CLASSES = (
    "<torch.Tensor|nn.Parameter|torch.FloatTensor|int|float|tuple|torch.Size|list|bool|type(None)|"
    "(int, float)|str|dict|torch.dtype>"
)
THINGS = (
    f"<{TENSORS}|{SIZES}|{{any}}.shape|{{any}}.shape[1:]|{{any}}.chunk(2, -1)|{{any}}.dim()|extra|"
    "self.table|self.count|(x.size(0) == 2)|self.aux.dtype|self.side(x)|self.aux.contiguous()>"
)

_OF_ATTRIBUTES = [
    [TENSORS + question for question in _questions(_TENSOR)],
    [f"{TENSORS}.dtype{question}" for question in _questions(_TENSOR.dtype)],
    [f"{TENSORS}.device{question}" for question in _questions(_TENSOR.device)],
    [f"{TENSORS}.shape{question}" for question in _questions(_TENSOR.shape)],
    [f"{{any}}.size(-1){question}" for question in _questions(3)],
]
_OTHER_QUESTIONS = [
    f"isinstance({THINGS}, {CLASSES})",
    f"type({THINGS}) <is|==|is not> <torch.Tensor|int|tuple|float|bool|nn.Parameter>",
    f"{THINGS}.__class__ <is|==> <torch.Tensor|int|torch.Size>",
    f"{THINGS} is <None|not None|True|False>",
    f"<callable|torch.is_tensor>({THINGS})",
    f"hasattr({THINGS}, '<shape|relu|mark|__len__|real|missing>')",
    f"getattr({TENSORS}, '<mark|is_cuda|ndim>', 0)",
    f"{SIZES} <==|!=|{{lt}}|{{lt}}=> <2|3|4|x.size(1)>",
    f"{SIZES} <% 2|- 2|in (1, 3)|in [2, 4]|in range(3)|in set([2])>",
    f"<max|min>({SIZES}, <2|2.5>) == <2|2.5|3>",
    f"math.<ceil|floor|isfinite>({SIZES} / 2) % 2",
    f"{TENSORS}.shape <==|!=> <x.shape|()|(3,)|[3]|(2, C)>",
    f"<len|bool|sum>({TENSORS}.shape<|[1:]|[:x.size(0)]>) == <1|2|4>",
    "len({any}.<chunk(3, -1)|unbind(0)|split(2, -1)|max(0)>) == 2",
    f"{TENSORS}.dtype <is|==|!=> torch.<float32|float64|int64|float16|bool>",
    f"{TENSORS}.dtype in <(torch.float32, torch.bool)|[self.aux.dtype]>",
    f"torch.<is_floating_point|is_complex|numel>({TENSORS})",
    "torch.finfo(self.aux.dtype if self.aux.is_floating_point() else torch.half).bits == 32",
    f"<str|repr|format>({TENSORS}.<device|dtype|shape|ndim>) in ('cpu', 'torch.float32', '4')",
    "'%s' % x.size(0) == '2'",
    "<x|extra|self.aux|x.contiguous()> is <x|self.aux|extra>",
    "<0 {lt} given(extra).sum()|bool(given(extra).all())|0 {lt} given(extra).sum().item()>",
    "<extra == 2|extra in (None, 0.5)> if not isinstance(extra, (torch.Tensor, tuple)) else False",
    "{any}.is_contiguous()",
    "<self.training|torch.is_grad_enabled()|self.count % 2|len(self.log) % 2|GAIN == 1>",
    "<'a' in self.table|self.table.get('b')|len(self.table) == 1|self.settings.on>",
    "<hasattr(self, 'late')|getattr(self.settings, 'late', 0)|self.settings.mode is Mode.ON>",
]


def question(rng):
    return rng.choice(
        rng.choice([*_OF_ATTRIBUTES[:1] * 3, *_OF_ATTRIBUTES, *[_OTHER_QUESTIONS] * 12])
    )


# Each sets `gain` to a number. `{question}` is drawn from the above.
BLOCKS = [
    *["gain = 0.5 if {question} else -1.5"] * 12,
    *["answer = {question}\ngain = 0.5 if answer else 2"] * 2,
    "gain = 0.5 if {question} and not {question} else 2",
    "gain = 1 + sum(1 for n in {any}.shape if n % 2)",
    "first, *rest = {any}.shape\ngain = first - len(rest)",
    "sizes = [1]\nsizes += {any}.shape[1:]\ngain = len(sizes) + sizes[-1]",
    "gain = <max|min|sum>([n * GAIN for n in x.shape[2:]])",
    "gain = sorted(x.shape)[1] + <0|list(reversed(x.shape))[0]>",
    "gain = sum(i * n for i, n in <enumerate(x.shape)|zip((1, 2), x.shape)>) / 8",
    "gain = dict(self.table, c=3).get('b', 2) + sum(self.table.values())",
    "gain = 1\nfor _ in range(x.<dim()|size(0)>): gain *= -1.25",
    "gain = x.size(-1)\nwhile 2 {lt} gain: gain = gain // 2",
    "gain = (lambda n, k=GAIN: n * k)(x.size(0))",
    "def scale(n): return n * self.settings.gain\ngain = scale(x.dim())",
    "gain = 1\ndef double():\n    nonlocal gain\n    gain *= 2\ndouble()",
    "gain = <helper|HALVED|self.function>(<2|x.size(0)>)",
    "gain = extra if isinstance(extra, (int, float)) else 1",
    "import math as maths\ngain = maths.sqrt(x.size(1))",
    "from torch.nn import functional\ngain = 2 if functional is F else 3",
    "result = self.side({any})\ngain = 2 if result is None else 3",
    "gain = 2 if absent(self.side(x)) else 3",
    "gain = sum(r is None for r in [self.side(x), x]) + 1",
    "try: gain = self.table['b']\nexcept KeyError: gain = 3",
    "try: gain = self.settings.late\nexcept AttributeError: gain = 3",
    "try: gain = x.view(2, -1).dim()\nexcept <RuntimeError|Exception>: gain = 3",
    "try: gain = 2 if {question} else 4\nexcept<| Exception| TypeError>: gain = 3",
    "try: gain = 2\nfinally: self.count += 1",
    "with torch.no_grad(): gain = 2 if {question} else 3",
    "assert x.size(<0|-1>) != 3, 'drawn'\ngain = 2",
    "if {question}: raise ValueError(f'drawn {x.shape}')\ngain = 2",
    "torch._assert(x.size(0) != 1, f'drawn {x.size(0)}')\ngain = 2",
    "self.steps.add_(1)\ngain = 2 if {question} else 3",
    "self.steps[()] = 5\nassert x.size(0) != 3, 'drawn'\ngain = 2",
    "<self.count += 1|self.log.append(1)|LOG.append(1)|self.settings.gain *= -1>\ngain = 2",
    "self.table['b'] = 2\ngain = len(self.table)",
    "x.contiguous().mul_(0.5)\ngain = 2 if x.size(0) == 2 else 3",
    "gain = 2 if torch.rand(()) {lt} 0.5 else 3",
]

# What those need.
PRELUDE = """
import enum, functools, math
Mode = enum.Enum('Mode', 'ON OFF')
GAIN, LOG, NOTHING = 1, [], torch.zeros(2)
def helper(n, shift=1): return n + shift
def absent(value): return value is None
def given(extra): return extra if torch.is_tensor(extra) else NOTHING
HALVED = functools.partial(helper, shift=0.5)
class Settings:
    def __init__(self): self.on, self.gain, self.mode = True, 2, Mode.ON
class Side(nn.Module):
    def forward(self, x):
        self.seen = True
        return None if x.size(0) % 2 else x
"""
MEMBERS = [
    "self.aux, self.table, self.count, self.log = torch.ones(3), dict(a=1), 0, []",
    "self.settings, self.side, self.function = Settings(), Side(), helper",
    "self.register_buffer('steps', torch.zeros((), dtype=torch.long))",
]
EXTRAS = (
    "<None|None|2|0.5|True|torch.ones(3)|-torch.ones(2, 2).double()|torch.ones((), dtype=int)|"
    "nn.Parameter(torch.ones(3))|(torch.ones(3), torch.ones(1))>"
)
# `patch` is undone when the program ends.
EDITS = [
    "model.aux = model.aux.<double()|long()|reshape(-1, 1).clone()|bool()>",
    "model.aux.data = model.aux.<double()|half()|sum()>",
    "model.aux.mark = 1",
    "model.<table['b']|late|settings.late|settings.gain|count> = 5",
    "model.settings.<on = False|mode = Mode.OFF>",
    "model.settings.__class__ = type('Other', (Settings,), dict(late=7))",
    "model.function = abs",
    "globals().update(<GAIN=2|helper=abs|NOTHING=torch.ones(1, 1).long()|len=lambda _: 2>)",
    "helper.__defaults__ = (3,)",
    "patch(<torch|F>, 'relu', lambda input, inplace=False: input.tanh())",
    "patch(torch, '<sigmoid|batch_norm>', lambda input, *rest: input * 0.5)",
    "patch(torch._C._nn, '<silu|hardswish|leaky_relu>', lambda input, *rest: input * 0.5)",
    "patch(torch.Tensor, '<sigmoid|relu_|tanh_>', torch.Tensor.sin)",
    "patch(torch.Tensor, '<__add__|__iadd__|__mul__>', torch.Tensor.sub)",
    "patch(nn.<Conv2d|Linear|BatchNorm2d>, '<__call__|_call_impl>', lambda m, x: m.forward(x) / 2)",
    "patch(nn.<Conv2d|Linear>, 'weight', property(lambda m: m._parameters['weight'] * 0.5))",
    "vars({layer})['weight'] = {same}.weight.detach() * 0.5",
    "{child}.register_forward_hook(lambda *_, m=model: swap_activations(m))",
    "{child}.register_forward_pre_hook(lambda *_, m=model: setattr(m, 'count', m.count + 1))",
]
