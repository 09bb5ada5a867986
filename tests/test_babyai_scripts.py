import math
from collections import Counter
from dataclasses import replace

import gail_babyai_baseline as baseline
import gail_babyai_fake_cond as fake_cond
import gail_babyai_oracle_filter as oracle
from common.babyai_bot import run_bot_episodes
from common.babyai_env import Level
from common.babyai_episodes import DONE, Episode, collate_episodes
from common.babyai_observation import VALID_CELL_CODES, VOCABULARY, ObsSequence
from common.networks.babyai import Agent, TrajectoryEncoder
from common.networks.babyai_encoders import (
    HIDDEN_SIZE,
    AttributeQueryEncoder,
    Conv3x3On2x2,
    Conv3x3On4x4,
)
from tools import bc_babyai

import numpy as np
import pytest
import torch
from conftest import get_error_message, have_equal_weights, read_checkpoint, read_json, run_python
from hypothesis import given
from hypothesis import strategies as st
from minigrid.minigrid_env import MiniGridEnv

SCRIPTS = [baseline, oracle, fake_cond]
TINY = {
    "env_id": "GoToObjS4",  # so small that a new policy sometimes succeeds
    "total_timesteps": 3 * 16 * 20,
    "num_envs": 16,
    "num_demos": 20,
    "disc_batch_size": 8,
    "eval_episodes": 1,
    "eval_interval": 2,
    "device": "cpu",
}


def train_briefly(script, run_directory, **flags):
    script.train(script.Args(**TINY | flags, run_dir=str(run_directory)))
    return run_directory


@pytest.fixture(scope="module")
def demos():
    return run_bot_episodes("BabyAI-GoToLocal-v0", range(12))


def make_episode(instruction, *actions):
    return Episode(
        instruction, np.zeros((len(actions), 7, 7), np.uint8), np.array(actions, np.uint8)
    )


@pytest.mark.parametrize("script", [baseline, oracle])
def test_equations_4_5_and_10_match_hand_computed_values(script):
    expert, agent = (
        [make_episode("go", 2, DONE)],
        [make_episode("go", 0, 1, DONE), make_episode("go", DONE)],
    )

    batch = collate_episodes({"expert": expert, "agent": agent})

    def compute_logits(batch):
        return torch.tensor([0.5, 0.8, 0.1, 0.2, 0.3, 0.6]).logit()

    loss, metrics = script.compute_discriminator_loss(compute_logits, batch, script.Args())
    assert loss.item() == pytest.approx(-math.log(0.8) - math.log(0.7 * 0.4) / 2)
    assert metrics["accuracy/discriminator"] == 0.75
    loss, _ = script.compute_discriminator_loss(
        compute_logits, batch, script.Args(sub_trajectories=True)
    )
    assert loss.item() == pytest.approx(
        -math.log(0.5 * 0.8) / 2 - math.log(0.9 * 0.8 * 0.7 * 0.4) / 4
    )


class TableDiscriminator:
    """D looked up by (instruction, actions so far). Any other example has no entry: NaN."""

    def __init__(self, heads, table):
        self.heads, self.table = heads, table

    def __call__(self, batch, forced_done_indices=()):
        names, logits, history = {0: ""} | {v: k for k, v in VOCABULARY.items()}, [], []
        for step, action in enumerate(batch.actions.tolist()):
            instruction = names[
                batch.instructions.tokens[0, batch.instructions.instruction_indices[step]].item()
            ]
            last = DONE if step in forced_done_indices else action
            logits.append(self.table.get((instruction, *history, last), math.nan))
            history = [] if action == DONE else [*history, action]
        return dict.fromkeys(self.heads, torch.tensor(logits).logit())


TABLE = {
    ("key", 1, 2, DONE): 0.9,  # the expert's episode
    ("box", 1, 2, DONE): 0.2,  # ... with a fake instruction
    ("", 1, 2, DONE): 0.7,  # ... with a blank one
    ("key", DONE): 0.1,  # ... and its two prefixes, item ended with Done
    ("key", 1, DONE): 0.5,
    ("key", 0, DONE): 0.4,  # the agent's episode with a fake instruction
    ("", 0, DONE): 0.25,  # ... and with a blank one
}
EXPECTED_LOSSES = {
    "expert_fc": -math.log(0.9) - math.log(0.8),
    "agent_fc": -math.log(0.9) - math.log(0.6),
    "blank_conditioning": -math.log(0.7) - math.log(0.75),
    "done_detector": -math.log(0.9) - math.log(0.9 * 0.5) / 2,
}


