"""Behavioral cloning on Atari, with the adversarial scripts' policy network and evaluation.

It holds out the last demonstration steps, stops when its accuracy on them no longer rises, and
keeps the best weights. Its steps are demonstration steps, not environment steps.

    python -m tools.bc_atari --env-id PongNoFrameskip-v4
"""

from dataclasses import dataclass
from typing import Annotated, Literal

import hashreward_atari
from common.atari_demos import load_demos
from common.atari_env import collect_random_obs, get_action_names
from common.atari_eval import evaluate_policy
from common.cli import Paper, Range, RunArgs, exit_on_error, parse_args
from common.networks.atari import NetworkType
from common.run.directory import Metrics, Run
from tools.cloning import EarlyStopping, compute_bc_loss, get_validation_count

import torch
from torch import Tensor


@dataclass
class Args(RunArgs):
    DOMAIN = "atari"

    exp_name: str = "bc"
    """the name of this experiment"""
    env_id: str = "PongNoFrameskip-v4"
    """the id of the game"""
    total_timesteps: Annotated[int, Range(1)] = 2_000_000
    """the maximum number of demonstration steps to train on, including repeats"""
    preset: Literal["fast", "paper"] = "fast"
    """paper selects the published network; explicit flags override it"""
    demos: str | None = None
    """a demonstration file or Minari dataset (default: the game's bundled recording)"""
    num_demos: Annotated[int | None, Range(1)] = None
    """the number of demonstration episodes to use, including held-out ones (default: all)"""
    eval_episodes: Annotated[int, Range(1, 1_000)] = 16
    """episodes in each of the final evaluations, without and with sticky actions"""

    # Environment and observations
    noop_max: Annotated[int | None, Range(0, 120)] = None
    """1 to this many one-frame no-ops start an episode (default: as in the demos, 30 in ours)"""
    network: Annotated[NetworkType, Paper("nature")] = "light"
    """the policy's encoder"""
    subtract_background: Annotated[bool, Paper(False)] = True
    """subtract the mean frame of random play"""
    hide_score: Annotated[bool, Paper(False)] = True
    """mask the rows in which the game draws its score"""

    # Cloning
    learning_rate: Annotated[float, Range(0)] = 3e-4
    """Adam's learning rate"""
    batch_size: Annotated[int, Range(1, 16_384)] = 128
    """steps in a minibatch"""
    shift: Annotated[int, Range(0, 42)] = 2
    """train on states shifted at random by up to this many pixels, as --bc-coef does"""
    validation_share: Annotated[float, Range(0, 1)] = 0.1
    """the fraction of the steps that is held out"""
    patience: Annotated[int, Range(1)] = 10
    """stop after this many epochs without a higher validation accuracy"""


def make_agent(
    args: Args, num_actions: int, random_obs: Tensor | None = None
) -> hashreward_atari.Agent:
    names = "env_id", "network", "subtract_background", "hide_score"
    network_args = hashreward_atari.Args(**{name: getattr(args, name) for name in names})
    return hashreward_atari.make_agent(network_args, num_actions, random_obs)


def train(args: Args) -> None:
    demos = load_demos(args.env_id, args.demos, args.num_demos)
    env_config = demos.get_env_config(args.noop_max)
    training_count = len(demos) - get_validation_count(len(demos), args.validation_share)
    with Run(args, demos=demos.summary, env=env_config._asdict()) as run:
        device, num_actions = run.device, len(get_action_names(env_config.rom_id))
        demos.move_to(device)
        agent = make_agent(args, num_actions, collect_random_obs(env_config, args.seed)).to(device)
        optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
        stopping = EarlyStopping(agent, args.patience)
        run.keep(latest=agent, agent=stopping.best_model, optimizer=optimizer, stopping=stopping)
        run.restore_checkpoint()

        def compute_losses(indices: Tensor, max_shift: int = 0) -> tuple[Tensor, Tensor]:
            obs, actions = demos[indices]
            return compute_bc_loss(agent(obs, max_shift)[0], actions)

        for _ in run.iterate_training(training_count, stopping.should_stop):
            metrics: list[Metrics] = []
            for indices in torch.randperm(training_count, device=device).split(args.batch_size):
                loss = compute_losses(indices, args.shift)[0].mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                metrics.append({"losses/training": loss.detach()})

            validation_indices = torch.arange(training_count, len(demos), device=device)
            with torch.no_grad():
                batches = [compute_losses(indices) for indices in validation_indices.split(256)]
            run.log(*metrics, stopping.update(batches))

        policy, gif_path = stopping.best_model, run.directory / "episode.gif"
        run.write_results(
            evaluate_policy(policy, env_config, args.eval_episodes, args.seed, gif_path)
        )


def main() -> None:
    with exit_on_error():
        train(parse_args(Args, __doc__))


if __name__ == "__main__":
    main()
