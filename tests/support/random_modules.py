"""Writes, from a seed, the source of a random model and of a script of calls and edits.

programs.py draws single blocks for Hypothesis to shrink. These are whole lives of a model, and need
only a number to be repeated.
"""

import random
import re
from dataclasses import dataclass, replace

import random_python

# The ways to run a model, and how many programs in a hundred take each.
WAYS = {
    "eager": 89,
    "freeze": 3,
    "optimize_trace": 3,
    "optimize_script": 2,
    "optimize_frozen": 2,
    "compile": 1,
}
FROZEN = ("freeze", "optimize_frozen")

# In all of these, `<a|b>` is a choice and C is the number of channels.
BIAS = "bias=<True|False>"
NORM = "(C<||||, affine=False|, momentum=None|, track_running_stats=False|, eps=0.1>)"
LAYERS = {
    "conv": [
        f"nn.Conv2d(C, C, <1|3, padding=1|3, padding=1|(1, 3), padding=(0, 1)>, {BIAS})",
        f"nn.Conv2d(C, C, <1|3, padding=1>, {BIAS})",
        "nn.Conv2d(C, C, <3, padding=1|5, padding=2|3, padding=2, dilation=2>, "
        f"groups=<1|C>, {BIAS})",
        "nn.Conv2d(C, C, <2, padding='same'|3, padding=1, padding_mode='<replicate|circular>'>)",
        f"nn.ConvTranspose2d(C, C, 3, padding=1, {BIAS})",
    ],
    "point": [f"nn.Conv2d(C, C, 1, {BIAS})"],
    # Stock's backward pass corrupts the heap for a strided, channels-last 1x1 with few channels.
    "down": ["nn.Conv2d(C, C, <1, stride=2 if C // 8 else 1|3, padding=1, stride=2>)"],
    "wide": ["nn.Conv2d(2 * C, C, 1, groups=<1|C>)"],
    "line": [f"nn.Conv1d(C, C, <1|3, padding=1>, {BIAS})"],
    "fc": [f"nn.Linear(C, C, {BIAS})"],
    "bn": ["nn.BatchNorm2d" + NORM],
    "bn1d": ["nn.BatchNorm1d" + NORM],
    "norm": ["nn.GroupNorm(1, C)"],
    "ln": ["nn.LayerNorm(C)"],
    "act": [
        "nn.<ReLU|ReLU|ReLU6|SiLU|Hardswish|Hardsigmoid|ELU|SELU|Mish|LeakyReLU>(<|inplace=True>)",
        "nn.<GELU()|GELU('tanh')|Tanh()|Sigmoid()|Softplus()|Softsign()|PReLU()|Identity()>",
    ],
    "drop": ["nn.Dropout(<0.0|0.25>)"],
    "gain": ["nn.Parameter(torch.randn(C, 1, 1))"],
    "factor": ["<0.5|-1.5>"],
    "flag": ["<True|False>"],
    "inner": ["Inner()"],
    "chain": ["nn.Sequential(nn.Conv2d(C, C, 1), nn.BatchNorm2d(C), nn.ReLU(<|True>))"],
}