@pytest.mark.parametrize(
    "heads", [*([head] for head in EXPECTED_LOSSES), list(EXPECTED_LOSSES)], ids=str
)
def test_equations_6_to_9_match_hand_computed_values(heads):
    expert, agent = [make_episode("key", 1, 2, DONE)] * 2, [make_episode("box", 0, DONE)] * 3
    batch = collate_episodes(
        fake_cond.build_disc_batch(
            expert,
            agent,
            ["key", "box"],
            fake_cond.Args(near_fakes=0, **{head: head in heads for head in EXPECTED_LOSSES}),
        )
    )
    loss, _ = fake_cond.compute_discriminator_loss(TableDiscriminator(heads, TABLE), batch)
    assert loss.item() == pytest.approx(sum(EXPECTED_LOSSES[head] for head in heads), rel=1e-5)


def test_rewards_are_averaged_over_heads_and_only_the_blank_head_omits_the_instruction():
    disc = TableDiscriminator(["agent_fc", "blank_conditioning"], TABLE)
    (reward,) = fake_cond.compute_episode_rewards(
        disc, [make_episode("key", 1, 2, DONE)], fake_cond.Args(reward_epsilon=0.1)
    )
    expected = (math.log(1.1 / 0.2) + math.log(1.1 / 0.4)) / 2 / math.log(11)
    assert reward.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_reward_rises_with_d_from_0_to_1(script):
    rewards = script.compute_bounded_reward(torch.tensor([-50.0, -1, 0, 1, 50]), 0.05)
    assert (rewards.diff() > 0).all()
    assert rewards[[0, 2, 4]].tolist() == pytest.approx(
        [0, math.log(1.05 / 0.55) / math.log(21), 1], abs=1e-6
    )


@given(st.integers(0, 10**6), st.integers(2, 5), st.sampled_from("abz"))
def test_a_fake_instruction_is_any_but_the_true_one(seed, count, true):
    torch.manual_seed(seed)
    known = list("abcde"[:count])
    fakes = fake_cond.assign_fake_instructions([make_episode(true, DONE)] * 200, known, 0.5)
    assert {fake.instruction for fake in fakes} == set(known) - {true}


def test_near_fakes_differ_in_one_attribute_chosen_uniformly():
    torch.manual_seed(0)
    true = "pick up the red key behind you"
    fakes = fake_cond.assign_fake_instructions(
        [make_episode(true, DONE)] * 4000, [true, "open the door"], 0.75
    )
    counts = Counter(fake.instruction for fake in fakes)
    groups = [
        ["open the door"],
        [true.replace("red", color) for color in ("green", "blue", "purple", "yellow", "grey")],
        [true.replace("key", kind) for kind in ("ball", "box")],
        [true[:20] + location for location in ("on your left", "on your right", "in front of you")],
    ]
    assert set(counts) == {text for group in groups for text in group}
    assert [sum(map(counts.get, group)) for group in groups] == pytest.approx([1000] * 4, rel=0.1)


def test_the_light_encoder_distinguishes_the_first_object_named_from_the_second():
    cells = np.full((1, 7, 7), VALID_CELL_CODES[-1], np.uint8)
    texts = "put the red key next to the grey box", "put the grey box next to the red key"
    batch = collate_episodes({"both": [Episode(text, cells, np.array([DONE])) for text in texts]})
    first, second = AttributeQueryEncoder()(batch.cells, batch.instructions)
    assert (first - second).abs().max() > 0.1


@pytest.mark.parametrize("network", ["light", "paper"])
def test_episode_reward_is_independent_of_batch(network, demos):
    disc = baseline.Discriminator(network).eval()
    long_episode = make_episode(
        "put the red ball next to the box, then open the door", *[2] * 40, DONE
    )
    together = baseline.compute_episode_rewards(disc, [*demos, long_episode], baseline.Args())
    alone = [
        baseline.compute_episode_rewards(disc, [item], baseline.Args())
        for item in [*demos, long_episode]
    ]
    torch.testing.assert_close(together, torch.cat(alone))
    assert len(together.unique()) == len(together)


