"""The run directory, resuming, and training called from Python."""

import errno
import os
import shlex
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import gail_atari_variants
import gail_babyai_baseline
import gail_babyai_fake_cond
import gail_babyai_oracle_filter
import hashreward_atari
from common import atari_eval
from common.atari_env import collect_random_obs
from common.babyai_bot import run_bot_episodes
from common.babyai_demos import save_demos
from common.cli import RunArgs, parse_args
from common.errors import SignalInterrupt
from common.run import curves
from common.run.checkpoint import load_checkpoint, save_checkpoint
from common.run.directory import Run
from common.run.files import write_json
from common.run.logger import Logger
from tools import bc_atari, bc_babyai, dqn_expert, evaluate

import pytest
import torch
from conftest import (
    ROOT,
    get_error_message,
    have_equal_weights,
    read_checkpoint,
    read_json,
    run_python,
)
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

BABYAI = "--env-id gotoobjs4 --num-demos 20 --eval-episodes 2"
GAIL = f"{BABYAI} --num-envs 16 --disc-batch-size 8"
ATARI = "--num-envs 2 --num-steps 32 --pretrain-steps 2 --disc-batch-size 8 --eval-episodes 1"
SMALL_RUNS = {  # script -> flags, and steps per iteration
    gail_babyai_baseline: (GAIL, 320),
    gail_babyai_oracle_filter: (GAIL, 320),
    gail_babyai_fake_cond: (GAIL, 320),
    bc_babyai: (BABYAI, None),
    hashreward_atari: (ATARI, 64),
    gail_atari_variants: (f"{ATARI} --variant vail", 64),
    bc_atari: ("--eval-episodes 1", None),
    dqn_expert: ("--num-envs 2 --num-demos 1 --candidates 1 --eval-episodes 1", 64),
}
PINS_PATH = ROOT / "tests" / "data" / "pinned_gradient_norms.json"


def parse_script_args(script, *argv):
    return parse_args(script.Args, None, list(map(str, argv)))


def read_logged_steps(run_directory):
    return [
        event.step for event in EventAccumulator(str(run_directory)).Reload().Scalars("charts/SPS")
    ]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != ".lock"}


def check_pinned_behavior(name, parts):
    """Adam's first moments depend on every step of a run. After an intended change: UPDATE_PINS=1.

    The tolerance covers CPUs with other instruction sets.
    """
    norms = {
        part: torch.cat([state["exp_avg"].flatten() for state in parts[part]["state"].values()])
        .norm()
        .item()
        for part in ("optimizer", "disc_optimizer")
        if part in parts
    }
    if os.environ.get("UPDATE_PINS"):
        write_json(PINS_PATH, read_json(PINS_PATH) | {name: norms})
    assert norms == pytest.approx(read_json(PINS_PATH)[name], rel=0.02)


@pytest.mark.usefixtures("short_episodes")
@pytest.mark.parametrize("script", SMALL_RUNS, ids=lambda script: script.__name__)
def test_every_script_is_reproducible_resumes_and_is_evaluated(
    script, tmp_path, short_demos, monkeypatch, request
):
    if script is hashreward_atari:  # one script is enough to show that random play is reproducible
        monkeypatch.setattr(script, "collect_random_obs", partial(collect_random_obs, num_steps=8))
    else:
        request.getfixturevalue("cached_random_obs")
    flags, batch_size = SMALL_RUNS[script]
    args = parse_script_args(
        script, *flags.split(), "--total-timesteps", 2 * (batch_size or 1), "--device", "cpu"
    )
    if args.DOMAIN == "atari" and script is not dqn_expert:
        args = replace(args, demos=short_demos)
        monkeypatch.setattr(script, "load_demos", cache(script.load_demos))
    first, second = tmp_path / "first", tmp_path / "second"
    with monkeypatch.context() as patch:
        if args.DOMAIN == "atari":  # emulators are slow to create, so only the last run evaluates
            patch.setattr(atari_eval, "compute_episode_returns", lambda *_: [0.0])
        for run_directory in first, second:
            script.train(replace(args, run_dir=run_directory))
        script.train(script.Args(resume=second))  # finished: it restores, and changes nothing
    assert have_equal_weights(first, second)
    check_pinned_behavior(script.__name__, read_checkpoint(first)["parts"])

    before, after = read_checkpoint(first), read_checkpoint(second)
    for part in before["parts"].keys() - {"negatives"}:
        states = [
            {k: v for k, v in c["parts"][part].items() if k != "param_groups"}
            for c in (before, after)
        ]
        torch.testing.assert_close(*states, atol=0, rtol=0)
    assert before["rng"].equal(after["rng"]) and before["pretrained"] == after["pretrained"]

    script.train(
        parse_script_args(script, "--resume", second, "--total-timesteps", 2 * before["step"])
    )
    interval = batch_size or before["step"]
    assert read_logged_steps(second) == list(range(interval, 2 * before["step"] + 1, interval))
    updates = [
        read_checkpoint(d)["parts"]["optimizer"]["state"][0]["step"] for d in (first, second)
    ]
    assert updates[1] == 2 * updates[0]

    evaluate.evaluate_run(evaluate.Args(second, device="cpu"))
    result, repeated = read_json(second / "result.json"), {}
    for path in second.glob("evaluations/*/*.json"):
        repeated |= read_json(path)
        assert path.with_suffix(".gif").exists()
    keys = (
        ["eval_return", "eval_return_sticky", "starts"]
        if args.DOMAIN == "atari"
        else ["success_rate", "ever_satisfied"]
    )
    assert [repeated[key] for key in keys] == [result[key] for key in keys]


