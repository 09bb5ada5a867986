"""A report's figure: a panel for each task, a color for each method and a line for each seed."""

import math
import textwrap
from pathlib import Path

from common.run.curves import PANELS
from common.run.files import open_atomic_write
from tools.experiments.results import Experiment, Groups, get_labels

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import EngFormatter

METRICS = "charts/success_rate", "charts/false_negatives", "charts/episodic_return"
TITLES = {names[0]: title for title, names in PANELS.items()}
COLORS = [colormaps["tab20"](i) for i in [*range(0, 20, 2), *range(1, 20, 2)]]


def format_legend_entry(label: str) -> str:
    return textwrap.fill(label, 36, max_lines=5)


def plot_task(subfigure: SubFigure, groups: Groups, labels: dict[Experiment, str]) -> None:
    runs = [(experiment, run) for experiment, runs in groups.items() for run in runs]
    metrics = [name for name in METRICS if any(name in run["curves"] for _, run in runs)]
    metrics = metrics or [METRICS[0] if "success_rate" in runs[0][1] else METRICS[-1]]
    lines, color_order = {}, list(dict.fromkeys(labels.values()))
    for index, metric in enumerate(metrics, start=1):
        axes = subfigure.add_subplot(1, len(metrics), index, title=TITLES[metric], xlabel="steps")
        for experiment, run in runs:
            label = labels[experiment]
            style = {"color": COLORS[color_order.index(label) % len(COLORS)], "linewidth": 1.2}
            if metric in run["curves"]:
                (lines[label],) = axes.plot(*np.transpose(run["curves"][metric]), **style)
            elif index == 1:  # a method without a curve, such as cloning
                final_score = run["success_rate" if "success_rate" in run else "eval_return"]
                lines[f"{label} (final)"] = axes.axhline(final_score, linestyle="--", **style)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
    names = list(map(format_legend_entry, lines))
    legend = axes.legend(lines.values(), names, loc="upper left", bbox_to_anchor=(1, 1), fontsize=9)
    for text in legend.get_texts():
        text.set_parse_math(False)


def plot_groups(path: Path, groups: Groups) -> None:
    tasks = list(dict.fromkeys((experiment.task, experiment.num_demos) for experiment in groups))
    labels = get_labels(groups)
    column_count = 1 if len(tasks) <= 4 else 2
    row_count = math.ceil(len(tasks) / column_count)
    line_count = sum(len(format_legend_entry(label).splitlines()) for label in {*labels.values()})
    row_height = max(3.4, 0.8 + 0.22 * line_count)  # inches, so that a legend fits
    figure = Figure(figsize=(6 + 4 * column_count, row_height * row_count), layout="constrained")
    subfigures = figure.subfigures(row_count, column_count, squeeze=False).flat
    for (task, num_demos), subfigure in zip(tasks, subfigures, strict=False):
        task_groups = {e: runs for e, runs in groups.items() if e[:2] == (task, num_demos)}
        plot_task(subfigure, task_groups, labels)
        title = f"{task}, {num_demos:,} demonstrations" if num_demos else task
        subfigure.suptitle(title, parse_math=False)
    with open_atomic_write(path) as file:
        figure.savefig(file, format=path.suffix[1:] or "png", dpi=100)
