"""Graph to graph: finds the groups that one op can run, and decides their layout and precision."""

from torch.fx import Graph

from .add_norms import fuse_add_norms
from .facts import facts
from .formulas import fuse_formulas
from .frozen_norms import find_frozen_norms
from .group import Group
from .groups import fuse_groups
from .handover import hand_over_bytes
from .layout import use_channels_last
from .low_rank import scale_low_rank_paths
from .options import Options
from .pooling import use_our_pool
from .precision import keep_narrow
from .sample_norms import fuse_sample_norms


def rewrite(graph: Graph, options: Options) -> list[Group]:
    """Rewrites `graph` in place, and returns the groups that it now calls."""
    if options.conv_bn_folding:
        find_frozen_norms(graph)
    if options.epilogues:
        fuse_add_norms(graph)
        fuse_formulas(graph)
        scale_low_rank_paths(graph)
    groups = fuse_groups(graph, options)
    if options.channels_last and options.aten_overrides and options.epilogues:
        fuse_sample_norms(graph)
    if any(group.form for group in groups):
        hand_over_bytes(graph)
    if any(group.policy.dtype for group in groups):
        keep_narrow(graph)
    if options.channels_last:
        use_channels_last(graph)
    for node in graph.nodes:
        if group := facts(node).group:
            node.target = group.build(node)
        elif options.aten_overrides:
            use_our_pool(node)
    return groups


__all__ = ["Group", "Options", "rewrite"]
