import multiprocessing
import sys
from dataclasses import replace

from common import babyai_bot, babyai_demos
from common.babyai_bot import run_bot_episode, run_bot_episodes
from common.babyai_demos import load_demos, save_demos
from common.babyai_env import TEST_SEEDS, TRAINING_SEEDS, VALIDATION_SEEDS, Level, resolve_env_id
from common.babyai_episodes import DONE, EpisodeResult
from common.babyai_eval import Evaluator, FalseNegativeEstimator, parse_instruction
from common.babyai_observation import VALID_CELL_CODES, decode_cells, tokenize_instruction
from common.babyai_vector_env import QUEUE_LENGTH, BabyAIVectorEnv, EnvShard
from common.errors import DemoError
from common.networks.babyai import Agent

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import get_error_message, run_python
from hypothesis import given, settings
from hypothesis import strategies as st
from minigrid.envs.babyai.core import verifier

GO_TO = "BabyAI-GoToLocal-v0"
LEVELS = sorted(name for name in gym.registry if name.startswith("BabyAI-"))


def run_actions(env, seed, actions):
    env.reset(seed)
    return next(filter(None, map(env.step, actions)))


def are_equal(first, second):
    return len(first) == len(second) and all(
        all(map(np.array_equal, a, b)) for a, b in zip(first, second, strict=True)
    )


@pytest.mark.parametrize("name", ["GoToLocal", "PickupLoc", "PutNextLocal"])
def test_episode_ends_agree_with_minigrids_done_mode(name, monkeypatch):
    env, rng = Level(resolve_env_id(name)), np.random.default_rng(0)
    native = gym.make(resolve_env_id(name)).unwrapped
    seen = set()
    for seed in range(60):
        actions = run_bot_episode(env, seed).actions.tolist()
        for _ in range(seed % 3):  # corrupt some, often right before Done
            actions.insert(
                rng.choice([len(actions) - 1, rng.integers(len(actions))]), int(rng.integers(7))
            )
        if seed % 10 == 0:
            actions = actions[:-1] + [0] * 200
        actual = run_actions(env, seed, actions)
        with monkeypatch.context() as patch:
            patch.setattr(verifier, "use_done_actions", True)
            native.reset(seed=seed)
            for action in actions:
                _, reward, terminated, truncated, _ = native.step(action)
                if terminated or truncated:
                    break
        assert (len(actual.episode.actions), actual.success) == (native.step_count, reward > 0)
        assert actual.timed_out == (not terminated)
        seen.add((actual.success, actual.timed_out))
    assert seen == {(True, False), (False, False), (False, True)}


def test_minigrids_done_variable_changes_nothing(monkeypatch):
    monkeypatch.setenv("BABYAI_DONE_ACTIONS", "1")
    code = f"from common.babyai_bot import *; print(run_bot_episode(Level('{GO_TO}'), 3).actions)"
    assert run_python("-c", code).stdout.endswith(f"{run_bot_episode(Level(GO_TO), 3).actions}\n")


def test_without_done_termination_episodes_run_to_the_limit():
    solution = run_bot_episode(Level(GO_TO), 0).actions.tolist()
    result = run_actions(Level(GO_TO, done_termination=False), 0, solution + [0] * 100)
    assert len(result.episode.actions) == 64 and result.success and not result.timed_out


@pytest.mark.parametrize("env_id", LEVELS)
def test_every_level_is_demonstrated_in_known_words(env_id):
    (episode,) = run_bot_episodes(env_id, range(1))
    assert episode.actions[-1] == DONE and len(episode.cells) == len(episode.actions)
    assert (
        min(tokenize_instruction(episode.instruction)) > 0
        and np.isin(episode.cells, VALID_CELL_CODES).all()
    )
    assert FalseNegativeEstimator(env_id, True).check_success(episode)


@pytest.mark.parametrize("env_id", LEVELS)
def test_the_fast_view_equals_minigrids(env_id):
    """The bot's actions, which open doors and carry objects, and then random ones."""
    env, native = Level(env_id), gym.make(env_id).unwrapped
    for episode in run_bot_episodes(env_id, range(2)):
        env.reset(episode.seed)
        actual, expected = env.images[:], [native.reset(seed=episode.seed)[0]["image"]]
        for action in [*episode.actions, *np.random.default_rng(0).integers(7, size=50)]:
            actual.append(env.env.step(action)[0]["image"])
            expected.append(native.step(action)[0]["image"])
        assert np.array_equal(np.stack(decode_cells(np.array(actual)), axis=-1), expected)