@pytest.fixture(scope="module")
def baseline_template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("template")
    argv = *GAIL.split(), "--total-timesteps", 640, "--run-dir", directory
    gail_babyai_baseline.train(parse_script_args(gail_babyai_baseline, *argv))
    return directory


@pytest.fixture
def finished_run(baseline_template, tmp_path):
    return shutil.copytree(baseline_template, tmp_path / "run")


def resume_baseline(run_directory, **flags):
    gail_babyai_baseline.train(gail_babyai_baseline.Args(resume=run_directory, **flags))


def test_a_refused_resume_changes_no_file(finished_run):
    files = read_files(finished_run)
    assert "not of gail_babyai_oracle_filter" in get_error_message(
        gail_babyai_oracle_filter.Args, resume=finished_run
    )
    assert "cannot change --gamma from 0.97 to 0" in get_error_message(
        resume_baseline, finished_run, gamma=0
    )
    assert "not a run directory" in get_error_message(resume_baseline, finished_run / "absent")
    assert "is 320; expected at least 640" in get_error_message(
        resume_baseline, finished_run, total_timesteps=320
    )
    args = parse_script_args(gail_babyai_baseline, *GAIL.split(), "--run-dir", finished_run)
    assert "in use" in get_error_message(gail_babyai_baseline.train, args)
    assert "omit --run-dir" in get_error_message(replace, args, resume=finished_run)
    assert read_files(finished_run) == files


def test_a_saved_flag_that_the_script_lacks_is_refused(finished_run):
    config = read_json(finished_run / "config.json")
    write_json(finished_run / "config.json", config | {"args": config["args"] | {"old_flag": 1}})
    assert "--old-flag" in get_error_message(resume_baseline, finished_run)
    assert "--old-flag" in get_error_message(evaluate.evaluate_run, evaluate.Args(finished_run))


def test_a_run_that_met_its_stopping_rule_says_why_it_is_not_extended(finished_run):
    checkpoint = load_checkpoint(finished_run / "checkpoint.pt")
    checkpoint["parts"]["validation"]["consecutive_passes"] = 5
    save_checkpoint(finished_run / "checkpoint.pt", checkpoint)
    files = read_files(finished_run)
    assert "--stop-after" in get_error_message(resume_baseline, finished_run, total_timesteps=960)
    assert read_files(finished_run) == files
    resume_baseline(finished_run, total_timesteps=960, stop_after=6)
    assert read_json(finished_run / "result.json")["timesteps"] == 960


def test_an_interrupted_extension_is_unfinished_and_keeps_the_earlier_result(
    finished_run, monkeypatch
):
    earlier_result = read_json(finished_run / "result.json")
    with monkeypatch.context() as patch, pytest.raises(SignalInterrupt):
        patch.setattr(
            gail_babyai_baseline,
            "update_policy",
            lambda *_: signal.raise_signal(signal.SIGINT) or [],
        )
        resume_baseline(finished_run, total_timesteps=1280)
    assert (
        not (finished_run / "result.json").exists() and read_checkpoint(finished_run)["step"] == 960
    )
    assert read_json(finished_run / "result-640.json") == earlier_result
    resume_baseline(finished_run)  # in the same process
    assert read_json(finished_run / "result.json")["timesteps"] == 1280


