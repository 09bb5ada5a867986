"""Signals, worker processes and resource limits, on scripts that run as a user starts them."""

import multiprocessing
import resource
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import gail_babyai_fake_cond
from common.babyai_vector_env import BabyAIVectorEnv

import psutil
import pytest
import torch
from conftest import ROOT, get_error_message, read_checkpoint
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

SMALL_RUN = "gail_babyai_fake_cond.py --env-id GoToObjS4 --num-demos 20 --eval-episodes 2 --num-envs 32 --disc-batch-size 8"
TIMEOUT_SECONDS = 300  # only so that a hang fails


@contextmanager
def start_python(*argv):
    command = [sys.executable, *map(str, argv)]
    # A shell ignores SIGINT in a background job, and the script would inherit that.
    options = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.default_int_handler)}
    with subprocess.Popen(
        command, cwd=ROOT, stderr=subprocess.PIPE, text=True, **options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def read_logged_steps(run_directory):
    events = EventAccumulator(str(run_directory)).Reload()
    return (
        [e.step for e in events.Scalars("charts/SPS")]
        if "charts/SPS" in events.Tags()["scalars"]
        else []
    )


def list_descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def have_exited(processes):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(is_alive, processes))


def test_sigterm_saves_and_sigkill_loses_only_the_steps_after_the_checkpoint(tmp_path):
    with start_python(*SMALL_RUN.split(), "--run-dir", tmp_path) as process:
        wait_until(lambda: read_logged_steps(tmp_path))
        process.terminate()
        assert process.wait() == 143
    step = read_checkpoint(tmp_path)["step"]
    assert step > 0 and read_logged_steps(tmp_path)[-1] == step
    with start_python("gail_babyai_fake_cond.py", "--resume", tmp_path):
        wait_until(lambda: read_logged_steps(tmp_path)[-1] > step + 640)
    step = read_checkpoint(tmp_path)["step"]
    gail_babyai_fake_cond.train(
        gail_babyai_fake_cond.Args(resume=tmp_path, total_timesteps=step + 640)
    )
    assert read_logged_steps(tmp_path) == list(range(640, step + 641, 640))


def test_a_dead_worker_gives_a_save_and_one_error(tmp_path, monkeypatch):
    step, call_count = BabyAIVectorEnv.step, []

    def kill_worker_in_second_rollout(self, actions):
        call_count.append(1)
        if len(call_count) == 30:
            worker, _ = multiprocessing.active_children()
            worker.kill()
        return step(self, actions)

    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(BabyAIVectorEnv, "step", kill_worker_in_second_rollout)
    args = gail_babyai_fake_cond.Args(
        env_id="GoToObjS4", num_demos=20, num_envs=32, run_dir=tmp_path
    )
    assert "worker process exited" in get_error_message(gail_babyai_fake_cond.train, args)
    assert read_checkpoint(tmp_path)["step"] == 640


def test_a_worker_that_dies_at_start_up_gives_one_error(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr("common.babyai_vector_env.CloudpickleWrapper", lambda _: sys.exit)
    assert "worker process exited" in get_error_message(BabyAIVectorEnv, "GoToObjS4", 32, [0], True)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_during_demo_generation_leaves_no_process(signal_number, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with start_python(
        "gail_babyai_baseline.py", "--num-demos", "1e5", "--run-dir", tmp_path
    ) as process:
        wait_until(lambda: len(list_descendants(process)) >= 3)
        descendants = list_descendants(process)
        process.send_signal(signal_number)
        errors = process.communicate(timeout=TIMEOUT_SECONDS)[1]
    wait_until(lambda: have_exited(descendants))
    assert signal_number == signal.SIGKILL or (
        process.returncode == 130 and "Traceback" not in errors
    )


def test_sigterm_to_a_sweep_saves_its_run_starts_no_more_and_leaves_no_process(tmp_path):
    argv = [
        "--script",
        "gail_babyai_baseline.py",
        "--env-id",
        "GoToObjS4",
        "--",
        "--num-demos",
        "20",
        "--num-envs",
        "16",
    ]
    with start_python("-m", "tools.sweep", "--out", tmp_path, *argv) as process:
        wait_until(lambda: list(tmp_path.glob("*/checkpoint.pt")))
        descendants = list_descendants(process)
        process.terminate()
        assert process.wait() == 143 and descendants and have_exited(descendants)
    (log,) = tmp_path.glob("logs/*")
    assert f"Saved at step {read_checkpoint(tmp_path / log.stem)['step']}." in log.read_text()


def test_a_full_disk_in_the_event_writer_gives_one_line_and_keeps_the_checkpoint(tmp_path):
    with start_python(*SMALL_RUN.split(), "--run-dir", tmp_path) as process:
        wait_until((tmp_path / "checkpoint.pt").exists)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (100, 100))  # every write now fails
        errors = process.communicate(timeout=TIMEOUT_SECONDS)[1]
    assert process.returncode == 1 and "Traceback" not in errors
    assert (
        errors.splitlines()[-1].startswith("error: ")
        and "agent" in read_checkpoint(tmp_path)["parts"]
    )


def test_two_runs_that_start_together_share_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    code = "from common.babyai_demos import *; assert len(load_demos('GoToObj', None, 99)) == 99"
    with start_python("-c", code) as first, start_python("-c", code) as second:
        assert [first.wait(), second.wait()] == [0, 0]
    assert [path.name for path in (tmp_path / "cleanail").iterdir()] == ["BabyAI-GoToObj-v0.npz"]
