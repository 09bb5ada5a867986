"""A report's Markdown tables: the details of each experiment, and a summary by task and method."""

import re
import statistics
from collections import defaultdict
from typing import Any

from tools.experiments.ablations import ABLATION_GROUPS, identify_ablation_group
from tools.experiments.aggregation import (
    STATISTICS,
    compute_confidence_interval,
    compute_normalized_scores,
    compute_paper_normalized_score,
)
from tools.experiments.results import (
    STEP_NOOP_STARTS,
    Experiment,
    Groups,
    Result,
    get_labels,
    load_paper_scores,
)

Row = dict[str, str]

SCORE_COLUMNS = {  # title -> key in result.json, scale
    "Done rule %": ("success_rate", 100),
    "Stock rule %": ("stock_success_rate", 100),
    "Score": ("eval_return", 1),
    "Sticky score": ("eval_return_sticky", 1),
    "Recorded score": ("demo_return", 1),
}
NORMALIZED_COLUMNS = {"Normalized": "eval_return", "Sticky normalized": "eval_return_sticky"}


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&!~$]|\b_|_\b)", r"\\\1", " ".join(text.split()))


def format_markdown_table(rows: list[Row]) -> str:
    """Columns that are empty in every row are omitted."""
    all_titles = dict.fromkeys(title for row in rows for title in row)
    titles = [title for title in all_titles if any(row.get(title) for row in rows)]
    lines = [titles, ["---"] * len(titles), *([row.get(t, "") for t in titles] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def format_rows(rows: list[dict[str, Any]]) -> str:
    """Rows of numbers and text, in which None is an empty cell."""
    cells = [{k: "" if v is None else str(v) for k, v in row.items()} for row in rows]
    return format_markdown_table(cells)


def format_mean_std(values: list[float]) -> str:
    """The mean, and the sample standard deviation if there are several values."""
    std = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.1f}{std}"


def format_paper_score(experiment: Experiment) -> str:
    """For a number of demonstrations that the paper did not try, its figure at the nearest one."""
    task, num_demos, method, *_ = experiment
    scores = {n: x for (t, n, m), x in load_paper_scores().items() if (t, m) == (task, method)}
    if not scores:
        return ""
    nearest = min(scores, key=lambda count: abs((count or 0) - (num_demos or 0)))
    return f"{scores[nearest]:g}" + (f" at {nearest:,}" if nearest not in (num_demos, None) else "")


def build_cost_columns(runs: list[Result]) -> Row:
    """Steps, time and hardware, over all the machines that the runs were resumed on."""
    columns = {"Steps": f"{statistics.mean(run['timesteps'] for run in runs) / 1e6:.2f}M"}
    if any(run["seconds"] is None for run in runs):
        return columns | {"Minutes": "", "Threads": "", "GPU": ""}
    configs = [run["config"] for run in runs]
    hardware = [s["hardware"] for c in configs for s in [*c.get("earlier_segments", []), c]]
    devices = sorted({machine["device"] for machine in hardware})
    return columns | {
        "Minutes": f"{statistics.mean(run['seconds'] for run in runs) / 60:.1f}",
        "Threads": ", ".join(sorted({str(machine["threads"]) for machine in hardware})),
        "GPU": "" if devices == ["cpu"] else escape_markdown(", ".join(devices)),
    }


def build_row(experiment: Experiment, runs: list[Result]) -> Row:
    # The flags of a released expert are those of its DQN, which PQN's defaults cannot describe.
    is_released_expert = (experiment.method, experiment.starts) == ("expert", STEP_NOOP_STARTS)
    row = {
        "Task": escape_markdown(experiment.task),
        "Demos": f"{experiment.num_demos:,}" if experiment.num_demos else "",
        "Method": escape_markdown(experiment.method),
        "Other flags": "" if is_released_expert else escape_markdown(experiment.other_flags),
        "Revision": escape_markdown(experiment.revision),
        "Starts": experiment.starts,
        "Seeds": str(len(runs)),
    }
    for title, (key, scale) in SCORE_COLUMNS.items():
        values = [scale * run[key] for run in runs if key in run]
        per_seed = f" ({', '.join(f'{value:.1f}' for value in values)})" if len(values) > 1 else ""
        row[title] = format_mean_std(values) + per_seed if values else ""
    row["Paper"] = format_paper_score(experiment)
    for title, key in NORMALIZED_COLUMNS.items():
        scores = compute_normalized_scores(experiment, runs, key)
        row[title] = f"{statistics.mean(scores):.2f}" if scores else ""
    paper_score = compute_paper_normalized_score(experiment) if row["Normalized"] else None
    row["Paper, normalized"] = "" if paper_score is None else f"{paper_score:.2f}"
    return row | build_cost_columns(runs)


def format_details(groups: Groups) -> str:
    """A row per experiment, with every seed."""
    return format_markdown_table([build_row(*group) for group in groups.items()])


def format_summary(groups: Groups) -> str:
    """A row per task and a column per method, then the aggregates of normalized Atari scores."""
    rows: dict[str, Row] = defaultdict(dict)
    normalized_scores = defaultdict(list)
    for (experiment, runs), title in zip(
        groups.items(), map(escape_markdown, get_labels(groups).values()), strict=True
    ):
        demos = f", {experiment.num_demos:,} demos" if experiment.num_demos else ""
        key, scale = SCORE_COLUMNS["Done rule %" if "success_rate" in runs[0] else "Score"]
        cell = format_mean_std([scale * run[key] for run in runs])
        if scores := compute_normalized_scores(experiment, runs, key):
            normalized_scores[title].append(scores)
            cell += f" ({statistics.mean(scores):.2f})"
        rows[escape_markdown(experiment.task + demos)][title] = cell

    for title, games in normalized_scores.items():
        for name, statistic in STATISTICS.items() if len(games) > 1 else ():
            rows["Games aggregated"][title] = str(len(games))
            interval = compute_confidence_interval(statistic, games)
            interval_text = f" [{interval[0]:.2f}, {interval[1]:.2f}]" if interval else ""
            rows[f"**{name}**"][title] = f"{statistic(*games):.2f}{interval_text}"
    return format_markdown_table([{"Task": name} | row for name, row in rows.items()])


def format_ablations(groups: Groups) -> str:
    """A row per ablation group: each game's scores, then their normalized mean over the games."""
    rows: dict[str, Row] = {name: {} for name in ABLATION_GROUPS}
    normalized_scores: dict[str, list[float]] = defaultdict(list)
    for experiment, runs in groups.items():
        name = identify_ablation_group(runs[0]["config"]["args"])
        for suffix, key in ("", "eval_return"), (", sticky", "eval_return_sticky"):
            rows[name][experiment.task + suffix] = format_mean_std([run[key] for run in runs])
            normalized_scores[name] += compute_normalized_scores(experiment, runs, key)
    for name, scores in normalized_scores.items():
        rows[name]["Mean, normalized"] = f"{statistics.mean(scores):.2f}"
    return format_markdown_table([{"Group": f"`{name}`"} | x for name, x in rows.items() if x])
