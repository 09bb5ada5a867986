"""The docs' examples run, and their tables are what the result files say."""

import re
import runpy
import shlex
import shutil
import sys

from common import atari_demos, atari_env, babyai_demos
from docs import build
from tools import evaluate, report, sweep
from tools.experiments.aggregation import load_reference_scores
from tools.inference import load_policy, load_reward

import numpy as np
import pytest
from conftest import ROOT, get_error_message, list_code_blocks, read_json


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_each_demonstration_example_writes_something_that_loads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    for example in list_code_blocks("docs/demonstrations.md", "python"):
        exec(example, {})
    assert len(atari_demos.load_demos("pong", "pong-recording.npz", None)) > 1_500
    for source in "pong-stacks.npz", "mine/pong-v0", "minari/mine/pong-v0":
        assert len(atari_demos.load_demos("pong", source, None)) == 300
    assert len(babyai_demos.load_demos("GoToLocal", "gotolocal-episodes.npz", None)) == 10


@pytest.mark.usefixtures("short_episodes")
def test_the_forking_page_changes_sweeps_and_compares_a_script(
    tmp_path, short_demos, random_obs, monkeypatch, capsys
):
    def run_jobs(jobs, args):
        """The fork's second setting is a real subprocess. The others run here, which is faster."""
        with monkeypatch.context() as patch:
            patch.setattr(atari_env, "collect_random_obs", lambda *_: random_obs)
            argv = [word for word in jobs[0].argv if word != "-m"]
            patch.setattr(sys, "argv", argv)
            runpy.run_path(str((ROOT / argv[0]).with_suffix(".py")), run_name="__main__")
        if jobs[1:]:
            run_local_jobs(jobs[1:], args)

    run_local_jobs = sweep.run_local_jobs
    monkeypatch.setattr(sweep, "run_local_jobs", run_jobs)
    monkeypatch.chdir(tmp_path)
    lines = "".join(list_code_blocks("docs/forking.md", "bash")).splitlines()
    copy_command, _, fork_sweep, original_sweep, report_command = map(shlex.split, lines)
    fork = shutil.copy(ROOT / copy_command[1], tmp_path / copy_command[2])
    for diff in list_code_blocks("docs/forking.md", "diff"):
        old, new = ("".join(x[1:] for x in diff.splitlines(True) if x[0] != sign) for sign in "+-")
        assert fork.read_text().count(old) == 1
        fork.write_text(fork.read_text().replace(old, new))
    flags = "--total-timesteps 1 --num-envs 1 --disc-updates 1 --pretrain-steps 1 --eval-episodes 1"
    for command in fork_sweep, original_sweep:
        sweep.run_sweep(
            [*command[3:], "--seeds", "1", "--", *flags.split(), "--demos", short_demos]
        )

    capsys.readouterr()
    report.write_report(report.Args([tmp_path / report_command[3]]))
    details, summary, _ = capsys.readouterr().out.split("\n\n")
    assert [line.split(" | ")[:2] for line in details.splitlines()[2:]] == [
        ["| pong", "hashreward"],
        *2 * [["| pong", "my_fork"]],
    ]
    assert (
        "--reward-cap 0.5" in details
        and "| Normalized |" in details
        and len(summary.splitlines()) == 3
    )

    (run_directory,) = [
        p.parent
        for p in tmp_path.glob("runs/*/*/config.json")
        if read_json(p)["args"].get("reward_cap") == 0.5
    ]
    rewards = load_reward(run_directory)(
        np.random.default_rng(0).integers(256, size=(6, 4, 84, 84), dtype=np.uint8), range(6)
    )
    assert rewards.min() > 0 and rewards.max() == 0.5
    assert len(load_policy(run_directory).agent.actor) == 3
    evaluate.evaluate_run(evaluate.Args(run_directory, sticky_actions=0.0))
    (path,) = run_directory.glob("evaluations/*/*.json")
    assert read_json(path)["scores"] == read_json(run_directory / "result.json")["eval_scores"]
    fork.unlink()
    assert "my_fork.py is not in" in get_error_message(
        report.write_report, report.Args([run_directory])
    )


@pytest.mark.parametrize("page", build.PAGES, ids=lambda page: page.name)
def test_tables_are_current_and_links_resolve(page):
    text = page.read_text(encoding="utf-8")
    assert build.render_doc_tables(text) == text, "run python -m docs.build"
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (link or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(
                r"^#+ (.+)", target.read_text(encoding="utf-8"), flags=re.MULTILINE
            )
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_packaged_reference_scores_are_current():
    assert load_reference_scores() == build.collect_reference_scores(), "run python -m docs.build"


def test_ci_ends_with_the_readmes_test_command():
    last_line = (ROOT / ".ci" / "run").read_text().splitlines(True)[-1]
    assert last_line in list_code_blocks("README.md", "bash")