def test_one_pass_gives_every_prefix_with_a_forced_done(demos):
    encoder, batch = TrajectoryEncoder("light"), collate_episodes({"whole": demos})
    torch.nn.init.normal_(encoder.action_embedding.embedding.weight, std=0.01)
    done_prefixes = [
        Episode(text, cells[: t + 1], np.append(actions[:t], np.uint8(DONE)))
        for text, cells, actions, _ in demos
        for t in range(len(actions))
    ]
    prefixes = collate_episodes({"prefix": done_prefixes})
    one_pass = encoder(batch, batch.prefix_indices["whole"])
    torch.testing.assert_close(one_pass, encoder(prefixes)[prefixes.final_indices["prefix"]])


@given(st.lists(st.lists(st.integers(1, 6), min_size=1, max_size=4), min_size=1, max_size=3))
def test_collate_episodes_indexes_each_groups_steps(lengths):
    groups = {
        str(n): [make_episode("go", *[n] * (k - 1), DONE) for k in ks]
        for n, ks in enumerate(lengths)
    }
    batch = collate_episodes(groups)
    for n, ks in enumerate(lengths):
        assert batch.actions[batch.final_indices[str(n)]].tolist() == [DONE] * len(ks)
        assert batch.actions[batch.prefix_indices[str(n)]].tolist() == [n] * (sum(ks) - len(ks))
    assert batch.packed_indices[batch.inverse_indices].tolist() == list(
        range(sum(batch.batch_sizes))
    )


def test_action_headings_match_hand_computed_values():
    batch = collate_episodes(
        {"both": [make_episode("go", 0, 2, 0, DONE), make_episode("go", 2, 1, 3, DONE)]}
    )
    assert batch.action_headings.tolist() == [21 + 0, 21 + 2, 14 + 0, DONE, 2, 7 + 1, 7 + 3, DONE]


@given(st.lists(st.lists(st.integers(0, DONE - 1), max_size=12), min_size=1, max_size=3))
def test_a_level_and_a_batch_agree_on_the_action_headings(action_lists):
    env, seen = Level("BabyAI-GoToLocal-v0"), []
    for actions in action_lists:
        env.reset(0)
        for action in [*actions, DONE]:
            seen.append(env.action_heading)
            env.step(action)
    batch = collate_episodes(
        {"all": [make_episode("go", *actions, DONE) for actions in action_lists]}
    )
    assert batch.action_headings.roll(1).tolist() == seen


@pytest.mark.parametrize(("layer_type", "size"), [(Conv3x3On2x2, 2), (Conv3x3On4x4, 4)])
def test_a_small_map_convolution_equals_conv2d_with_its_gradients(layer_type, size):
    layer, x = layer_type(), torch.randn(5, HIDDEN_SIZE, size, size, requires_grad=True)
    output_gradient = torch.randn_like(x)
    actual, expected = (
        (y, *torch.autograd.grad(y, [x, *layer.parameters()], output_gradient))
        for y in (layer(x), torch.nn.Conv2d.forward(layer, x))
    )
    torch.testing.assert_close(actual, expected, atol=3e-4, rtol=1e-5)
    assert list(layer.state_dict()) == ["weight", "bias"]


@pytest.mark.parametrize("network", ["light", "paper"])
def test_the_policy_resets_its_state_at_each_start_and_equals_its_packed_form(network, demos):
    agent, batch = Agent(network).eval(), collate_episodes({"expert": demos})
    starts = batch.actions.roll(1) == DONE
    if agent.action_embedding:
        torch.nn.init.normal_(agent.action_embedding.embedding.weight, std=0.01)
    headings = batch.action_headings.roll(1)
    obs = ObsSequence(batch.cells[:, None], batch.instructions, headings[:, None], starts[:, None])
    torch.testing.assert_close(
        agent(obs, torch.randn(1, 2, HIDDEN_SIZE))[0][:, 0], agent.compute_log_probs(batch)
    )