# By the kind of their result. `{kind}` is an earlier value, `{same}` the first operand again.
# Shapes: image [N, C, H, W], sequence [N, C, HW], tokens [N, HW, C], pixel [N, C, 1, 1].
STEPS = {
    "image": [
        *["{conv}({image})"] * 5,
        *["{bn}({conv}({image}))"] * 4,
        *["{bn}({image})", "{inner}({image})"] * 2,
        "<{chain}|{norm}>({image})",
        "{conv}({image}) if {flag} else {image}",
        "{image} <+|*> <{gain}|{pixel}>",
        "<{gain}|{pixel}> <+|*> {conv}({image})",
        "{wide}(torch.cat([{image}, {image}], 1))",
        "F.<max|avg>_pool2d({image}, 3, 1, 1)",
        "F.interpolate({down}({image}), size={same}.shape[2:])",
        "{image}.<flip(3)|contiguous()|clone()|roll(1, 1)>",
        "{image}.flatten(2).mul_(0.5).view_as({same})",
        "{fc}({image}.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)<|.contiguous()>",
        "{sequence}.reshape(x.shape)",
        "{tokens}.transpose(1, 2).reshape(x.shape)<|.contiguous()>",
    ],
    "sequence": [
        "{image}.flatten(2)",
        "{tokens}.transpose(1, 2)",
        "<{line}|{bn1d}>({sequence})",
        "{bn1d}({line}({sequence}))",
    ],
    "tokens": [
        "{image}.flatten(2).transpose(1, 2)",
        *["{fc}({tokens})"] * 2,
        "{ln}({tokens}<| + {tokens}>)",
        "F.silu({fc}({tokens})) * {fc}({same})",
        "F.scaled_dot_product_attention({fc}({tokens}), {same}, {tokens})",
        "({tokens} @ {tokens}.transpose(1, 2) / 16).softmax(-1) @ {same}",
    ],
    "pixel": ["F.adaptive_avg_pool2d({image}, 1)", "{point}({pixel})"],
    "rows": ["{image}.mean((2, 3))", "{pixel}.flatten(1)", "{fc}({rows})", "{bn1d}({fc}({rows}))"],
}
# For a value of any kind.
TAILS = [
    *["{act}({any})"] * 4,
    *["{any} + {any}"] * 3,
    "F.relu({any}<|, inplace=True>)",
    "{any}.<relu_()|sigmoid()|tanh_()|clamp(-0.5, 1.0)|clamp_(min=0.0)|sin()>",
    "{any} <*|-> {any}<|.sigmoid()>",
    "{any}.<add_|mul_>({any}<|.tanh()>)",
    "torch.add({any}, {any}, alpha=<1|2>)",
    "{any} * {factor}",
    "{drop}({any})",
]
STATEMENTS = [
    *["{any} += {any}"] * 3,
    "{any} *= {any}.sigmoid()",
    "{any}[:, :1] = 0.5",
    "{any}[0].mul_(-1.0)",
]
# Steps that only eager mode and Dynamo are given.
PYTHON_STEPS = [
    "{conv}({image}) if x.shape[-1] % 2 else {image}.sin()",
    "{conv}({image}) if {same}.isfinite().all() else {same}",
    "F.conv2d({image}, {point}.weight)",
    "{image} + {image}.detach()",
]

# `{layer}` is one with a weight, `{child}` any module; `{new}` builds another of the same kind.
TENSOR_EDITS = [
    "{layer}.weight.<data|detach()>.<mul_(-0.5)|add_(0.05)>",
    "{layer}.weight.data[0] = 0.1",
    "model.load_state_dict(scaled(model.state_dict()))",
    "descend(model)",
]
HOOKS = [
    "{child}.register_forward_hook(<watch|watch|halve_result|halve_result_in_place>)",
    "{child}.register_forward_pre_hook(halve_input)",
]
EDITS = [
    *TENSOR_EDITS,
    "model.<train|eval>()",
    "{child}.<train|eval>()",
    "{layer}.weight = nn.Parameter({same}.weight.detach() * -0.5)",
    "{layer}.weight.data = {same}.weight.data * 1.5",
    "{layer}.requires_grad_(False)",
    "{child} = ready({new})",
    "{factor} = 0.25",
    "{flag} = not {same}",
    "{bn}.eps = 0.5",
]
EAGER_EDITS = [
    *(f"hooks.append({hook})" for hook in HOOKS * 2),
    "while hooks: hooks.pop().remove()",
    "model = copy.deepcopy(model)",
]
SWITCHES = ["channels_last", "weights_prepack", "conv_bn_folding", "aten_overrides"]


@dataclass(frozen=True)
class Program:
    seed: int
    way: str
    settings: dict
    source: str


def _spell(rng, template):
    """Makes the choices in a template, the innermost first."""
    count = 1
    while count:
        template, count = re.subn(r"<([^<>]*)>", lambda m: rng.choice(m[1].split("|")), template)
    return template


