"""load_policy and load_reward give the run's own results from stock observations."""

import shutil

import gail_babyai_fake_cond
import hashreward_atari
from common.atari_env import AtariEnvs, EnvConfig
from common.babyai_bot import run_bot_episodes
from common.babyai_env import TEST_SEEDS
from common.babyai_episodes import DONE
from common.babyai_eval import Evaluator
from tools import evaluate, evaluate_stock
from tools.inference import load_policy, load_reward

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import ROOT, get_error_message, list_code_blocks, read_json, run_python

ENV_ID = "BabyAI-GoToObjS6-v1"
FORK_EDIT = (
    "    return Agent(args.network)\n",
    "    agent = Agent(args.network)\n    agent.skip = False\n    return agent\n",
)


@pytest.fixture(scope="module")
def atari_run(tmp_path_factory, short_demos, random_obs):
    run_directory = tmp_path_factory.mktemp("atari")
    flags = {
        "total_timesteps": 128,
        "num_envs": 2,
        "num_steps": 32,
        "pretrain_steps": 1,
        "disc_batch_size": 8,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hashreward_atari, "collect_random_obs", lambda *_: random_obs)
        patch.setattr(hashreward_atari, "evaluate_policy", lambda *_: {})
        hashreward_atari.train(
            hashreward_atari.Args(demos=short_demos, run_dir=run_directory, **flags)
        )
    return run_directory


@pytest.fixture(scope="module")
def fork_run(tmp_path_factory):
    """A partly trained fork whose network computes something else from the same weights."""
    directory = tmp_path_factory.mktemp("fork")
    (directory / "my_fork.py").write_text(
        (ROOT / "gail_babyai_fake_cond.py").read_text().replace(*FORK_EDIT)
    )
    flags = "--num-demos 200 --total-timesteps 12000 --num-envs 16 --disc-batch-size 32"
    flags += " --eval-episodes 100 --run-dir run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT))
        run_python("my_fork.py", "--env-id", ENV_ID, *flags.split(), cwd=directory)
    return directory / "run"


def test_the_atari_policy_and_reward_see_in_stock_gymnasium_what_they_see_in_training(atari_run):
    policy, reward, envs = (
        load_policy(atari_run),
        load_reward(atari_run),
        AtariEnvs(EnvConfig("pong", noop_max=0), 1, 0),
    )
    stock_env = gym.wrappers.AtariPreprocessing(gym.make("PongNoFrameskip-v4"), noop_max=0)
    stock_env = gym.wrappers.FrameStackObservation(stock_env, 4)
    policy_inputs, expected_obs, actions = [], [], []
    policy.agent.register_forward_pre_hook(lambda _, inputs: policy_inputs.append(inputs[0]))
    policy(stock_env.reset(seed=0)[0])
    policy.reset()
    stock_obs = [stock_env.reset(seed=0)[0]]
    for _ in range(30):
        expected_obs.append(envs.obs)
        actions.append(policy(stock_obs[-1]))
        envs.step(torch.tensor(actions[-1:]))
        stock_obs.append(stock_env.step(actions[-1])[0])
    assert torch.cat(policy_inputs[1:]).equal(torch.cat(expected_obs)) and stock_obs[0][0].any()
    assert not policy.agent.training and not reward.disc.training

    expected = hashreward_atari.compute_reward(
        reward.disc, torch.cat(expected_obs), torch.tensor(actions), reward.run.args
    )
    assert (
        reward(stock_obs, actions) == pytest.approx(expected.numpy(), abs=1e-5)
        and len(expected.unique()) > 3
    )
    assert reward(stock_obs[20], actions[20]) == pytest.approx(expected[20].item(), abs=1e-5)
    assert "shape (84, 84)" in get_error_message(policy, stock_obs[0][0])
    assert "float64" in get_error_message(policy, stock_obs[0] / 255)
    assert "from 0 to 5" in get_error_message(reward, stock_obs[0], 6)
    assert "31 observations and 5 actions" in get_error_message(reward, stock_obs, actions[:5])


def test_stock_evaluation_groups_episodes_by_noop_parity(atari_run):
    evaluate_stock.evaluate_in_gymnasium(evaluate_stock.Args(atari_run, eval_episodes=1))
    result = read_json(next(atari_run.glob("evaluations/*/stock*.json")))
    ((noop_count, episode_return),) = result["noop_counts_and_returns"]
    assert 1 <= noop_count <= 30
    scores = {row["No-op count"]: row["Score"] for row in result["rows"] if row["Episodes"]}
    assert scores == {"odd" if noop_count % 2 else "even": episode_return, "any": episode_return}


