"""Plot the measured throughput of the GPU, the CPU and the fastest other library.

    pytest bench --figures results.json && python bench/chart.py results.json speed.png

Several JSON files, such as one from a CPU host and one from a GPU host, are merged in order.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

TILE_KEY = "Haralick's thirteen in each direction, {} levels (tiles per second)"
OBJECT_KEY = "Haralick's thirteen of objects in each direction, 32 levels (objects per second)"
MAP_KEY = "Map, default eight, window {} (thousand pixels per second)"
RECIPE_KEY = "Recipe standard on 64 x 64 RGB, pixels to labels (tiles per second)"
# Axis label: (key in the JSON file, megapixels per unit of its rate).
WORKLOADS = {
    "Classifying RGB tiles": (RECIPE_KEY, 64**2 / 1e6),
    "Tiles: Haralick's thirteen": (TILE_KEY.format(32), 64**2 / 1e6),
    "Tiles: the same at 256 levels": (TILE_KEY.format(256), 64**2 / 1e6),
    "Tiles: Laws, 3 x 3": ("Laws, 3 x 3 (tiles per second)", 64**2 / 1e6),
    "Objects: Haralick's thirteen": (OBJECT_KEY, 432 / 1e6),
    "Map: window 7": (MAP_KEY.format(7), 1e-3),
    "Map: window 31": (MAP_KEY.format(31), 1e-3),
}
BASELINE_SERIES = "Fastest other library, 1 CPU core"
COLORS = {
    BASELINE_SERIES: "#999999",
    "gputex, 1 CPU core": "#56b4e9",
    "gputex, 2 CPU cores": "#0072b2",
    "gputex, GPU, from the host": "#e69f00",
    "gputex, GPU, on the device": "#009e73",
}


def load_results(paths):
    results = defaultdict(dict)
    for path in paths:
        for workload, rates in json.loads(path.read_text()).items():
            results[workload] |= rates
    return results


def iter_bars(rates):
    """Yield the series, rate and annotation of each bar of one workload."""
    baselines = [tool for tool in rates if "gputex" not in tool and "core" in tool]
    if baseline := max(baselines, key=rates.get, default=None):
        yield BASELINE_SERIES, rates[baseline], baseline.split(",")[0]
    yield from ((series, rates[series], "") for series in COLORS if series in rates)


def draw_chart(results, title):
    groups = {
        label: [(series, rate * megapixels, annotation) for series, rate, annotation in bars]
        for label, (key, megapixels) in WORKLOADS.items()
        if (bars := list(iter_bars(results[key])))
    }
    if not groups:
        raise SystemExit("The JSON files contain no charted workload. Run: pytest bench --figures")
    bar_count = sum(map(len, groups.values()))
    figure = Figure(figsize=(9, 1.6 + 0.19 * bar_count), dpi=100, layout="constrained")
    axes, tick_positions, position = figure.subplots(), [], 0
    for bars in groups.values():
        tick_positions.append(position + (len(bars) - 1) / 2)
        for series, rate, annotation in bars:
            bar = axes.barh(position, rate, 0.9, color=COLORS[series])
            axes.bar_label(bar, [f"{float(f'{rate:.2g}'):,g}  {annotation}"], padding=4, size=9)
            position += 1
        position += 0.8
    axes.set_yticks(tick_positions, list(groups))
    axes.set(xscale="log", xlabel="Million pixels per second", ylim=(position - 1, -0.8))
    axes.set_xlim(right=2 * axes.get_xlim()[1])
    axes.set_title(title, loc="right", size=10)
    axes.spines[["top", "right"]].set_visible(False)
    drawn_series = {series for bars in groups.values() for series, _, _ in bars}
    handles = [Patch(color=COLORS[name], label=name) for name in COLORS if name in drawn_series]
    figure.legend(handles=handles, loc="outside lower right", ncols=3, frameon=False)
    return figure


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results_paths", nargs="+", type=Path, help="from pytest bench --figures")
    parser.add_argument("output_path", type=Path, help="the image to write")
    parser.add_argument("--title", default="", help="for example, the hardware and the commit")
    options = parser.parse_args()
    draw_chart(load_results(options.results_paths), options.title).savefig(options.output_path)


if __name__ == "__main__":
    main()
