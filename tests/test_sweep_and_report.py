"""Sweeps, reports, the benchmark and the installed package."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import gail_babyai_fake_cond
import hashreward_atari
from common.cli import get_paper_preset, parse_args
from common.run.files import write_json
from tools import benchmark, random_atari, report, sweep
from tools.experiments import aggregation
from tools.experiments.job import Job
from tools.experiments.markdown import (
    build_cost_columns,
    format_ablations,
    format_details,
    format_summary,
)
from tools.experiments.plots import plot_groups
from tools.experiments.results import (
    group_results,
    identify_experiment,
    load_paper_scores,
    read_results,
)
from tools.experiments.tables import TABLES, iterate_entries
from tools.scripts import ROOT_SCRIPTS, get_bundled_path, import_script

import numpy as np
import pytest
from conftest import ROOT, get_error_message, read_checkpoint, read_json, run_python
from torch.utils.tensorboard import SummaryWriter

ONE_ENTRY = ["babyai-2", "--env-id", "GoToLocal", "--method", "oracle", "--fraction", "64"]
SMALL_RUN = [
    "--num-demos",
    "20",
    "--num-envs",
    "16",
    "--total-timesteps",
    "320",
    "--eval-episodes",
    "2",
]


def make_result(script, scores, **flags):
    args = script.Args(**flags)
    config = {
        "script": script.__name__,
        "domain": args.DOMAIN,
        "args": asdict(args),
        "commit": "abc1234",
    }
    config["hardware"] = {"threads": 1, "device": "cpu"}
    return {
        "timesteps": 10**6,
        "seconds": 90,
        "config": config,
        "curves": {},
        "path": f"seed-{args.seed}",
    } | scores


def make_babyai_result(seed, success_rate, **flags):
    return make_result(gail_babyai_fake_cond, {"success_rate": success_rate}, seed=seed, **flags)


def make_atari_result(rom_id, plain, sticky=0, seed=1, noop_max=30, **flags):
    scores = {
        "eval_return": plain,
        "eval_return_sticky": sticky,
        "starts": {"noop_max": noop_max, "fire_reset": False},
    }
    return make_result(hashreward_atari, scores, env_id=rom_id, seed=seed, **flags)


def test_every_table_entry_is_identified_with_its_paper_score():
    entries = [entry for table in TABLES for entry in iterate_entries(table)]
    assert len(entries) == 36 + 9 + 6 + 6 + 117 + 130
    scores = load_paper_scores()
    for entry in entries:
        experiment = identify_experiment(
            entry.script, import_script(get_bundled_path(entry.script)), entry.flags
        )
        assert scores.get(experiment[:3]) == entry.paper_score and not experiment.other_flags
    assert scores["GoToLocal → GoToRedBall", 1_953, "fake-cond"] == 98.9
    assert scores["PickupLoc", 44_250, "expert-fc+blank"] == 94.4
    assert scores["pong", None, "hashreward"] == -5.25


def test_table_6_has_twelve_distinct_sets_of_heads():
    jobs = sweep.plan_jobs(sweep.Args("babyai-6", ["gotolocal"], fraction=[64], seeds=[1]), [])
    runs = [parse_args(gail_babyai_fake_cond.Args, None, job.flags) for job in jobs[1:]]
    heads = {tuple(getattr(run, head) for head in gail_babyai_fake_cond.HEADS) for run in runs}
    assert len(heads) == 12 and all(agent_fc or expert_fc for agent_fc, expert_fc, *_ in heads)
    (job,) = sweep.plan_jobs(sweep.Args("babyai-2", ["GoToLocal"], ["fake-cond"], [64], [1]), [])
    assert job == jobs[2]  # row (c) is run once, for both tables
    assert (
        job.run_directory.name == "BabyAI-GoToLocal-v0__fake-cond__971467b8__1"
    )  # as in release 2f7b542, so its sweeps resume


def test_the_ablations_restore_each_paper_value_exactly_once():
    jobs = sweep.plan_jobs(sweep.Args("atari-ablations", ["PongNoFrameskip-v4"], seeds=[1]), [])
    runs = (asdict(parse_args(hashreward_atari.Args, None, job.flags)) for job in jobs)
    base, *ablations, _ = runs
    assert base == asdict(hashreward_atari.Args(env_id="pong"))
    changes = [item for flags in ablations for item in flags.items() if item not in base.items()]
    expected = get_paper_preset(hashreward_atari.Args)
    del expected["total_timesteps"]
    assert sorted(changes) == sorted(expected.items())


def test_a_grid_gives_every_combination_for_every_script():
    args = sweep.Args(
        seeds=[1], script=[ROOT / "hashreward_atari.py", ROOT / "gail_atari_variants.py"]
    )
    args.grid = ["survival-bonus=-1,0", "norm_adv=True,false"]
    jobs = sweep.plan_jobs(args, ["--preset", "paper"])
    runs = [parse_args(hashreward_atari.Args, None, job.flags) for job in jobs]
    assert [(run.survival_bonus, run.norm_adv) for run in runs] == 2 * [
        (-1, True),
        (-1, False),
        (0, True),
        (0, False),
    ]
    assert {run.network for run in runs} == {"nature"} and len(
        {job.run_directory for job in jobs}
    ) == 8


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("atari-2 --env-id zaxxon", "has no task zaxxon"),
        ("atari-2 --method gial", "has no method gial"),
        ("atari-2 --method gail -- --num-envs 0", "--num-envs"),
        ("atari-2 --method gail -- --seed 7", "pass --seeds"),
        ("atari-2 --method gail -- --env-id=qbert", "pass --env-id before"),
        ("atari-2 --method gail --grid gama=1", "'gama=1'"),
        ("atari-2 --method gail --grid norm-adv=1,0", "true and false"),
        ("babyai-3 --method oracle -- --recurrence 7", "--recurrence is 7"),
        ("babyai-3 --method oracle -- --demos absent.npz", "absent.npz"),
        ("--script absent.py", "existing .py file"),
        ("--seeds 1", "either a table"),
    ],
)
def test_an_invalid_sweep_is_refused_before_any_run(argv, cause):
    table_argv, *extra = argv.split(" -- ")
    assert cause in get_error_message(
        sweep.run_sweep, [*table_argv.split(), "--dry-run", "--", *" ".join(extra).split()]
    )


def test_a_sweep_with_a_demo_file_uses_all_of_it(tmp_path):
    (path := tmp_path / "demos.npz").touch()
    (job,) = sweep.plan_jobs(
        sweep.Args("babyai-2", ["GoToLocal"], ["oracle"], [64], [1]), ["--demos", str(path)]
    )
    assert str(path) in job.flags and "--num-demos" not in job.flags


def test_a_sweep_runs_skips_resumes_and_is_published(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output_directory = tmp_path / "a b"
    argv = [*ONE_ENTRY, "--seeds", "1", "--out", str(output_directory)]

    def list_commands():
        capsys.readouterr()
        sweep.run_sweep([*argv, "--dry-run", "--", *SMALL_RUN])
        return capsys.readouterr().out.splitlines()[1:]

    assert len(list_commands()) == 1 and not output_directory.exists()
    sweep.run_sweep([*argv, "--", *SMALL_RUN])
    assert list_commands() == []
    (result_path,) = output_directory.glob("*/result.json")
    result_path.unlink()
    assert list_commands()[0].endswith(f"--resume '{result_path.parent}'")
    sweep.run_sweep([*argv, "--", *SMALL_RUN])

    report.write_report(report.Args([output_directory]))
    assert (
        "| GoToLocal | 20 | oracle | --eval-episodes 2 --num-envs 16 | 1 |"
        in capsys.readouterr().out
    )
    assert Path("report.png").exists()


def test_a_failed_run_is_named_with_its_log(tmp_path, capsys):
    (path := tmp_path / "empty.npz").touch()
    argv = [*ONE_ENTRY, "--seeds", "1", "--out", str(tmp_path), "--", "--demos", str(path)]
    assert "1 of 1 runs failed" in get_error_message(sweep.run_sweep, argv)
    (log,) = tmp_path.glob("logs/*")
    assert f"Failed, see {log}" in capsys.readouterr().out and "empty.npz" in log.read_text()


def test_a_job_that_gets_slurms_notice_saves_and_is_requeued_to_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    job, requeued = (
        Job(["gail_babyai_baseline.py"], [*SMALL_RUN, "--total-timesteps", "1e6"], tmp_path),
        [],
    )

    def send_notice(seconds):
        time.sleep(seconds)
        if (tmp_path / "checkpoint.pt").exists():
            job.process.send_signal(signal.SIGUSR2)
            requeued.append(job.checkpoint().function)
            sys.exit(-1)  # as submitit's handler does

    monkeypatch.setattr("tools.experiments.job.time", SimpleNamespace(sleep=send_notice))
    with pytest.raises(SystemExit):
        job()
    assert (
        job.process.returncode == 143
        and read_checkpoint(tmp_path)["step"] > 0
        and pickle.dumps(requeued)
    )
    assert requeued[0].argv[-2:] == ["--resume", str(tmp_path)]


@pytest.mark.parametrize(
    ("state", "expected_signals"), [("PREEMPTED", [signal.SIGUSR2]), ("CANCELLED by 0", [])]
)
def test_sigterm_requeues_a_preempted_job_but_not_a_cancelled_one(
    state, expected_signals, tmp_path, monkeypatch
):
    (tmp_path / "sacct").write_text(f"#!/bin/sh\necho {state}\n")
    (tmp_path / "sacct").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    raised_signals = []
    monkeypatch.setattr(signal, "raise_signal", raised_signals.append)
    with pytest.raises(subprocess.CalledProcessError):
        Job(["-c", "raise SystemExit(143)"], [], tmp_path)()
    assert raised_signals == expected_signals


def test_the_tables_match_hand_computed_values_and_escape_user_text(tmp_path):
    results = [
        make_babyai_result(2, 0.9),
        make_babyai_result(1, 0.8, env_id="gotolocal", num_demos=1_953),
        make_babyai_result(3, 1.0),
    ]
    groups = group_results(
        [*results, make_babyai_result(1, 0.5, exp_name="a|<b>$^$", done_detector=False)]
    )
    assert format_details(groups).splitlines()[2:] == [
        "| GoToLocal | 1,953 | fake-cond |  | 3 | 90.0 ± 10.0 (80.0, 90.0, 100.0) | 98.9 | 1.00M | 1.5 | 1 |",
        r"| GoToLocal | 1,953 | agent-fc | --exp-name 'a\|\<b\>\$^\$' | 1 | 50.0 | 90.3 | 1.00M | 1.5 | 1 |",
    ]
    assert (
        format_summary(groups).splitlines()[2] == "| GoToLocal, 1,953 demos | 90.0 ± 10.0 | 50.0 |"
    )
    plot_groups(tmp_path / "plot.png", groups)
    assert "| 98.9 at 1,953 |" in format_details(
        group_results([make_babyai_result(1, 0.9, num_demos=244)])
    )


def test_runs_with_the_same_seed_are_refused_and_other_data_or_starts_are_not_pooled():
    first, second = make_babyai_result(1, 0.9), make_babyai_result(1, 0.8) | {"path": "copy"}
    assert "seed-1 and copy have the same settings and seed 1" in get_error_message(
        group_results, [first, second]
    )
    first["config"]["demos"], second["config"]["demos"] = {"hash": "aaaaaaaa"}, {"hash": "bbbbbbbb"}
    assert [experiment.revision for experiment in group_results([first, second])] == [
        "demos aaaaaa",
        "demos bbbbbb",
    ]
    groups = group_results(
        [make_atari_result("pong", 1), make_atari_result("pong", 1, seed=2, noop_max=0)]
    )
    assert [experiment.starts for experiment in groups] == ["1-30 no-ops", "no no-ops"]


@pytest.fixture
def reference_scores(monkeypatch):
    references = {
        "random": {"eval_return": -20, "eval_return_sticky": -10},
        "expert": {"eval_return": 20, "eval_return_sticky": 10},
    }
    monkeypatch.setattr(
        aggregation,
        "load_reference_scores",
        lambda: {"1-30 no-ops": {"pong": references, "boxing": references}},
    )


@pytest.mark.usefixtures("reference_scores")
def test_the_ablation_table_names_each_group_and_averages_its_normalized_scores():
    results = [
        make_atari_result("boxing", 0, -10, action_input="concat"),
        make_atari_result("pong", 20, 0, action_input="concat"),
        make_atari_result("boxing", 20, 0, sticky_actions=0.0),
        make_atari_result("pong", 10, 5, sticky_actions=0.0),
    ]
    header, _, *rows = format_ablations(group_results(results)).splitlines()
    assert header == "| Group | boxing | boxing, sticky | pong | pong, sticky | Mean, normalized |"
    assert rows == [
        "| `head` | 0.0 | -10.0 | 20.0 | 0.0 | 0.50 |",  # (0.5 + 0 + 1 + 0.5) / 4
        "| `sticky-actions` | 20.0 | 0.0 | 10.0 | 5.0 | 0.75 |",  # (1 + 0.5 + 0.75 + 0.75) / 4
    ]


@pytest.mark.usefixtures("reference_scores")
def test_normalized_scores_match_hand_computed_values():
    groups = group_results([make_atari_result("pong", 10, 0), make_atari_result("boxing", 30, -10)])
    boxing, pong = format_details(groups).splitlines()[2:]
    assert "| -5.25 | 0.75 | 0.50 | 0.36 |" in pong  # (-5.25 + 20.16) / (21 + 20.16)
    assert "| 1.25 | 0.00 | 0.88 |" in boxing
    assert format_summary(groups).splitlines()[3:] == [
        "| pong | 10.0 (0.75) |", "| Games aggregated | 2 |", "| **Median** | 1.00 |", "| **IQM** | 1.00 |",
        "| **Mean, capped at 1** | 0.88 |", "| **Mean** | 1.00 |",
    ]  # fmt: skip
    assert "(" not in format_summary(
        group_results([make_atari_result("pong", 10, noop_max=0)])
    )  # no such references
    results = [
        make_atari_result(rom_id, 20 * seed, seed=seed)
        for rom_id in ("pong", "boxing")
        for seed in (0, 1)
    ]
    assert "| **Mean** | 0.75 [0.50, 1.00] |" in format_summary(group_results(results))


def test_aggregates_weight_games_equally_and_intervals_resample_within_games():
    games = [[0.0, 0.0, 0.0], [0.2], [0.4, 0.8], [3.0]]
    values = [statistic(*games) for statistic in aggregation.STATISTICS.values()]
    assert values == pytest.approx([0.4, (0.2 + 0.6) / 2, (0.2 + 0.6 + 1) / 4, (0.2 + 0.6 + 3) / 4])
    assert aggregation.compute_confidence_interval(aggregation.compute_mean, games) is None
    assert aggregation.compute_confidence_interval(aggregation.compute_mean, [[0, 0], [1, 1]]) == (
        0.5,
        0.5,
    )
    samples = np.random.default_rng(0).normal(size=(2, 200))
    low, high = aggregation.compute_confidence_interval(aggregation.compute_mean, list(samples))
    assert high - low == pytest.approx(2 * 1.96 / 400**0.5, rel=0.15)


def test_publishing_refuses_a_missing_commit_and_an_overwrite_and_shortens_names(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)

    def publish_result(result, overwrite=False):
        write_json(Path("runs/a/result.json"), result)
        report.publish_results(group_results(read_results([Path("runs")])), "trial", overwrite)

    write_json(Path("runs/broken/result.json"), {"success_rate": 1})
    result = make_babyai_result(1, 0.5, exp_name="é" * 300)
    assert "no commit" in get_error_message(
        publish_result, result | {"config": result["config"] | {"commit": None}}
    )
    assert "broken/result.json: it is not a valid result file" in capsys.readouterr().out
    publish_result(result)
    publish_result(result)
    assert "--overwrite" in get_error_message(publish_result, result | {"success_rate": 0.6})
    publish_result(result | {"success_rate": 0.6}, overwrite=True)
    (path,) = Path("results/trial").iterdir()
    assert read_json(path)["success_rate"] == 0.6


@pytest.mark.usefixtures("short_episodes")
def test_the_random_policy_is_reported_with_its_starts(tmp_path):
    random_atari.evaluate_random_policy(
        random_atari.Args(eval_episodes=1, noop_max=7, run_dir=tmp_path)
    )
    assert "| pong | random | --noop-max 7 --eval-episodes 1 | 1-7 no-ops | 1 |" in format_details(
        group_results(read_results([tmp_path]))
    )


def test_the_benchmark_computes_rates_and_phases_from_the_logged_times(tmp_path, monkeypatch):
    def write_events(argv, run_directory, seconds):
        with SummaryWriter(run_directory) as writer:
            for iteration in range(12):  # 100 steps in 4 seconds
                for phase, duration, end in (
                    ("collect", 2, 2),
                    ("discriminator", 1, 3),
                    ("policy", 1, 4),
                ):
                    writer.add_scalar(
                        f"seconds/{phase}",
                        duration,
                        100 * (iteration + 1),
                        walltime=1_000 + 4 * iteration + end,
                    )
        (run_directory / "config.json").write_text('{"script": "", "domain": "", "args": {}}')
        return 7.0

    monkeypatch.setattr(benchmark, "profile_process", write_events)
    monkeypatch.setattr(benchmark, "time", SimpleNamespace(time=lambda: 995))
    assert list(benchmark.time_training("", {}, tmp_path, 1).values()) == [25, 50, 25, 25, 7, 5]


def test_the_benchmark_times_whole_periods_of_discriminator_updates():
    counts = [benchmark.count_warmup_iterations(count, 3) for count in (2, 3, 4, 6, 12)]
    assert counts == [0, 0, 1, 3, 3] and benchmark.count_warmup_iterations(12, 1) == 2


def test_the_benchmark_writes_numbers(tmp_path):
    flags = "--script gail_babyai_baseline --preset fast --seconds 1 --no-untuned --no-chores --no-peer --no-one-thread"
    output = run_python("-m", "tools.benchmark", *flags.split(), "--out", tmp_path / "b").stdout
    (row,) = read_json(tmp_path / "b-training.json")["rows"]
    assert [type(row[name]) for name in ("Steps/s", "Environments alone", "Peak MB")] == [int] * 3
    assert benchmark.format_rows([row]) in output


def test_the_wheel_has_the_scripts_the_demonstrations_and_the_reference_scores(
    tmp_path, monkeypatch
):
    ignored = shutil.ignore_patterns(
        ".*", "runs", "build", "results", "*.png", "*.gif", "*.egg-info"
    )
    source, site = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored), tmp_path / "site"
    run_python(
        "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, source
    )
    monkeypatch.setenv("PYTHONPATH", str(site))
    assert {path.name.replace("-", "_") for path in (site / "bin").iterdir()} == set(ROOT_SCRIPTS)
    process = run_python(
        site / "bin" / "hashreward-atari", "--num-demos", 21, check=False, cwd=tmp_path
    )
    assert (
        f"{site}/common/demos/pong.npz: --num-demos is 21, but there are only 20" in process.stderr
    )
    output = run_python("-m", "tools.report", ROOT / "results" / "atari", cwd=tmp_path).stdout
    assert (
        format_details(group_results(read_results([ROOT / "results" / "atari"]))) in output
        and "| Normalized |" in output
    )
    assert not (site / "docs").exists()


@pytest.mark.parametrize(
    ("devices", "expected"),
    [(["cpu", "cpu"], ""), (["H100", "H100"], "H100"), (["cpu", "H100"], "H100, cpu")],
)
def test_a_row_with_cpu_and_gpu_runs_names_both_devices(devices, expected):
    runs = [
        {"timesteps": 1, "seconds": 60, "config": {"hardware": {"threads": 1, "device": device}}}
        for device in devices
    ]
    assert build_cost_columns(runs)["GPU"] == expected