def test_a_resume_records_both_commits_and_machines(finished_run, monkeypatch):
    first = read_json(finished_run / "config.json")
    monkeypatch.setattr("common.run.metadata.get_commit", lambda: "abc1234")
    monkeypatch.setattr(os, "cpu_count", lambda: 999)
    resume_baseline(finished_run, total_timesteps=960)
    config = read_json(finished_run / "result.json")["config"]
    (segment,) = config["earlier_segments"]
    assert (config["commit"], config["hardware"]["cores"], config["run_id"]) == (
        "abc1234",
        999,
        first["run_id"],
    )
    assert (segment["commit"], segment["hardware"], segment["end_step"]) == (
        first["commit"],
        first["hardware"],
        640,
    )


def test_a_resume_finds_relative_or_moved_demos_and_refuses_other_data(tmp_path, monkeypatch):
    env_id, run_directory = "BabyAI-GoToObjS4-v0", tmp_path / "run"
    save_demos(tmp_path / "demos.npz", env_id, run_bot_episodes(env_id, range(20)))
    monkeypatch.chdir(tmp_path)
    argv = *GAIL.split(), "--demos", "demos.npz", "--total-timesteps", 1, "--run-dir", run_directory
    gail_babyai_baseline.train(parse_script_args(gail_babyai_baseline, *argv))
    monkeypatch.chdir(ROOT)
    resume_baseline(run_directory, total_timesteps=640)
    moved_path = shutil.copy(tmp_path / "demos.npz", tmp_path / "moved.npz")
    save_demos(tmp_path / "demos.npz", env_id, run_bot_episodes(env_id, range(1, 21)))
    assert "the run's own demonstrations" in get_error_message(resume_baseline, run_directory)
    resume_baseline(run_directory, demos=moved_path, total_timesteps=960)
    assert read_checkpoint(run_directory)["step"] == 960


def test_training_works_in_a_thread(finished_run):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(resume_baseline, finished_run, total_timesteps=960).result()
    assert read_json(finished_run / "result.json")["config"]["args"]["env_id"] == "gotoobjs4"


def test_evaluate_takes_another_level_and_refuses_atari_flags(finished_run):
    evaluate.evaluate_run(evaluate.Args(finished_run, env_id="gotoredball"))
    assert any(finished_run.glob("evaluations/*/BabyAI-GoToRedBall-v0*.gif"))
    assert "for Atari" in get_error_message(
        evaluate.evaluate_run, evaluate.Args(finished_run, sticky_actions=0.1)
    )


@dataclass
class CounterArgs(RunArgs):
    DOMAIN = "babyai"


@contextmanager
def open_counter_run(**flags):
    """A run with one weight, which the test increments."""
    with Run(CounterArgs(**flags)) as run:
        network = torch.nn.Linear(1, 1)
        network.bias.data.zero_()
        run.keep(agent=network)
        run.restore_checkpoint()
        yield run, network.bias.data


def test_a_directory_has_one_process_at_a_time(tmp_path):
    with open_counter_run(run_dir=tmp_path):
        assert "another process" in get_error_message(open_counter_run(run_dir=tmp_path).__enter__)
    with open_counter_run(run_dir=tmp_path) as (run, _):  # the first run wrote nothing
        assert "before run.restore_checkpoint()" in get_error_message(
            run.keep, late=torch.nn.Linear(1, 1)
        )


def test_a_resume_in_the_same_second_purges_the_steps_after_the_checkpoint(tmp_path, monkeypatch):
    for process_id, start_step, steps in (9, 0, [1, 2, 3]), (1, 1, [2]):  # 1 sorts before 9
        monkeypatch.setattr(os, "getpid", partial(int, process_id))
        logger = Logger(tmp_path, {"args": {"track": False}}, start_step)
        for step in steps:
            logger.write_scalars({"charts/SPS": 1.0}, step)
        logger.close()
    assert read_logged_steps(tmp_path) == [1, 2]


def test_runs_started_in_the_same_second_get_their_own_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.strftime", lambda _: "now")
    with open_counter_run() as (first, _), open_counter_run() as (second, _):
        assert second.directory == Path(f"{first.directory}-2")


