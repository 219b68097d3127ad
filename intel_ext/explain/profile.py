"""Where the time of one real call goes, by the profiler's events and the programs' labels."""

import inspect
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import nn

from .. import _C
from ..capture import context
from ..capture.plan import Plan, Site
from ..capture.tracebacks import Line
from ..inspection.rehearsal import rehearse
from ..inspection.report import Work

_OURS = ("intel_ext::", "program::")
_LAYERS = ("intel_ext::linear", "intel_ext::convolution", "intel_ext::quantized_layer")
_COPIES = {"aten::copy_", "aten::cat"}
# Within one of our layers, these mean that another library made the sums.
_OTHERS_SUMS = re.compile(r"mkldnn|aten::_?(conv|addmm|mm|linear)")


def _within(event: Any) -> Iterator[Any]:
    yield event
    for child in event.cpu_children:
        yield from _within(child)


def _text(line: Line | None) -> str | None:
    return line and f"{os.path.basename(line[0])}:{line[1]}"


def _first_line(module: nn.Module) -> Line | None:
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    return code and (code.co_filename, code.co_firstlineno)


def _joined(names: list[str]) -> str:
    """Siblings share their parent's name."""
    parents, leaves = zip(*(name.rpartition(".")[::2] for name in names), strict=True)
    if len(set(parents)) > 1:
        return names[-1]
    return ".".join(filter(None, (parents[0], "|".join(dict.fromkeys(leaves)))))


class Profile:
    """Under the profiler each node is set up anew, which makes the smallest look dearer."""

    def __init__(
        self,
        model: nn.Module,
        args: Any,
        kwargs: Any,
        methods: dict[int, str | None],
        seconds: float,
    ) -> None:
        """`methods` are by the id of each group. `seconds` is an unprofiled call's time."""
        self._modules = {id(module): (name, module) for name, module in model.named_modules()}
        self._methods = methods
        self._plans: dict[int, Plan | None] = {}  # by module
        self._sites: dict[int, Site] = {}
        self._times: dict[tuple[Any, ...], list[float]] = defaultdict(list)
        self.on_our_kernels: set[int] = set()  # the ids of the modules that ran one
        # A thread has one profiler at a time, and a GPU's ops return before they have run.
        if not torch._C._autograd._profiler_enabled() and all(p.is_cpu for p in model.parameters()):
            for event in self._events(model, args, kwargs):
                self._visit(event, model)
        rows: Any = ((*key, len(times), sum(times) / 1e6) for key, times in self._times.items())
        found = [Work(*row) for row in rows]
        # The time between ops has the profiler's own in it.
        in_python = sum(work.seconds for work in found if work.op is None)
        in_ops = sum(work.seconds for work in found) - in_python
        factor = min(1, max(seconds - in_ops, in_python / 10) / (in_python or 1))
        found = [w if w.op else replace(w, seconds=w.seconds * factor) for w in found]
        self.work = tuple(sorted(found, key=lambda work: -work.seconds))

    def _events(self, model: nn.Module, args: Any, kwargs: Any) -> list[Any]:
        def observe(module: nn.Module, plan: Plan | None) -> Callable[..., Any] | None:
            self._plans[id(module)] = plan
            self._sites.update(plan.sites if plan else {})
            return plan.function if plan else None

        quiet = {"KINETO_LOG_LEVEL": "6"} | dict(os.environ)  # or it logs its start and stop
        profile = torch.autograd.profiler.profile()
        try:
            _C.show_labels(True)
            with context.observed(observe), mock.patch.dict(os.environ, quiet):
                rehearse(model, args, kwargs, within=profile)
        finally:
            _C.show_labels(False)
        return [event for event in profile.function_events if event.cpu_parent is None]

    def _visit(self, event: Any, block: nn.Module) -> None:
        if event.name.startswith(context.BLOCK_EVENT) and event.name[1:].isdecimal():
            block = self._modules.get(int(event.name[1:]), ("", block))[1]
            line, reason = self._why_in_python(block)
            key = self._pattern(block), "Python", "Python", None, _text(line), reason
            self._times[key].append(event.self_cpu_time_total)
        elif event.name.startswith(("@", "aten::", "prim::", *_OURS)) or not event.cpu_children:
            return self._note(event, block)
        for child in event.cpu_children:
            self._visit(child, block)

    def _pattern(self, *modules: Any) -> str:
        names = [self._modules[id(m)][0] for m in modules if id(m) in self._modules]
        return re.sub(r"\d+", "*", _joined(names or [""])) or "(model)"

    def _why_in_python(self, block: nn.Module) -> tuple[Line | None, str | None]:
        if id(block) not in self._plans:
            return None, None
        if (plan := self._plans[id(block)]) is None:
            return _first_line(block), "it takes arguments that are not traced, or keeps changing"
        if plan.refusal:
            return plan.refused_at or _first_line(block), f"it {plan.refusal}"
        if plan.splits:
            name, site = plan.splits[0]
            return site.line, f"`{name}` splits its program"
        return None, None

    def _note(self, event: Any, block: nn.Module) -> None:
        names = [inner.name for inner in _within(event) if not inner.name.startswith("@")]
        ours = [name for name in names if name.startswith(_OURS)]
        # A program makes a view once, and keeps it.
        if not names or (event.name.startswith("@view") and not ours and _COPIES.isdisjoint(names)):
            return
        is_node, plan = event.name.startswith("@"), self._plans.get(id(block))
        labels = map(int, event.name.split()[1:] if is_node else ())
        sites = [self._sites[label] for label in labels if label in self._sites]
        if not is_node and names[0] in _LAYERS and plan and len(plan.groups) == 1:
            sites = [site for site in plan.sites.values() if site.group]
        layers = [site for site in sites if site.group] if ours else []
        modules = [site.module() for site in layers or sites[-1:] if site.module] or [block]
        op = (ours or names)[0]
        what, kernel = op.partition("::")[2] or names[0], "ours" if ours else "stock"
        if ours and ours[0] in _LAYERS and any(map(_OTHERS_SUMS.match, names)):
            kernel = "stock, our epilogue"
        if group := layers[0].group if layers else None:
            what = " + ".join(group.names)
            method = self._methods.get(id(group))
            if method not in (None, "direct") and kernel == "ours":
                kernel = f"ours, {method}"

        line, reason = None, None
        if not ours:
            line, reason = (sites[-1].line, None) if sites else self._why_in_python(block)
        key = self._pattern(*modules), what, kernel, op, _text(line), reason
        self._times[key].append(event.cpu_time_total)
        if ours:
            self.on_our_kernels.update(
                map(id, (*modules, *(s.module() for s in sites if s.module)))
            )