def test_a_forks_babyai_policy_repeats_its_run_in_stock_minigrid(fork_run, monkeypatch):
    monkeypatch.chdir(fork_run.parent)
    policy, env, outcomes = load_policy(fork_run), gym.make(ENV_ID), []
    for expected in Evaluator(ENV_ID, 100, True).run_episodes(policy.agent, TEST_SEEDS):
        obs, _ = env.reset(seed=expected.episode.seed)
        policy.reset()
        terminations, truncated = [False], False
        while not truncated and (action := policy(obs)) != DONE:  # continues past a stock success
            obs, _, terminated, truncated, _ = env.step(action)
            terminations.append(terminated)
        outcomes.append((any(terminations), terminations[-1] and not truncated))
        assert policy.actions == expected.episode.actions.tolist()
    result, (stock_success_rate, done_success_rate) = (
        read_json(fork_run / "result.json"),
        np.mean(outcomes, axis=0),
    )
    assert 0.5 < stock_success_rate == result["ever_satisfied"]
    assert done_success_rate == result["success_rate"]
    assert "minigrid's dictionary" in get_error_message(policy, obs["image"])


def test_the_stock_rule_equals_minigrids_success_with_done_masked(fork_run):
    policy, env = load_policy(fork_run, script=fork_run.parent / "my_fork.py"), gym.make(ENV_ID)
    policy.agent.actor[-1].bias.data[DONE] = -torch.inf
    successes = []
    for seed in range(TEST_SEEDS, TEST_SEEDS + 100):
        (obs, _), terminated, truncated = env.reset(seed=seed), False, False
        policy.reset()
        while not (terminated or truncated):
            obs, reward, terminated, truncated, _ = env.step(policy(obs))
        successes.append(reward > 0)
    assert 0.5 < np.mean(successes) == read_json(fork_run / "result.json")["stock_success_rate"]


def test_the_babyai_reward_appends_done_to_a_stock_episode(fork_run):
    reward, env = load_reward(fork_run, script=fork_run.parent / "my_fork.py"), gym.make(ENV_ID)
    (episode,) = run_bot_episodes(ENV_ID, range(1, 2))
    actions = episode.actions[:-1].tolist()
    observations = [env.reset(seed=episode.seed)[0], *(env.step(action)[0] for action in actions)]
    (expected,) = gail_babyai_fake_cond.compute_episode_rewards(
        reward.disc, [episode], reward.run.args
    ).tolist()
    assert reward(observations, actions).tolist() == [0] * (len(actions) - 1) + [expected]
    assert reward(observations, [*actions, DONE]).tolist() == [0] * len(actions) + [expected]
    assert "final observation" in get_error_message(reward, observations[:-1], actions)


def test_a_fork_is_evaluated_with_its_own_network_or_not_at_all(fork_run, tmp_path, monkeypatch):
    run_directory, source = (
        shutil.copytree(fork_run, tmp_path / "run"),
        (fork_run.parent / "my_fork.py").read_text(),
    )

    def evaluate_run(**flags):
        evaluate.evaluate_run(evaluate.Args(run_directory, **flags))
        return read_json(next(run_directory.glob("evaluations/*/*.json")))["success_rate"]

    monkeypatch.chdir(tmp_path)
    assert "my_fork.py is not in" in get_error_message(evaluate_run)
    (tmp_path / "my_fork.py").write_text(source)
    expected = read_json(fork_run / "result.json")["success_rate"]
    assert evaluate_run() == expected
    negated_logits = "actor.register_forward_hook(lambda _, x, logits: -logits)"
    (tmp_path / "my_fork.py").write_text(source.replace("skip = False", negated_logits))
    assert "has changed since this run" in get_error_message(evaluate_run)
    assert evaluate_run(script=tmp_path / "my_fork.py") != expected  # so the network does matter

    (run_directory / "my_fork.py").write_text("raise AssertionError('this file must not run')")
    monkeypatch.chdir(run_directory)
    assert "inside a run directory" in get_error_message(evaluate_run)
    assert "inside a run directory" in get_error_message(load_policy, ".", script="my_fork.py")


def test_the_docs_examples_run(atari_run, fork_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(atari_run, "runs/pong")
    shutil.copytree(fork_run, "runs/gotolocal")
    shutil.copy(fork_run.parent / "my_fork.py", ".")
    atari_policy, atari_reward, babyai_policy, babyai_reward = list_code_blocks(
        "docs/inference.md", "python"
    )
    assert len([line for line in atari_policy.splitlines() if line]) <= 10
    variables = {}
    exec(atari_policy + atari_reward, variables)
    assert (
        variables["episode_return"] < -10 and len(variables["rewards"]) == 100
    )  # an untrained policy
    exec(babyai_policy + babyai_reward, variables)
    assert 0 < variables["rewards"].sum() < 1