@pytest.mark.parametrize("is_logged", [True, False])
def test_nan_stops_the_run_and_keeps_the_last_finite_checkpoint(tmp_path, monkeypatch, is_logged):
    monkeypatch.setattr("common.run.directory.CHECKPOINT_INTERVAL_SECONDS", 0)

    def train():
        with open_counter_run(run_dir=tmp_path, total_timesteps=9) as (run, count):
            for _ in run.iterate_training(1):
                count.add_(1 if run.global_step < 4 else torch.nan)
                run.log({"losses/loss": count} if is_logged else {})

    assert "is nan at step 4" in get_error_message(train)
    assert (
        read_checkpoint(tmp_path)["parts"]["agent"]["bias"]
        == read_checkpoint(tmp_path)["step"]
        == 3
    )


def test_a_failed_save_keeps_the_previous_checkpoint(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    save_checkpoint(path := tmp_path / "checkpoint.pt", {"step": 1, "parts": {}})
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    assert "No space left" in get_error_message(save_checkpoint, path, {"step": 2})
    assert load_checkpoint(path)["step"] == 1 and list(tmp_path.iterdir()) == [path]


def test_corrupt_newer_and_pickled_checkpoints_are_refused(tmp_path):
    save_checkpoint(path := tmp_path / "checkpoint.pt", {"format_version": 3, "parts": {}})
    assert "format 3" in get_error_message(load_checkpoint, path)
    path.write_bytes(path.read_bytes()[:200])
    assert "corrupt" in get_error_message(load_checkpoint, path)
    save_checkpoint(path, {"parts": Path()})
    assert "not a cleanail checkpoint" in get_error_message(load_checkpoint, path)


def test_ctrl_c_in_pretraining_saves_and_prints_commands_that_can_be_pasted(tmp_path, capsys):
    directory = tmp_path / "it's a run"
    with pytest.raises(SignalInterrupt), open_counter_run(run_dir=directory) as (run, count):
        for _ in run.iterate_pretraining(5):
            if count.add_(1) == 2:
                signal.raise_signal(signal.SIGINT)
    commands = [
        shlex.split(line.split("with: ")[1])
        for line in capsys.readouterr().out.splitlines()
        if "with: " in line
    ]
    assert commands == [["tensorboard", "--logdir", str(directory)], ["--resume", str(directory)]]
    with open_counter_run(resume=directory) as (run, count):
        assert count == 2 and len(list(run.iterate_pretraining(5))) == 3


def test_a_second_ctrl_c_stops_within_the_iteration(tmp_path):
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(SignalInterrupt), open_counter_run(run_dir=tmp_path) as (run, count):
        for _ in run.iterate_training(1):
            for _ in range(5):
                count.add_(1)
                signal.raise_signal(signal.SIGINT)
    assert count == 2 and read_checkpoint(tmp_path)["step"] == 0
    assert signal.getsignal(signal.SIGINT) is handler


def test_curves_have_a_title_the_demonstrations_return_and_no_empty_panel(monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    curves.plot_curves(
        None, {"charts/episodic_return": [(1, -20.0), (2, 3.0)]}, "constant on $pong", 19.5
    )
    (axes,) = figures[0].axes
    assert (
        figures[0].get_suptitle() == "constant on $pong"
        and list(axes.lines[1].get_ydata()) == [19.5] * 2
    )


def test_each_tracked_run_has_its_own_wandb_run_which_a_resume_continues(tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in "CONFIG_DIR", "CACHE_DIR", "DATA_DIR":
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "wandb"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    code = """from gail_babyai_baseline import Args, train
for name in "ab":
    train(Args(env_id="GoToObjS4", num_demos=20, num_envs=16, total_timesteps=1, eval_episodes=1,
               run_dir=name, track=True, wandb_project_name="my-project", wandb_entity="my-team"))
train(Args(resume="a", total_timesteps=640))"""
    run_python("-c", code, cwd=tmp_path)
    run_ids = [read_json(tmp_path / name / "config.json")["run_id"] for name in "ab"]
    logs = sorted(tmp_path.glob("?/wandb/offline-run-*/*.wandb"))
    assert {log.stem for log in logs} == {f"run-{run_id}" for run_id in run_ids} and len(
        set(run_ids)
    ) == 2
    for text in b"losses/policy_loss", b"disc_batch_size", b"my-project", b"my-team":
        assert all(text in log.read_bytes() for log in logs)