def _fields(template):
    return set(re.findall(r"\{(\w+)\}", template)) - {"same", "new", "lt"}


class _Class:
    """Writes one module class."""

    def __init__(self, rng, way, may_nest, has_python):
        self.rng, self.may_nest, self.has_python = rng, may_nest, has_python
        self.members = {}  # name -> (kind, constructor)
        self.values = [("x", "image")]
        self.lines = []
        self.steps = [(kind, step) for kind, steps in STEPS.items() for step in steps]
        if way in ("eager", "compile"):
            self.steps += [("image", step) for step in PYTHON_STEPS]
        for _ in range(rng.randint(2, 10 if may_nest else 4)):
            while not self._add_step():
                pass

    def _member(self, kind):
        known = [name for name, member in self.members.items() if member[0] == kind]
        if known and self.rng.random() < 0.3:
            return self.rng.choice(known)
        name = f"{kind}_{len(known)}"
        self.members[name] = kind, _spell(self.rng, self.rng.choice(LAYERS[kind]))
        return name

    def _add_step(self):
        rng, (_, latest) = self.rng, self.values[-1]
        is_tail = len(self.values) > 1 and rng.random() < 0.5
        kind, step = (latest, rng.choice(TAILS + STATEMENTS)) if is_tail else rng.choice(self.steps)
        if self.has_python and rng.random() < 0.25:
            block = re.sub(
                "{question}",
                lambda _: f"({random_python.question(rng)})",
                rng.choice(random_python.BLOCKS),
            )
            kind, step = latest, block + "\n{any} * gain"
        template = _spell(rng, step).replace("{any}", f"{{{kind}}}")
        needed = _fields(template)
        if needed & STEPS.keys() - {k for _, k in self.values}:
            return False
        if "inner" in needed and not self.may_nest:
            return False
        operands = []

        def fill(match):
            if match[1] in LAYERS:
                return f"self.{self._member(match[1])}"
            if match[1] == "lt":
                return "<"
            if match[1] == "same":
                return operands[0]
            names = [name for name, k in self.values if k == match[1]]
            # Chains, which can be fused, are likelier than branches.
            fresh = names[-1] not in operands and rng.random() < 0.7
            operands.append(names[-1] if fresh else rng.choice(names))
            return operands[-1]

        *earlier, line = re.sub(r"\{(\w+)\}", fill, template).split("\n")
        if step not in STATEMENTS:
            self.values.append((f"v{len(self.values)}", kind))
            line = f"{self.values[-1][0]} = {line}"
        self.lines += [*earlier, line]
        return True

    def source(self, name, results):
        members = [f"self.{key} = {new}" for key, (_, new) in self.members.items()]
        members += random_python.MEMBERS * self.has_python
        arguments = "x, extra=None" if self.has_python else "x"
        methods = (
            ["def __init__(self):", "super().__init__()", *members],
            [f"def forward(self, {arguments}):", *self.lines, f"return {results}"],
        )
        return "\n    ".join([f"class {name}(nn.Module):", *map("\n        ".join, methods)])


def _edit(rng, templates, members):
    """One of the templates that applies to these members, or `pass`."""
    kinds = {
        "layer": {"conv", "point", "down", "wide", "line", "fc", "ln", "norm"},
        "child": LAYERS.keys() - {"gain", "factor", "flag"},
    }
    template = rng.choice(templates)
    for field in _fields(template):
        paths = [path for path, (kind, _) in members.items() if kind in kinds.get(field, {field})]
        if not paths:
            return "pass"
        path = rng.choice(paths)
        new = rng.choice(LAYERS[members[path][0]])
        template = template.format(**{field: path, "same": path, "new": new})
    return _spell(rng, template)