@pytest.mark.parametrize("recurrence", [4, 20])
def test_ppo_recomputes_the_rollouts_log_probs_and_values(recurrence, tmp_path, monkeypatch):
    """With a learning rate of 0, every probability ratio is 1, across rollouts and episode ends."""
    gaps, real = [], baseline.compute_ppo_loss

    def record_gap(log_probs, values, batch, args):
        taken = log_probs.gather(-1, batch.actions[..., None])[..., 0]
        gaps.append(max((taken - batch.log_probs).abs().max(), (values - batch.values).abs().max()))
        return real(log_probs, values, batch, args)

    monkeypatch.setattr(baseline, "compute_ppo_loss", record_gap)
    train_briefly(baseline, tmp_path, learning_rate=0.0, recurrence=recurrence)
    assert len(gaps) == 3 * 2 * 4 and max(gaps) < 1e-5


def test_the_log_barrier_has_a_constant_gradient_for_a_rare_action():
    agent, zero = torch.nn.Module(), torch.zeros(1, 1)
    agent.logits = torch.nn.Parameter(torch.tensor([[[0.0, -30.0]]]))
    agent.forward = lambda: (agent.logits.log_softmax(-1), zero, None)
    batch, optimizer = (
        baseline.PPOBatch(zero.long(), zero, zero, zero),
        torch.optim.Adam([agent.logits]),
    )
    baseline.step_policy(agent, optimizer, (), batch, baseline.Args(barrier_coef=0.1))
    assert agent.logits.grad.flatten().tolist() == pytest.approx([0.05, -0.05])


@pytest.mark.parametrize("script", SCRIPTS)
def test_episodes_are_scored_whole_and_rewarded_on_done(script, tmp_path, monkeypatch):
    scored, rollouts = [], []

    def use_length_as_reward(disc, episodes, args, min_mean_logit):
        scored.extend(episodes)
        return torch.tensor([float(len(item.actions)) for item in episodes])

    def record_rollout(agent, optimizer, rollout, rewards, graphs, args):
        rollouts.append(torch.stack([rewards, rollout.episode_starts[1:], rollout.actions]))
        return []

    monkeypatch.setattr(script, "compute_episode_rewards", use_length_as_reward)
    monkeypatch.setattr(script, "update_policy", record_rollout)
    flags = {"num_steps": 4, "recurrence": 2, "learning_rate": 0.0, "reward_scale": 20.0}
    train_briefly(script, tmp_path, total_timesteps=16 * 96, **flags)
    rewards, dones, actions = torch.cat(rollouts, dim=1)
    lengths, timeout_count = torch.zeros(16), 0
    for reward, done, action in zip(rewards, dones, actions, strict=True):
        lengths += 1
        assert torch.equal(reward, 20 * lengths * (action == DONE))
        timeout_count += (done.bool() & (action != DONE)).sum()
        lengths *= 1 - done
    assert timeout_count > 0 and max(len(item.cells) for item in scored) > 8  # over two rollouts


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_discriminator_keeps_training_while_all_rewards_are_zero(script, tmp_path, monkeypatch):
    monkeypatch.setattr(script, "compute_bounded_reward", lambda logits, _: 0 * logits)
    parts = read_checkpoint(train_briefly(script, tmp_path))["parts"]
    assert parts["disc_optimizer"]["state"][0]["step"] == 3 * script.Args().disc_updates


@pytest.mark.parametrize("script", SCRIPTS)
def test_only_a_head_whose_mean_logit_is_below_the_minimum_is_offset(script):
    logits = torch.tensor([[-20.0, -10.0], [-4.0, 0.0]])
    assert script.offset_logits(logits, -3.0).tolist() == [[-8, 2], [-4, 0]]
    assert script.offset_logits(logits, script.Args(preset="paper").min_mean_logit).equal(logits)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_saturated_discriminator_still_rewards_the_policy(script, tmp_path, monkeypatch):
    def make_saturated_discriminator(args, make=script.make_discriminator):
        disc = make(args)
        disc.mlp[-1].bias.data.fill_(-40)
        return disc

    monkeypatch.setattr(script, "make_discriminator", make_saturated_discriminator)
    for min_mean_logit, expected in (None, 0), (-3.0, 0.015):  # the reward of D = sigmoid(-3)
        directory = train_briefly(script, tmp_path / str(expected), min_mean_logit=min_mean_logit)
        curve = read_json(directory / "result.json")["curves"]["reward/failure"]
        assert curve[0][1] == pytest.approx(expected, abs=1e-3)


