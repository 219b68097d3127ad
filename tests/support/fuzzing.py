"""The differential fuzzer: random models must do what they do in stock PyTorch.

    python tests/support/fuzzing.py --first 0 --count 50000

A result that is not within the accuracy contract of stock's is judged against float64. It may then
be as far off as rounding can take it, which is measured by running float64 with fp32's noise added.
That excuses a ReLU whose input is all but zero, or a norm over near-equal values. Where stock
itself is far from float64, we may be as far.
"""

import argparse
import collections
import copy
import faulthandler
import gc
import linecache
import sys
import traceback
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from unittest import mock

import torch
import torch.nn.functional as F
from blocks import randomize
from random_modules import FROZEN, WAYS, as_frozen_script, in_training, write
from torch import nn
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import intel_ext
from intel_ext.capture.runner import runner_of

TOLERANCE = 2e-5
# Relative to an op's largest result: a few roundings of fp32.
NOISE = 5e-7
NOISY_RUNS = 12
# How many eager runs had their outermost block traced, and how many not.
TRACED = collections.Counter()


def _trace(model, x):
    state = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        traced = torch.jit.trace(model, x.clone(), check_trace=False)
    model.load_state_dict(state)  # a norm in training mode has counted that call
    return traced


def convert(program, model, x, ours):
    """The model as the program's way runs it, with intel_ext or without."""
    optimize = intel_ext.optimize if ours else lambda model, **_: model
    match program.way:
        case "eager":
            return optimize(model, **program.settings)
        case "freeze":
            return torch.jit.freeze(_trace(optimize(model), x))
        case "optimize_frozen":
            return optimize(torch.jit.freeze(_trace(model, x)))
        case "optimize_trace":
            return optimize(_trace(model, x))
        case "optimize_script":
            return optimize(torch.jit.script(model))
    torch.compiler.reset()
    model.compile(backend="intel_ext" if ours else "eager")
    return model


@dataclass
class Seen:
    value: torch.Tensor
    layout: list | None
    floor: float  # an error that is too small to matter, even if the value is zero


