"""Module to graph, with guards, and the runner that stands in for a block."""
