"""Plots docs/speed.png from the comparison table in docs/performance.md. Requires matplotlib."""

import itertools
import math
import re
from pathlib import Path

from matplotlib import pyplot

DOCS_DIRECTORY = Path(__file__).resolve().parents[2] / "docs"
SERVER_NAMES = ("Caravan", "llama.cpp", "ik_llama.cpp", "OpenVINO")
BAR_WIDTH = 0.2
BAR_STRIDE = 0.21


def read_table() -> list[dict[str, str]]:
    lines = (DOCS_DIRECTORY / "performance.md").read_text().splitlines()
    header_index = next(
        index for index, line in enumerate(lines) if line.startswith("| Workload | Caravan |")
    )
    table = itertools.takewhile(lambda line: line.startswith("|"), lines[header_index:])
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table)
    return [dict(zip(header, row, strict=True)) for row in rows]


def parse_percentage(cell: str) -> float:
    match = re.search(r"(\d+)%", cell)
    return float(match[1]) if match else math.nan


def main() -> None:
    rows = read_table()
    figure, axes = pyplot.subplots(figsize=(11, 3.6), layout="constrained")
    for server_index, server_name in enumerate(SERVER_NAMES):
        percentages = [parse_percentage(row[server_name]) for row in rows]
        offset = BAR_STRIDE * (server_index - (len(SERVER_NAMES) - 1) / 2)
        positions = [row_index + offset for row_index in range(len(rows))]
        axes.bar_label(axes.bar(positions, percentages, BAR_WIDTH, label=server_name), fmt="%.0f")
    axes.set_xticks(range(len(rows)), [row["Workload"].replace("`", "") for row in rows])
    axes.set(ylabel="Throughput (% of the roofline)", ylim=(0, 100))
    figure.legend(loc="outside upper center", ncols=len(SERVER_NAMES), frameon=False)
    figure.savefig(DOCS_DIRECTORY / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