def test_only_the_oracle_reads_the_true_reward(tmp_path, monkeypatch):
    before = [train_briefly(script, tmp_path / f"before{i}") for i, script in enumerate(SCRIPTS)]
    monkeypatch.setattr(MiniGridEnv, "_reward", lambda self: -3.0)  # nothing succeeds any more
    after = [train_briefly(script, tmp_path / f"after{i}") for i, script in enumerate(SCRIPTS)]
    assert list(map(have_equal_weights, before, after)) == [True, False, True]
    assert have_equal_weights(
        after[0], after[1]
    )  # with nothing to filter, the oracle is the baseline


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (baseline, {"sub_trajectories": True}),
        (oracle, {"done_termination": False}),
        (fake_cond, {"done_termination": False, "expert_fc": True, "blank_conditioning": True}),
        (fake_cond, {"network": "paper", "eval_env_id": "GoToRedBall", "total_timesteps": 320}),
        (
            fake_cond,
            {
                "env_id": "BossLevel",
                "num_demos": 3,
                "total_timesteps": 320,
                "eval_env_id": "GoToObjS4",
            },
        ),
    ],
)
def test_the_papers_ablations_train_both_networks(script, flags, tmp_path):
    parts = read_checkpoint(train_briefly(script, tmp_path, **flags))["parts"]
    for network in "optimizer", "disc_optimizer":
        moments = [state["exp_avg_sq"] for state in parts[network]["state"].values()]
        assert len(moments) == len(parts[network]["param_groups"][0]["params"])
        assert all(moment.isfinite().all() for moment in moments)


def test_a_level_with_one_instruction_is_refused_with_advice(tmp_path):
    message = get_error_message(train_briefly, fake_cond, tmp_path / "run", env_id="GoToRedBall")
    assert "--eval-env-id BabyAI-GoToRedBall-v0" in message and not (tmp_path / "run").exists()


def test_resuming_keeps_the_negatives_and_the_optimizers(tmp_path):
    first = read_checkpoint(train_briefly(fake_cond, tmp_path))["parts"]
    run_python("gail_babyai_fake_cond.py", "--resume", tmp_path, "--total-timesteps", 4 * 320)
    second = read_checkpoint(tmp_path)["parts"]
    old, new = first["negatives"]["seeds"], second["negatives"]["seeds"]
    assert new[: len(old)] == old and len(set(new)) == len(new) > len(old)
    assert second["optimizer"]["state"][0]["step"] == 4 * 2 * 4


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize(
    ("done_bias", "reset_on_collapse", "expects_reset"),
    [(30.0, True, True), (30.0, False, False), (2.0, True, False)],
)
def test_only_a_policy_that_always_selects_done_is_reset(
    script, done_bias, reset_on_collapse, expects_reset, tmp_path, monkeypatch
):
    agent = Agent("light")
    agent.actor[-1].bias.data[DONE] = done_bias
    monkeypatch.setattr(script, "make_agent", lambda args: agent)
    train_briefly(script, tmp_path, total_timesteps=320, reset_on_collapse=reset_on_collapse)
    log_probs, _ = agent.apply_heads(*torch.randn(2, 5, HIDDEN_SIZE))
    assert torch.allclose(log_probs.exp(), torch.tensor(1 / 7)) == expects_reset


def test_fake_conditioning_learns_a_small_level(tmp_path):
    flags = "--env-id GoToObjS4 --num-demos 200 --total-timesteps 2e4 --num-envs 16"
    flags += " --disc-batch-size 32 --eval-episodes 100"
    run_python("gail_babyai_fake_cond.py", *flags.split(), "--run-dir", tmp_path)
    result = read_json(tmp_path / "result.json")
    assert result["curves"]["charts/success_rate"][0][1] < 0.2 and result["success_rate"] > 0.9
    assert (tmp_path / "episode.gif").exists() and (tmp_path / "curves.png").exists()


def test_cloning_learns_and_stops_by_itself(tmp_path):
    args = bc_babyai.Args(env_id="GoToObjS6", num_demos=200, patience=8, eval_episodes=100)
    bc_babyai.train(replace(args, run_dir=str(tmp_path)))
    result = read_json(tmp_path / "result.json")
    assert result["success_rate"] > 0.6 and result["timesteps"] < args.total_timesteps