class Run:
    """Plays a program, which calls its methods, and keeps all that a user could see."""

    def __init__(self, program, dtype=torch.float32, ours=None, calls=None):
        """With `ours=None` the model stays plain. `calls` says how far stock got."""
        self.program, self.dtype, self.limit = program, dtype, calls
        self.seen, self.calls, self.error = {}, [], None
        self.was_traced, self._patches = False, ExitStack()
        words = "call ready scaled descend watch halve_result halve_result_in_place halve_input"
        words += " patch swap_activations"
        scope = {"torch": torch, "nn": nn, "F": F, "copy": copy, "hooks": [], "__name__": __name__}
        # Functions, since copying a model would copy a method's object along with the hook.
        for word in words.split():
            scope[word] = lambda *a, word=word, **k: getattr(self, word)(*a, **k)
        # TorchScript reads the source, and so do tracebacks.
        file = "<program>"
        linecache.cache[file] = 0, None, program.source.splitlines(keepends=True), file
        exec(compile(program.source, file, "exec"), scope)
        self._log = scope.get("LOG", ())
        try:
            torch.default_generator.manual_seed(program.seed)
            model = scope["prepare"](self.ready(scope["Model"]()))
            if ours is not None:
                example = self.input((2, scope["C"], 5, 4), "channels_last=True" in program.source)
                model = convert(program, model, example, ours)
            with self._patches:
                scope["play"](model)
        except Exception:
            self.error = traceback.format_exc(limit=-6)

    def see(self, name, tensor, has_layout=False, floor=0.0):
        layout = None
        if has_layout and self.program.way == "eager":
            layout = [s for s, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1]
        self.seen[len(self.calls), name] = Seen(tensor.detach().clone(), layout, floor)

    def input(self, shape, channels_last):
        layout = torch.channels_last if channels_last else torch.contiguous_format
        return torch.randn(shape).to(self.dtype, memory_format=layout)

    def call(self, model, shape, gradients, channels_last=False, **extra):
        if self.limit is not None and len(self.calls) == len(self.limit):
            return
        torch.default_generator.manual_seed(len(self.calls))
        leaf = self.input(shape, channels_last).requires_grad_(gradients)
        with torch.set_grad_enabled(gradients):
            x = leaf.clone()
            try:
                results = model(x, **extra)
            except (AssertionError, ValueError) as error:
                if "drawn" not in str(error):
                    raise
                self.see(f"{error!r} is raised", torch.zeros(()))
                results, gradients = (), False
        if runner := runner_of(model):
            self.was_traced |= any(plan.groups for plan in runner.variants)
        self.see("input", x)
        for index, result in enumerate(results):
            self.see(f"result {index}", result, has_layout=True)
        if self.program.way not in FROZEN:
            for name, buffer in model.named_buffers():
                self.see(name, buffer)
            if hasattr(model, "log"):
                stored = model.count, len(model.log), len(self._log), len(model.table)
                self.see("what is stored", torch.tensor(stored))
        if gradients and (self.limit is None or self.limit[len(self.calls)]):
            try:
                self.backward(model, leaf, results)
            except RuntimeError:
                # Stock refuses if a saved value was overwritten. We need not, as we save fewer.
                if self.limit is not None:
                    raise
                gradients = False
        self.calls.append(gradients)

    def backward(self, model, leaf, results):
        leaves = {"input": leaf}
        if self.program.way not in FROZEN:
            leaves |= {name: p for name, p in model.named_parameters() if p.requires_grad}
        loss = sum((y * torch.randn(y.shape).to(self.dtype)).sum() for y in results)
        found = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
        # The gradient of a bias before a norm is nothing but the rounding of the others.
        floor = 1e-6 * max(gradient.abs().max().item() for gradient in found)
        for name, gradient in zip(leaves, found, strict=True):
            self.see(f"gradient of {name}", gradient, floor=floor)

    def ready(self, module):
        return randomize(module).to(self.dtype)

    def patch(self, owner, name, value):
        self._patches.enter_context(mock.patch.object(owner, name, value, create=True))

    def swap_activations(self, model):
        for name, _ in list(model.named_children()):
            if name.startswith("act_"):
                setattr(model, name, nn.Softsign())

    def scaled(self, state):
        return {name: t * 0.75 if t.is_floating_point() else t for name, t in state.items()}

    def descend(self, model):
        """A fused step, which leaves the parameters' versions as they were."""
        if parameters := list(model.parameters()):
            for parameter in parameters:
                parameter.grad = torch.full_like(parameter, 0.25)
            torch.optim.SGD(parameters, lr=0.1, fused=True).step()

    def watch(self, module, args, result):
        count = sum(name.startswith("hook") for _, name in self.seen)
        self.see(f"hook {count}", result, has_layout=True)

    def halve_result(self, module, args, result):
        return result * 0.5

    def halve_result_in_place(self, module, args, result):
        result.mul_(0.5)

    def halve_input(self, module, args):
        return args[0] * 0.5


class Referee(TorchDispatchMode):
    """Unless `seed` is 0, disturbs the ops that round differently from one kernel to the next."""

    OPS = ("convolution", "mm", "norm", "sum", "mean", "attention", "sigmoid", "tanh", "softmax")

    def __init__(self, seed):
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed) if seed else None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.native_batch_norm_backward.default:
            # It subtracts sums from their terms, so its result may be far smaller than their
            # rounding. Stock's kernel also misreads a channels-last batch of one with odd strides.
            with self:
                return decomposition_table[op](*args)
        results = op(*args, **kwargs or {})
        rounds = any(word in op.__name__ for word in self.OPS) and "normal" not in op.__name__
        if rounds and self.generator:
            for y in tree_leaves(results):
                if torch.is_tensor(y) and y.is_floating_point() and y.numel():
                    y += torch.randn(y.shape, generator=self.generator) * NOISE * y.abs().max()
        return results


def _distance(a, b):
    """Where `b` is not finite, `a` must not be either."""
    gap = torch.where(b.isfinite(), (a - b).abs(), torch.where(a.isfinite(), torch.inf, 0))
    return gap.nan_to_num(nan=torch.inf, posinf=torch.inf).max().item()


