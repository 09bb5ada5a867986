from functools import partial

from common.atari_demos import load_demos
from common.atari_env import AtariEnvs
from common.atari_eval import RecordedEpisode
from common.errors import ConfigError
from tools import dqn_expert
from tools.dqn_expert import Args, QNetwork, compute_q_lambda_returns, make_agent, select_demos

import numpy as np
import pytest
import torch
from conftest import read_checkpoint


def test_q_lambda_returns_match_hand_computed_values():
    rewards, max_q_values = (
        torch.tensor([[1.0] * 2, [2.0] * 2]),
        torch.tensor([[9.0] * 2, [4.0] * 2, [8.0] * 2]),
    )
    dones = torch.tensor([[False, True], [False, False]])
    returns = compute_q_lambda_returns(rewards, max_q_values, dones, gamma=0.5, q_lambda=0.25)
    assert returns[1].tolist() == [2 + 0.5 * 8] * 2
    assert returns[0].tolist() == [1 + 0.5 * (0.25 * 6 + 0.75 * 4), 1]


def test_ties_go_to_fire_and_then_to_the_lowest_action(monkeypatch):
    monkeypatch.setattr(QNetwork, "forward", lambda self, q_values: q_values)
    q_values = torch.tensor([[0.99, 0.0, 1.0], [1.0, 0.99, 1.0], [0.0, 0.0, 1.0]])
    assert make_agent(Args(), 3).select_action(q_values).tolist() == [0, 1, 2]


def test_the_best_distinct_episodes_of_each_frame_phase_are_selected():
    noop_frames_and_returns = [(1, 9), (5, 8), (9, 7), (5, 8), (2, 1), (6, 3), (4, 2)]
    candidates = [
        RecordedEpisode(None, 0, n, np.array([r]), None, np.array([r]))
        for n, r in noop_frames_and_returns
    ]
    assert [episode.rewards[0] for episode in select_demos(candidates, 9)] == [2, 9, 3, 8, 1, 7]
    assert len(select_demos(candidates, 4)) == 4


@pytest.mark.usefixtures("short_episodes", "cached_random_obs")
def test_a_new_game_gets_the_newest_recording_of_its_first_run(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    flags = {
        "total_timesteps": 1,
        "num_envs": 1,
        "num_demos": 1,
        "candidates": 1,
        "eval_episodes": 1,
    }

    def get_provenance():
        return str(np.load(tmp_path / "cleanail/freeway.npz")["provenance"])

    dqn_expert.train(Args(env_id="Freeway", run_dir=tmp_path / "first", **flags))
    assert len(load_demos("freeway", None, 1)) > 30
    assert "--env-id Freeway --total-timesteps 1 " in get_provenance()
    dqn_expert.train(Args(resume=tmp_path / "first", total_timesteps=64))
    assert '"timesteps": 64' in get_provenance()

    earlier_recording = (tmp_path / "first/freeway-64.npz").read_bytes()
    dqn_expert.train(Args(resume=tmp_path / "first", tie_margin=0.5))
    assert "--tie-margin 0.5" in get_provenance()
    assert (tmp_path / "first/freeway-64.npz").read_bytes() == earlier_recording
    assert (tmp_path / "first/freeway-64-2.npz").exists()

    dqn_expert.train(Args(env_id="Freeway", run_dir=tmp_path / "second", **flags))
    assert '"timesteps": 64' in get_provenance()


@pytest.mark.usefixtures("short_episodes", "cached_random_obs")
def test_a_run_that_reached_its_target_resumes_only_for_a_higher_target(tmp_path, monkeypatch):
    monkeypatch.setattr(dqn_expert, "RETURN_WINDOW", 2)
    monkeypatch.setattr(dqn_expert, "AtariEnvs", partial(AtariEnvs, max_steps=40))
    flags = {"num_envs": 2, "num_demos": 1, "candidates": 1, "eval_episodes": 1}
    dqn_expert.train(Args(run_dir=tmp_path, total_timesteps=9_999, target_return=-21, **flags))
    step = read_checkpoint(tmp_path)["step"]
    assert 0 < step < 9_999

    dqn_expert.train(Args(resume=tmp_path, tie_margin=0.5))
    assert read_checkpoint(tmp_path)["step"] == step

    with pytest.raises(ConfigError, match="--target-return"):
        dqn_expert.train(Args(resume=tmp_path, total_timesteps=step + 1))
    dqn_expert.train(Args(resume=tmp_path, total_timesteps=step + 1, target_return=21))
    assert read_checkpoint(tmp_path)["step"] > step
