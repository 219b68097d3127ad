"""Graph to graph: finds the groups that one op can run, and decides their layout and precision."""

from torch.fx import Graph

from .groups import Group, fuse_groups
from .layout import use_channels_last
from .options import Options
from .precision import keep_narrow


def rewrite(graph: Graph, options: Options) -> list[Group]:
    """Rewrites `graph` in place, and returns the groups that it now calls."""
    groups = fuse_groups(graph, options)
    if any(group.policy.dtype for group in groups):
        keep_narrow(graph)
    if options.channels_last:
        use_channels_last(graph)
    for node in graph.nodes:
        if "group" in node.meta:
            node.target = node.meta["group"].build(node)
    return groups


__all__ = ["Group", "Options", "rewrite"]
