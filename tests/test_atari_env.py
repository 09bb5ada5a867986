from common.atari_env import AtariEnvs, EnvConfig, resolve_rom_id
from common.atari_eval import play, run_episodes
from common.networks.atari import ObsPreprocessor, apply_random_shift

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import get_error_message
from hypothesis import given
from hypothesis import strategies as st

PONG = EnvConfig("pong")


def test_env_ids_are_accepted_as_people_type_them():
    ids = (
        "PongNoFrameskip-v4",
        "ALE/Pong-v5",
        " PONG ",
        "pongnoframeskip-V4",
        "PongDeterministic-v4",
        "ale_py:ALE/Pong-v5",
    )
    assert set(map(resolve_rom_id, ids)) == {"pong"}
    assert resolve_rom_id("UpNDownNoFrameskip-v4") == resolve_rom_id("up_n_down") == "up_n_down"
    assert resolve_rom_id("QbertDeterministic-v4") == "qbert"
    assert "breakout" in get_error_message(resolve_rom_id, "BrakeoutNoFrameskip-v4")
    for rom_id in "joust", "combat", "maze_craze", "warlords":
        assert "two players" in get_error_message(resolve_rom_id, rom_id)


@pytest.mark.parametrize(("noop_max", "expected"), [(30, range(1, 31)), (3, range(1, 4)), (0, [0])])
def test_every_episode_starts_with_1_to_noop_max_frames(noop_max, expected):
    envs, counts = AtariEnvs(EnvConfig("breakout", noop_max), 1, 0, max_steps=1), []
    for _ in range(6 * len(expected)):
        assert envs.step(torch.tensor([0])).truncated[0]
        _, info = envs.envs.reset(options={"reset_mask": np.array([False])})  # only reads the state
        counts.append(info["episode_frame_number"][0])
    assert set(counts) == set(expected)


def test_observations_equal_stock_gymnasium_after_the_same_noop_count():
    stock = gym.wrappers.AtariPreprocessing(gym.make("PongNoFrameskip-v4"), noop_max=0)
    envs = AtariEnvs(PONG, 1, 0)
    stock.reset(seed=0)
    for _ in range(envs.noop_frames[0]):
        stock.env.step(0)
    for action in torch.randint(6, (60, 1)):
        envs.step(action)
        assert np.abs(stock.step(int(action))[0].astype(int) - envs.obs[0, -1].numpy()).max() <= 1


def test_a_breakout_policy_that_never_serves_still_loses_its_lives():
    envs = AtariEnvs(EnvConfig("breakout", sticky_action_prob=0.1), 2, 0)
    steps = [envs.step(torch.zeros(2, dtype=torch.long)) for _ in range(400)]
    assert (sum(step.terminated for step in steps) >= 2).all()
    stock_envs = AtariEnvs(EnvConfig("breakout"), 1, 0, auto_fire=False)
    assert not any(stock_envs.step(torch.tensor([0])).lost_life[0] for _ in range(100))


def test_logged_returns_are_of_whole_episodes_and_unclipped():
    envs = AtariEnvs(EnvConfig("space_invaders"), 1, 0)
    steps = [envs.step(torch.tensor([1]))]
    while not steps[-1].terminated[0]:
        assert envs.pop_episode_returns() == []  # not at a lost life
        steps.append(envs.step(torch.randint(6, (1,))))
    rewards = [step.reward[0] for step in steps]
    assert sum(step.lost_life[0] for step in steps) == 2 and max(rewards) > 1  # of three lives
    assert envs.pop_episode_returns() == [sum(rewards)] and envs.pop_episode_returns() == []


def test_a_truncated_episode_is_logged_and_keeps_its_final_observation():
    short_envs, long_envs = (AtariEnvs(PONG, 1, 0, max_steps=limit) for limit in (100, 1000))
    action, score = torch.tensor([0]), 0
    while not (step := short_envs.step(action)).truncated[0]:
        score += long_envs.step(action).reward[0]
    score += long_envs.step(action).reward[0]
    assert not step.terminated[0] and score < 0 and short_envs.pop_episode_returns() == [score]
    assert (
        np.array_equal(step.final_obs[0, :-1], long_envs.obs[0, :-1])
        and step.final_obs[0, -1].any()
    )
    assert not short_envs.obs[0, :3].any()  # already the next episode's first stack


def test_each_environment_runs_one_whole_episode():
    batch_sizes = []

    def select_action(obs):
        batch_sizes.append(len(obs))
        return torch.randint(4, (len(obs),))

    episodes = run_episodes(EnvConfig("breakout"), select_action, [0, 300], 0, auto_fire=False)
    short, long = (len(episode.actions) for episode in episodes)
    assert not episodes[1].actions[:300].any() and episodes[1].actions[300:].any()
    assert batch_sizes == [2] * short + [1] * (long - short)  # a finished episode costs nothing
    assert "action is 4" in get_error_message(
        play, "breakout", lambda obs: torch.tensor([4]), [0], 0, 0.0
    )

    (episode,) = play("pong", lambda obs: torch.tensor([2]), [0], 0, 0.25)
    assert episode.rewards.sum() == -21 and episode.rewards[-1] == -1


def test_the_masked_rows_hold_pongs_score_and_not_its_field():
    envs, preprocessor = AtariEnvs(PONG, 1, 0), ObsPreprocessor(None, "pong")
    obs_by_score, score = {}, 0
    for t in range(200):
        score += envs.step(torch.tensor([0])).reward[0]
        if t > 20:
            obs_by_score[score] = envs.obs
    first, *_, last = obs_by_score.values()
    assert not torch.equal(first[:, :, :10], last[:, :, :10])
    assert torch.equal(first[:, :, 10:13], last[:, :, 10:13])  # the wall, above the field
    assert not preprocessor(last)[:, :, :10].any() and preprocessor(last)[:, :, 10:].all()


@given(st.integers(0, 3), st.integers(1, 6))
def test_a_shift_translates_each_whole_stack_and_fills_with_zeros(max_shift, batch_size):
    states = ObsPreprocessor(None, None)(
        torch.randint(1, 256, (batch_size, 4, 84, 84), dtype=torch.uint8)
    )
    padded, offsets = torch.nn.functional.pad(states, [max_shift] * 4), range(2 * max_shift + 1)
    for state, shifted in zip(padded, apply_random_shift(states, max_shift), strict=True):
        assert any(
            shifted.equal(state[:, y : y + 84, x : x + 84]) for y in offsets for x in offsets
        )


def test_each_stack_gets_an_independent_shift():
    states = torch.rand(1, 4, 84, 84).expand(200, -1, -1, -1)
    assert len(apply_random_shift(states, 1)[:, 0, 40, 40].unique()) == 9