def _script(rng, way, members, has_python):
    """The lines before the model is optimized, and those after."""
    before = []
    if way not in FROZEN and rng.random() < 0.4:
        before.append(_edit(rng, ["model.train()", "model.train()", "{child}.train()"], members))
    if way in ("eager", "compile") and rng.random() < 0.15:
        before.append(_edit(rng, HOOKS, members))
    layout = ", channels_last=True" * (rng.random() < 0.25)
    if layout:
        before.append("model.to(memory_format=torch.channels_last)")

    edits = {"eager": EDITS + EAGER_EDITS, "compile": EDITS}.get(way, TENSOR_EDITS)
    edits = edits + random_python.EDITS * 2 * has_python
    after, shape, gradients, extra = [], None, False, ""
    for index in range(rng.randint(1, 2 if way == "compile" else 3 + has_python)):
        if index and way not in FROZEN:
            after += [_edit(rng, edits, members) for _ in range(rng.randint(1, 2))]
        if has_python and rng.random() < 0.6:
            extra = f", extra={_spell(rng, random_python.EXTRAS)}"
        if not index or rng.random() < (0.6 if has_python else 0.3):
            sizes = rng.choice([1, 2, 3, 3, 4]), rng.randint(1, 7), rng.randint(2, 7)
            shape = "({}, C, {}, {})".format(*sizes)
        if not index or rng.random() < 0.4:
            gradients = rng.random() < 0.45
        # Programs repeat steps from the third call, and TorchScript's plans with the second.
        repeats = rng.choice([1, 3] if way == "eager" and not gradients else [1 + (way != "eager")])
        after += [f"call(model, {shape}, gradients={gradients}{layout}{extra})"] * repeats
    return before, after


def write(seed, way=None):
    rng = random.Random(seed)
    (drawn,) = rng.choices(list(WAYS), list(WAYS.values()))
    way = way or drawn
    has_python = way == "eager" and rng.random() < 0.6
    outer, inner = (_Class(rng, way, may_nest, has_python) for may_nest in (True, False))
    members = {f"model.{name}": member for name, member in outer.members.items()}
    parents = [path for path, (kind, _) in members.items() if kind == "inner"]
    members |= {f"{p}.{name}": member for p in parents for name, member in inner.members.items()}

    parts = [f"C = {rng.choice([1, 3, 4, 8, 8, 8, 16, 19, 32])}"]
    if has_python:
        parts.append(random_python.PRELUDE.strip())
    if parents:
        parts.append(inner.source("Inner", [n for n, k in inner.values if k == "image"][-1]))
    names = [name for name, _ in outer.values]
    results = dict.fromkeys([names[-1], *rng.choices(names, k=rng.choice([0, 0, 1, 2]))])
    parts.append(outer.source("Model", f"({', '.join(results)},)"))
    before, after = _script(rng, way, members, has_python)
    parts.append("\n    ".join(["def prepare(model):", *before, "return model"]))
    parts.append("\n    ".join(["def play(model):", *after]))
    settings = {name: False for name in SWITCHES if way == "eager" and rng.random() < 0.07}
    return Program(seed, way, settings, "\n\n".join(parts) + "\n")


def in_training(program):
    source = program.source.replace("    return model\n", "    return model.train()\n")
    # Another call would only repeat steps, and these calls never do.
    lines = source.replace("gradients=False", "gradients=True").splitlines()
    lines = [
        line
        for line, last in zip(lines, ["", *lines], strict=False)
        if not (line == last and "call(" in line)
    ]
    return replace(program, source="\n".join(lines) + "\n")


def as_frozen_script(program):
    """On the example's shape, since a trace holds the branches that it took."""
    layout = ", channels_last=True" * ("channels_last=True" in program.source)
    call = f"    call(model, (2, C, 5, 4), gradients=False{layout})\n"
    classes = program.source.partition("def prepare(model):")[0]
    # `torch.jit.trace` crashes if an op's error is caught.
    classes = re.sub("except( Exception| RuntimeError)?:", "except KeyError:", classes)
    to_layout = ".to(memory_format=torch.channels_last)" * bool(layout)
    source = (
        f"{classes}def prepare(model):\n    return model{to_layout}\n\ndef play(model):\n{call * 2}"
    )
    return replace(program, way="freeze", settings={}, source=source)
