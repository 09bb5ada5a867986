"""No update reads a value from its device, which a CUDA graph requires. Meta tensors have none."""

from collections import namedtuple

import gail_atari_variants as variants
import gail_babyai_baseline as baseline
import gail_babyai_fake_cond as fake_cond
import hashreward_atari as hashreward
from common.babyai_bot import run_bot_episodes
from common.babyai_env import Level, stack_obs
from common.babyai_episodes import RolloutBuffer, collate_episodes, copy_episodes_to_device
from common.babyai_observation import InstructionBatch, encode_instructions
from common.device import map_leaves

import pytest
import torch

META, ENV_ID = torch.device("meta"), "BabyAI-GoToLocal-v0"


def has_meta_gradients(network):
    return any(weight.grad is not None and weight.grad.is_meta for weight in network.parameters())


@pytest.mark.parametrize("name", ["hashreward", "ae", "sup-ae", "vail"])
def test_atari_updates_run_on_the_meta_device(name):
    script = hashreward if name == "hashreward" else variants
    args = script.Args() if name == "hashreward" else script.Args(variant=name)
    agent, disc = script.make_agent(args, 6).to(META), script.make_discriminator(args, 6).to(META)
    obs = torch.zeros(4, 4, 84, 84, dtype=torch.uint8, device=META)
    with torch.no_grad():
        actions, log_probs, values = agent.get_action_and_value(obs)
    script.step_discriminator(disc, torch.optim.SGD(disc.parameters()), obs, actions, args)
    batch = script.PPOBatch(
        actions, log_probs, values, script.compute_reward(disc, obs, actions, args)
    )
    expert_batch = obs, actions
    script.step_policy(agent, torch.optim.SGD(agent.parameters()), obs, batch, expert_batch, args)
    assert has_meta_gradients(agent) and has_meta_gradients(disc)


@pytest.mark.parametrize("network", ["light", "paper"])
def test_babyai_updates_run_on_the_meta_device(network):
    args = fake_cond.Args(network=network, expert_fc=True, blank_conditioning=True)
    agent, disc = fake_cond.make_agent(args).to(META), fake_cond.make_discriminator(args).to(META)
    episodes = copy_episodes_to_device(run_bot_episodes(ENV_ID, range(3)), META)
    groups = fake_cond.build_disc_batch(
        episodes, episodes, ["go to the key", "go to the box"], args
    )
    fake_cond.compute_discriminator_loss(disc, collate_episodes(groups))[0].backward()

    rollout, env = RolloutBuffer(2, agent.get_initial_state(2)), Level(ENV_ID)
    env.reset(0)
    for t in range(2):
        obs = rollout.store_obs(t, stack_obs([env, env]))
        assert agent.get_action_and_value(obs, rollout.lstm_states[t])[0].is_meta
    ((obs, lstm_state, indices),) = rollout.iterate_minibatches(1, 2)
    batch = baseline.PPOBatch(rollout.actions, *[rollout.log_probs] * 3).select_minibatch(indices)
    fake_cond.step_policy(
        agent, torch.optim.SGD(agent.parameters()), (obs, lstm_state), batch, args
    )
    assert has_meta_gradients(agent) and has_meta_gradients(disc)


@pytest.mark.parametrize("network", ["light", "paper"])
def test_the_instruction_padding_for_cuda_changes_no_feature(network):
    agent = baseline.make_agent(baseline.Args(network=network)).eval()
    texts, cells = (
        ["go to the key", "open the red door behind you", "go to the key"],
        torch.full((3, 7, 7), 90),
    )
    features, shapes = [], []
    for device in "cpu", "cuda":
        instructions = InstructionBatch(
            *map(torch.tensor, encode_instructions(texts, torch.device(device)))
        )
        features.append(agent.encode(cells, torch.arange(3), instructions))
        shapes.append(instructions.tokens.shape)
    torch.testing.assert_close(*features)
    assert shapes == [(6, 2), (16, 64)]


def test_map_leaves_keeps_the_structure():
    point = namedtuple("Point", "x y")
    result = map_leaves(abs, (point(-1, {"a": -2}), -3))
    assert result == (point(1, {"a": 2}), 3) and result[0].y == {"a": 2}
