"""Turns a traced graph into a Python function, which tries each run's program before its nodes.

FX's own code generator reaches tensors and children through a module and torch's ops by name. This
one refers to each directly, which is cheaper and needs no module to hold them.
"""

from collections.abc import Callable
from typing import Any

from torch.fx import Node

from ..fusion.facts import Frames, facts
from ..program import Output, Run


class _Writer:
    def __init__(self) -> None:
        self.scope: dict[str, Any] = {}
        self.names: dict[Node, str] = {}

    def refer(self, value: object) -> str:
        name = f"c{len(self.scope)}"
        self.scope[name] = value
        return name

    def define(self, lines: list[str], name: str) -> Callable[..., Any]:
        exec(compile("\n    ".join(lines), f"<intel_ext: {name}>", "exec"), self.scope)
        function: Callable[..., Any] = self.scope.pop("block")
        return function

    def argument(self, value: Any) -> str:
        if isinstance(value, Node):
            return self.names[value]
        if isinstance(value, Output):
            item = f"outputs[{value.index}]"
            return f"{self.refer(value.convert)}({item})" if value.convert else item
        if value is None or type(value) in (bool, int, str):
            return repr(value)
        if isinstance(value, list):
            return f"[{', '.join(map(self.argument, value))}]"
        if type(value) is tuple:
            return f"({''.join(self.argument(item) + ', ' for item in value)})"
        if isinstance(value, dict):
            items = (f"{self.argument(k)}: {self.argument(v)}" for k, v in value.items())
            return f"{{{', '.join(items)}}}"
        if isinstance(value, slice):
            return f"slice{self.argument((value.start, value.stop, value.step))}"
        return self.refer(value)

    def expression(self, node: Node) -> str:
        known = facts(node)
        if known.entry:
            entries, key = known.entry
            return f"{'state' if entries is None else self.refer(entries)}[{self.argument(key)}]"
        if node.op == "get_attr":
            return f"{self.refer(known.read)}()"
        args = list(map(self.argument, node.args))
        if node.kwargs:
            args.append(f"**{self.argument(node.kwargs)}")
        if group := known.group:
            assert group.call is not None
            # `group.call.run`, written out to save a Python frame.
            ways = map(self.refer, (group.call.at_once, group.call.run_in_steps))
            first, second = (f"{way}({', '.join(args)})" for way in ways)
            return (
                f"{self.names[node]} if ({self.names[node]} := {first}) is not None else {second}"
            )
        if node.op == "call_method":
            return f"{args[0]}.{node.target}({', '.join(args[1:])})"
        callee = node.target if known.callee is None else known.callee
        return f"{self.refer(callee)}({', '.join(args)})"


def to_function(
    steps: list[Node | Run], name: str
) -> tuple[Callable[..., Any], dict[int, Frames], int]:
    """A function of the root's `__dict__` and the placeholders, where each line is from, and the
    line of the first group."""
    nodes = [node for step in steps for node in (step.nodes if isinstance(step, Run) else [step])]
    writer = _Writer()
    writer.names = {node: f"v{index}" for index, node in enumerate(nodes)}
    last_reader = {value: node for node in nodes for value in (node, *node.all_input_nodes)}

    parameters = [writer.names[node] for node in nodes if node.op == "placeholder"]
    lines = [f"def block(state, {', '.join(parameters)}):"]
    frames, group_lines = {}, []

    # Activations are freed as early as stock would free them, or earlier.
    def free(done: list[Node], indent: str) -> None:
        if names := [writer.names[v] for v in done if v.op != "get_attr"]:
            lines.append(f"{indent}del {', '.join(names)}")

    def write(node: Node, indent: str = "") -> None:
        lines.append(f"{indent}{writer.names[node]} = {writer.expression(node)}")
        frames[len(lines)] = facts(node).frames
        if facts(node).group:
            group_lines.append(len(lines))
        free([v for v in (node, *node.all_input_nodes) if last_reader[v] is node], indent)

    for step in steps:
        if isinstance(step, Run):
            inputs = ", ".join(map(writer.argument, step.inputs))
            lines.append(f"if (outputs := {writer.refer(step.program)}({inputs})) is None:")
            for node in step.nodes:
                write(node, "    ")
            lines.append("else:")
            for node, result in step.results.items():
                lines.append(f"    {writer.names[node]} = {writer.argument(result)}")
            lines.append("    del outputs")
            inside = set(step.nodes)
            free([v for v in step.inputs if last_reader[v] in inside], "    ")
        elif step.op == "output":
            lines.append(f"return {writer.argument(step.args[0])}")
        elif step.op != "placeholder" and (step.op != "get_attr" or step.users):
            write(step)
    return writer.define(lines, name), frames, min(group_lines, default=0)
