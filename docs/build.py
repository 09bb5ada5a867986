"""Rebuild the docs' tables and plots, and the normalization references, from results/.

    python -m docs.build

A table stands between `<!-- KIND NAME... -->` and `<!-- end -->`. KIND is a key of RUN_FORMATTERS
for the runs in results/NAME, or `rows` for the rows of results/NAME.json. If the page links to the
first name's NAME.png, that plot is drawn too.
"""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from common.run.files import write_json
from tools.experiments.aggregation import REFERENCE_SCORES_PATH, SCORE_KEYS
from tools.experiments.markdown import format_ablations, format_details, format_rows, format_summary
from tools.experiments.plots import plot_groups
from tools.experiments.results import group_results, read_results

DOCS = Path(__file__).parent
RESULTS = DOCS.parent / "results"
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
RUN_FORMATTERS = {
    "details": format_details,
    "summary": format_summary,
    "ablations": format_ablations,
}
TABLE_PATTERN = r"(<!-- (\w+) ([\w -]+) -->\n).*?(?=<!-- end -->)"
REFERENCE_NAMES = "atari-experts", "atari-random", "atari-references"


def collect_reference_scores() -> dict[str, Any]:
    references: dict[str, Any] = defaultdict(lambda: defaultdict(dict))
    groups = group_results(read_results([RESULTS / name for name in REFERENCE_NAMES]))
    for experiment, (run,) in groups.items():
        scores = {key: run[key] for key in SCORE_KEYS}
        references[experiment.starts][experiment.task][experiment.method] = scores
    return references


def render_doc_tables(page: str, draw_plots: bool = False) -> str:
    def render_table(match: re.Match[str]) -> str:
        marker, kind, names = match[1], match[2], match[3].split()
        if kind == "rows":
            return marker + format_rows(
                json.loads((RESULTS / f"{names[0]}.json").read_text())["rows"]
            )
        groups = group_results(read_results([RESULTS / name for name in names]))
        if draw_plots and kind == "details" and f"({names[0]}.png)" in page:
            plot_groups(DOCS / f"{names[0]}.png", groups)
        return marker + RUN_FORMATTERS[kind](groups)

    return re.sub(TABLE_PATTERN, render_table, page, flags=re.DOTALL)


def main() -> None:
    write_json(REFERENCE_SCORES_PATH, collect_reference_scores())
    for path in PAGES:
        text = render_doc_tables(path.read_text(encoding="utf-8"), draw_plots=True)
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
