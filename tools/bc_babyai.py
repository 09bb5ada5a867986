"""Behavioural cloning on BabyAI, with the adversarial scripts' policy network and final test.

It holds out some of its demonstrations, stops when its accuracy on them no longer rises, and
keeps the best weights. It never plays while it learns: its steps are demonstration steps.

    python -m tools.bc_babyai --env-id BabyAI-GoToLocal-v0
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from common.babyai_demos import load_demos
from common.babyai_env import find_level
from common.babyai_episodes import Episode, collate, on_device
from common.babyai_eval import evaluate
from common.babyai_nets import Agent, Network
from common.cli import RunArgs, parse, require
from common.ppo import descend, pick
from common.run import Metrics, Run
from tools.early_stopping import PANELS, EarlyStopping


@dataclass
class Args(RunArgs):
    exp_name: str = "bc"
    """the name of this experiment"""
    env_id: str = "BabyAI-GoToLocal-v0"
    """the id of the level"""
    total_timesteps: int = 100_000_000
    """the most demonstration steps to train on, repeats included"""
    preset: Literal["fast", "paper"] = "fast"
    """paper starts from the published network and settings; explicit flags still win"""
    demos: str | None = None
    """a demonstration file or Minari dataset (default: minigrid's bot plays them, once)"""
    num_demos: int | None = None
    """how many demonstrations to use, held-out ones included (default: the paper's 1/64)"""
    network: Network = "light"
    """the policy's encoder (paper: paper)"""
    eval_env_id: str | None = None
    """the level of the final test (default: --env-id)"""
    eval_episodes: int = 500
    """episodes in the final test"""
    learning_rate: float = 1e-3
    """Adam's learning rate (paper: 1e-4)"""
    batch_size: int = 32
    """episodes in an update"""
    validation_share: float = 0.1
    """the share of the demonstrations that is held out"""
    patience: int = 20
    """stop after this many epochs without a new best"""


PAPER = {"network": "paper", "learning_rate": 1e-4}


def cloning_loss(agent: Agent, episodes: list[Episode]) -> tuple[Tensor, Tensor]:
    """-log pi(the expert's action), and whether it is the likeliest one, for each step."""
    batch = collate({"expert": episodes})
    log_probs = agent.follow(batch)
    return -pick(log_probs, batch.actions), (log_probs.argmax(1) == batch.actions).float()


def train(args: Args) -> None:
    env_id, eval_env_id = find_level(args.env_id), find_level(args.eval_env_id or args.env_id)
    demos = load_demos(env_id, args.demos, args.num_demos)
    held = math.ceil(args.validation_share * len(demos))
    require(0 < held < len(demos), "--validation-share must leave demonstrations on both sides")
    run = Run(args)
    training, held_out = (on_device(part, run.device) for part in (demos[:-held], demos[-held:]))
    agent = Agent(args.network).to(run.device)
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
    stopping = EarlyStopping(agent, args.patience)
    run.keep(latest=agent, agent=stopping.best, optimizer=optimizer, stopping=stopping)

    epoch_steps = sum(len(episode.actions) for episode in training)
    for _ in run.iterations(epoch_steps, until=stopping.is_over):
        metrics: list[Metrics] = []
        agent.train()
        for picks in torch.randperm(len(training)).split(args.batch_size):
            loss = cloning_loss(agent, [training[i] for i in picks.tolist()])[0].mean()
            descend(optimizer, loss)
            metrics.append({"losses/training": loss.detach()})

        agent.eval()
        with torch.no_grad():
            parts = [cloning_loss(agent, held_out[i : i + 500]) for i in range(0, held, 500)]
        run.log(*metrics, stopping.update(parts))

    result = evaluate(stopping.best, eval_env_id, args.eval_episodes, True, run.dir / "episode.gif")
    run.finish(result, PANELS)


if __name__ == "__main__":
    train(parse(Args, __doc__, PAPER))
