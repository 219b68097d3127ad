"""Graph to programs: each straight run of nodes that needs no Python becomes one call into C++.

values     what a program's registers hold, and the builder that makes them
overloads  which of an op's schemas a call from Python means
indexing   `x[...]` as views
layers     fused groups, and the questions about layout that go with them
operators  Python's operators
spellings  every other way in which Python spells an op
runs       cutting a graph into runs
"""

from .runs import Output, Run, cut_into_runs

__all__ = ["Output", "Run", "cut_into_runs"]
