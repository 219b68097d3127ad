"""A race's record as tables and a chart.

usage: results.py RACE_JSON CHART_FILE
"""

import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Lines = dict[str, dict[str, Row]]  # by workload and dtype, then by contender


def _fastest_peer(line: dict[str, Row]) -> Row | None:
    peers = [row for name, row in line.items() if not name.startswith("intel_ext")]
    return min(peers, key=lambda row: row["ratio"], default=None)


def _table(title: str, lines: Lines, names: list[str], cell: Callable[[Row], str]) -> None:
    print(f"\n| {title} | {' | '.join(names)} |\n|---|{'---|' * len(names)}")
    for label, line in lines.items():
        print(f"| {label} | {' | '.join(cell(line[n]) if n in line else '' for n in names)} |")


def _spread(row: Row) -> str:
    return "{:.2f} ({:.2f} to {:.2f})".format(row["ratio"], *row["ratio_quartiles"])


def _draw(lines: Lines, names: list[str], title: str, file: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.5 + 0.4 * len(lines)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="black", label=names[0])
    for name, marker in zip(names[1:], "osD^vP*X", strict=False):
        rows = {i: line[name] for i, line in enumerate(lines.values()) if name in line}
        axes.scatter([row["ratio"] for row in rows.values()], list(rows), marker=marker, label=name)
    axes.set_yticks(range(len(lines)), list(lines))
    axes.invert_yaxis()
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("{x:g}")
    axes.set(xlabel=f"time, as a multiple of {names[0]}'s", title=title)
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=min(4, len(names)))
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, metadata={"Date": None})


def show(record: dict[str, Any], chart: Path) -> None:
    lines: Lines = {}
    for row in record["rows"]:
        lines.setdefault(f"{row['workload']} {row['dtype']}", {})[row["contender"]] = row
    names = list(dict.fromkeys(row["contender"] for row in record["rows"]))

    ceilings = [row["ceiling_gflops"] for row in record["rows"]]
    print(f"{record['machine']}, torch {record['torch']}")
    print(f"Ceiling: {min(ceilings):.0f} to {max(ceilings):.0f} GFLOP/s")
    time = "{milliseconds:.1f} ({share_of_ceiling:.0%})"
    _table("ms (share of the ceiling)", lines, names, time.format_map)
    _table(f"times {names[0]} (quartiles)", lines, names[1:], _spread)
    if len({row["dtype"] for row in record["rows"]}) > 1:
        _table(
            "times as fast as in the first dtype", lines, names, "{gain_from_dtype:.2f}".format_map
        )
    start = "{first_result_seconds:.1f}, {peak_megabytes:.0f}"
    _table("first result in s, peak MB", lines, names, start.format_map)
    _table("difference from stock", lines, names, "{difference:.0e}".format_map)
    if ratios := [row["ratio"] for line in lines.values() if (row := _fastest_peer(line))]:
        mean = statistics.geometric_mean(ratios)
        print(f"\nFastest peer, times {names[0]}: mean {mean:.2f}, lowest {min(ratios):.2f}")
    _draw(lines, names, record["machine"], chart)


if __name__ == "__main__":
    show(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