def test_instructions_parse_back_to_their_text():
    env = Level("BabyAI-BossLevel-v0")
    for seed in range(40):
        env.reset(seed)
        assert parse_instruction(env.instruction).surface(env.env) == env.env.mission


def test_the_estimator_verifies_against_the_fake_instruction():
    estimator, episode = FalseNegativeEstimator(GO_TO, True), run_bot_episode(Level(GO_TO), 0)
    *_, color, kind = episode.instruction.split()
    other = "key" if kind != "key" else "box"
    assert estimator.check_success(episode._replace(instruction=f"go to the {kind}"))
    assert not estimator.check_success(episode._replace(instruction=f"go to the {color} {other}"))


def test_each_use_has_its_own_seeds():
    assert (
        babyai_demos.MAX_DEMOS * babyai_bot.MAX_SEED_ATTEMPTS
        <= VALIDATION_SEEDS
        < TEST_SEEDS
        < TRAINING_SEEDS
    )
    assert all(
        queue.ready[0].seed >= TRAINING_SEEDS
        for queue in BabyAIVectorEnv(GO_TO, 8, [0], True).local_shard.queues.values()
    )


def test_workers_change_no_episode_use_a_level_registered_at_run_time_and_exit(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    env_id = "BabyAI-Custom-v0"
    monkeypatch.setitem(gym.registry, env_id, replace(gym.spec(GO_TO), id=env_id))
    single_process = BabyAIVectorEnv(env_id, 33, [5], True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    two_processes = BabyAIVectorEnv(env_id, 33, [5], True)
    workers = multiprocessing.active_children()
    for actions in np.random.default_rng(0).integers(7, size=(30, 33)).tolist():
        first, second = single_process.step(actions), two_processes.step(actions)
        assert list(first) == list(second) and are_equal([single_process.obs], [two_processes.obs])
        assert are_equal(
            *([result.episode for result in item.values()] for item in (first, second))
        )
    two_processes.close()
    for worker in workers:
        worker.join(60)
    assert [worker.exitcode for worker in workers] == [0, 0]
    assert are_equal(load_demos(env_id, None, 60), run_bot_episodes(GO_TO, range(60)))


def test_generating_levels_ahead_changes_no_episode():
    lazy, eager = (EnvShard(gym.spec(GO_TO), [3], True, [0, 1]) for _ in range(2))
    interruptions = iter([False, True])
    eager.generate_ahead(lambda: next(interruptions))
    assert [len(queue.ready) for queue in eager.queues.values()] == [2, 1]
    for actions in np.random.default_rng(0).choice([0, 2, DONE], size=(40, 2)).tolist():
        eager.generate_ahead(lambda: False)
        assert [len(queue.ready) for queue in eager.queues.values()] == [QUEUE_LENGTH] * 2
        assert are_equal([lazy.step(actions)[1]], [eager.step(actions)[1]])


def test_a_failed_validation_resets_the_stopping_rule():
    evaluator = Evaluator(GO_TO, 8, True)
    evaluator.consecutive_passes = 9
    assert evaluator.validate_policy(Agent("light"))["charts/validation_success_rate"] < 0.99
    assert evaluator.consecutive_passes == 0


def test_validations_never_repeat_an_episode_even_after_a_resume(monkeypatch):
    seeds = []

    def succeed_in_all(agent, envs, stock_rule):
        seeds.extend(env.seed for env in envs)
        return [EpisodeResult(None, False, True, True)]

    monkeypatch.setattr("common.babyai_eval.run_greedy_episodes", succeed_in_all)
    first, second, agent = Evaluator(GO_TO, 8, True), Evaluator(GO_TO, 8, True), Agent("light")
    first.validate_policy(agent)
    second.load_state_dict(first.state_dict())
    second.validate_policy(agent)
    assert len(set(seeds)) == 16 and second.consecutive_passes == 2


def test_a_seed_on_which_the_bot_raises_is_skipped():
    (episode,) = run_bot_episodes("BabyAI-SynthS5R2-v0", range(29, 30))
    assert episode.seed > 29 * babyai_bot.MAX_SEED_ATTEMPTS


def test_a_corrupt_or_unwritable_cache_is_regenerated_and_used(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    expected = load_demos(GO_TO, None, 3)
    (cache_path,) = tmp_path.glob("cleanail/*.npz")
    cache_path.write_bytes(cache_path.read_bytes()[:100])
    assert are_equal(load_demos(GO_TO, None, 3), expected)
    assert are_equal(load_demos(GO_TO, str(cache_path), None), expected)
    monkeypatch.setenv(
        "XDG_CACHE_HOME", str(cache_path)
    )  # a file, so not even root can write in it
    assert (
        are_equal(load_demos(GO_TO, None, 3), expected) and "not cached" in capsys.readouterr().out
    )


@pytest.fixture(scope="module")
def episode_file(tmp_path_factory):
    path, episodes = (
        tmp_path_factory.mktemp("episodes") / "clean.npz",
        run_bot_episodes(GO_TO, range(3)),
    )
    save_demos(path, GO_TO, episodes)
    return path, episodes


@settings(max_examples=200)
@given(
    position=st.floats(0, 1, exclude_max=True),
    mask=st.integers(0, 255),
    dtype=st.sampled_from(["i8", ">i4", "f4"]),
    upper=st.booleans(),
)
def test_an_episode_file_gives_the_clean_episodes_or_a_demo_error(
    episode_file, position, mask, dtype, upper
):
    clean_path, expected = episode_file
    arrays, path = dict(np.load(clean_path)), clean_path.with_name("variant.npz")
    arrays |= {
        name: arrays[name].astype(dtype) for name in ("cells", "actions", "lengths", "seeds")
    }
    np.savez_compressed(path, **{name.upper() if upper else name: x for name, x in arrays.items()})
    contents = bytearray(path.read_bytes())
    contents[int(position * len(contents))] ^= mask
    path.write_bytes(contents)
    try:
        assert are_equal(load_demos(GO_TO, str(path), None), expected)
    except DemoError as error:
        assert mask and str(path) in str(error)


def test_a_smaller_set_is_a_prefix_and_the_cache_returns_it_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    small, large = load_demos(GO_TO, None, 7), load_demos(GO_TO, None, 70)
    assert are_equal(large, run_bot_episodes(GO_TO, range(70))) and are_equal(small, large[:7])
    monkeypatch.delattr(babyai_demos, "generate_demos")
    assert are_equal(load_demos(GO_TO, None, 60), large[:60])


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
def test_the_papers_largest_set_loads_in_under_2_gb(tmp_path):
    env_id, path = "BabyAI-PickupLoc-v0", tmp_path / "demos.npz"
    save_demos(path, env_id, run_bot_episodes(env_id, range(100)))
    arrays = dict(np.load(path))
    for name in "instruction_index", "lengths", "seeds", "cells", "actions":
        arrays[name] = np.concatenate([arrays[name]] * 3_540)
    np.savez(path, **arrays)
    code = f"""from gail_babyai_fake_cond import *
demos = copy_episodes_to_device(load_demos({env_id!r}, {str(path)!r}, None), torch.device("cpu"))
print(len(demos), open("/proc/self/status").read().split("VmHWM:")[1].split()[0])"""
    count, kilobytes = map(int, run_python("-c", code).stdout.split()[-2:])
    assert count == 354_000 and kilobytes < 1_950_000


def test_invalid_demonstration_files_are_refused_by_cause(tmp_path):
    path, episodes = tmp_path / "demos.npz", run_bot_episodes(GO_TO, range(2))
    save_demos(path, GO_TO, episodes)
    assert "expected BabyAI-PickupLoc-v0" in get_error_message(
        load_demos, "BabyAI-PickupLoc-v0", str(path), 1
    )
    assert "--num-demos" in get_error_message(load_demos, GO_TO, str(path), 3)
    for change, cause in [
        ({"actions": episodes[0].actions + 1}, "actions has values"),
        ({"actions": episodes[0].actions * 0}, "Done"),
        ({"instruction": "go to the pink ball"}, "pink"),
        ({"instruction": "go to the " + "red " * 77 + "ball"}, "at most 80"),
        ({"cells": episodes[0].cells[1:]}, "shapes"),
        ({"cells": episodes[0].cells * 0 + 9 * 18}, "cell code 162"),  # lava
    ]:
        save_demos(path, GO_TO, [episodes[0]._replace(**change), episodes[1]])
        assert cause in get_error_message(load_demos, GO_TO, str(path), None)


def test_level_names_as_people_type_them():
    assert {resolve_env_id(name) for name in (GO_TO, "GoToLocal", " babyai-gotolocal-V0")} == {
        GO_TO
    }
    assert resolve_env_id("unlockpickup") == "BabyAI-UnlockPickup-v1"
    assert resolve_env_id("UnlockPickup-v0") == "BabyAI-UnlockPickup-v0"
    assert GO_TO in get_error_message(resolve_env_id, "GoToLocl")