def _allowed(seen):
    return TOLERANCE * seen.value.nan_to_num(0, 0, 0).abs().max().item() + seen.floor


def _float64(program, stock, noise_seed=0):
    with Referee(noise_seed):
        return Run(program, torch.float64, calls=stock.calls).seen


def compare(program, stock, ours):
    """(verdict, what is wrong)"""
    run = Run(program, ours=ours, calls=stock.calls)
    TRACED[run.was_traced] += program.way == "eager"
    if run.error and not (stock.error and len(run.calls) == len(stock.calls)):  # an edit may fail
        return "failed", run.error
    expected = {key: seen for key, seen in stock.seen.items() if key[0] < len(stock.calls)}
    if odd := run.seen.keys() ^ expected.keys():
        return "failed", f"seen on one side only: {sorted(odd)}"
    doubtful = []
    for key, theirs in expected.items():
        mine = run.seen[key]
        forms = [(s.value.shape, s.value.dtype, s.layout) for s in (mine, theirs)]
        if forms[0] != forms[1]:
            return "failed", f"call {key[0]}, {key[1]}: {forms[0]}, but in stock {forms[1]}"
        if torch.equal(mine.value, theirs.value):
            continue
        if not (mine.value - theirs.value).abs().max().item() <= _allowed(theirs):
            doubtful.append(key)
    if not doubtful:
        return "agreed", None

    exact = _float64(program, stock)
    errors = {key: _distance(run.seen[key].value, exact[key].value) for key in doubtful}
    spread = dict.fromkeys(doubtful, 0.0)
    for attempt in range(NOISY_RUNS + 1):
        other = _float64(program, stock, attempt) if attempt else stock.seen
        for key in doubtful:
            spread[key] = max(spread[key], _distance(other[key].value, exact[key].value))
        allowed = {key: _allowed(exact[key]) + 3 * spread[key] for key in doubtful}
        doubtful = [key for key in doubtful if errors[key] > allowed[key]]
        if not doubtful:
            return "agreed within rounding", None
    key = doubtful[0]
    return "failed", f"call {key[0]}, {key[1]}: off by {errors[key]:.3g}, not {allowed[key]:.3g}"


def judge(program):
    """(verdict, a report if it is "failed")"""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        stock = Run(program)
        if not stock.calls:
            return "refused by stock", None
        verdict, fault = compare(program, stock, ours=True)
        # TorchScript and Dynamo have faults of their own, which show without us too.
        if fault and program.way != "eager" and compare(program, stock, ours=False)[1]:
            return "wrong in stock too", None
    if fault:
        heading = f"seed {program.seed}, {program.way} {program.settings or ''}"
        return verdict, f"{heading}\n{fault}\n\n{program.source}"
    return verdict, None


def lives(seed, way=None):
    """By name: the program as it was drawn, and its model in training and as a frozen script."""
    program = write(seed, way)
    found = {program.way: program, "again, frozen": as_frozen_script(program)}
    return found if program.way in FROZEN else found | {"again, in training": in_training(program)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="how many seeds")
    parser.add_argument("--way", choices=WAYS, help="run every program this way")
    parser.add_argument("--verbose", action="store_true", help="name each seed, to find a crash")
    arguments = parser.parse_args()
    faulthandler.enable()
    gc.freeze()  # or each collection would walk all that torch has imported
    tally = collections.Counter()
    for seed in range(arguments.first, arguments.first + arguments.count):
        for name, program in lives(seed, arguments.way).items():
            if arguments.verbose:
                print(f"running {seed}, {name}", file=sys.stderr, flush=True)
            verdict, report = judge(program)
            tally[name, verdict] += 1
            if report:
                print(report, flush=True)
    print(f"{TRACED[True]:6} of {TRACED.total()} eager runs were traced from the outermost block")
    for (way, verdict), count in sorted(tally.items()):
        print(f"{count:6} {way}: {verdict}")
    return int(any(verdict == "failed" for _, verdict in tally))


if __name__ == "__main__":
    sys.exit(main())
