"""Oracle Filtering on BabyAI: GAIL without its false negatives.

The true reward keeps the agent's successes out of the discriminator's negatives, and does
nothing else. That makes this a diagnosis, not an imitation method: its lead over
gail_babyai_baseline.py is what false negatives cost.

Zolna et al., "Combating False Negatives in Adversarial Imitation Learning", arXiv 2002.00412,
Eq. 5.
The defaults use a lighter network and faster PPO settings than the paper: see docs/babyai.md.

    python gail_babyai_oracle_filter.py --env-id BabyAI-GoToLocal-v0
"""

import math
from dataclasses import dataclass
from typing import Literal

import common.threads  # noqa: F401 - before torch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.babyai_demos import load_demos
from common.babyai_encoders import WIDTH
from common.babyai_env import Outcome, find_level
from common.babyai_episodes import Batch, Episode, EpisodeBuffer, collate, draw, on_device
from common.babyai_eval import Validation, episode_metrics, evaluate
from common.babyai_nets import Agent, EpisodeReader, Network, Observation, mlp
from common.babyai_pool import TrainingLevels
from common.babyai_referee import Referee
from common.babyai_rollout import Rollout
from common.cli import RunArgs, parse, require, require_range
from common.device import compiled
from common.ppo import Targets, descend, gae, ppo_loss
from common.run import Metrics, Run


@dataclass
class Args(RunArgs):
    exp_name: str = "oracle_filter"
    """the name of this experiment"""
    env_id: str = "BabyAI-GoToLocal-v0"
    """the id of the level"""
    total_timesteps: int = 3_000_000
    """total environment steps (paper: as many as 48 hours allow)"""
    preset: Literal["fast", "paper"] = "fast"
    """paper starts from the published network and settings; explicit flags still win"""
    compile: bool = False
    """torch.compile the step and the update, with CUDA graphs on a GPU"""
    demos: str | None = None
    """a demonstration file or Minari dataset (default: minigrid's bot plays them, once)"""
    num_demos: int | None = None
    """how many demonstrations to use (default: the paper's 1/64, or all of --demos)"""
    network: Network = "light"
    """the encoder of the policy and of the discriminator (paper: paper)"""
    done_termination: bool = True
    """Done ends an episode; without this, all run to the time limit (Table 5)"""

    # Evaluation
    eval_env_id: str | None = None
    """the level of the final test (default: --env-id)"""
    eval_episodes: int = 500
    """episodes in each validation and in the final test"""
    eval_interval: int = 40
    """rollouts between validations (paper: 100)"""
    stop_after: int = 5
    """stop after this many validations in a row at 99% or more (paper: 10)"""

    # The discriminator. The paper gives only its learning rate: the other values are ours.
    sub_trajectories: bool = False
    """also train it on every unfinished prefix of both classes (Eq. 10, Table 4)"""
    disc_learning_rate: float = 1e-3
    """Adam's learning rate for the discriminator (paper: 1e-4)"""
    disc_batch_size: int = 32
    """episodes of each class in its batches (--preset paper: 128)"""
    disc_updates: int = 2
    """its updates after each rollout"""
    disc_max_grad_norm: float = 1.0
    """its gradient is clipped to this norm"""
    disc_min_reward: float = 0.1
    """it pauses while episodes earn less than this on average, or rewards vanish (paper: 0)"""
    buffer_size: int = 4_000
    """episodes in B_agent, the newest first"""
    reward_epsilon: float = 0.05
    """the epsilon that bounds the reward"""

    # PPO
    learning_rate: float = 2e-3
    """Adam's learning rate for the policy (paper: 1e-4)"""
    anneal_lr: bool = True
    """decay both learning rates linearly to zero (paper: no)"""
    num_envs: int = 128
    """levels played side by side (paper: 64)"""
    num_steps: int = 20
    """steps of each level in a rollout (paper: 40)"""
    recurrence: int = 20
    """steps that the policy's gradient flows back through; it must divide --num-steps"""
    gamma: float = 0.97
    """the discount factor (paper: 0.99)"""
    gae_lambda: float = 0.9
    """lambda of the generalised advantage estimate (paper: 0.99)"""
    update_epochs: int = 2
    """passes over each rollout (paper: 4)"""
    num_minibatches: int = 4
    """minibatches in a pass (paper: 2)"""
    norm_adv: bool = True
    """standardise the advantages of each minibatch (paper: no)"""
    clip_coef: float = 0.2
    """the clipping range of the probability ratio"""
    clip_vloss: bool = False
    """clip the value's change by the same amount (paper: yes)"""
    ent_coef: float = 0.01
    """weight of the entropy bonus"""
    barrier_coef: float = 0.003
    """weight of a bonus on mean log pi, which revives actions that the policy gave up (paper: 0)"""
    vf_coef: float = 1.0
    """weight of the value loss, which is half the squared error"""
    max_grad_norm: float = 0.5
    """the policy's gradient is clipped to this norm"""


PAPER = {
    "total_timesteps": 100_000_000,
    "network": "paper",
    "eval_interval": 100,
    "stop_after": 10,
    "disc_learning_rate": 1e-4,
    "disc_batch_size": 128,
    "disc_min_reward": 0.0,
    "learning_rate": 1e-4,
    "anneal_lr": False,
    "num_envs": 64,
    "num_steps": 40,
    "gamma": 0.99,
    "gae_lambda": 0.99,
    "update_epochs": 4,
    "num_minibatches": 2,
    "norm_adv": False,
    "clip_vloss": True,
    "barrier_coef": 0.0,
}


class Discriminator(nn.Module):
    """D(c, tau) = P(expert) = sigmoid(logit)."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.reader = EpisodeReader(network)
        self.mlp = mlp(WIDTH, WIDTH, WIDTH, 1)

    def forward(self, batch: Batch) -> Tensor:
        """The logit for the trajectory up to each step, (S,)."""
        return self.mlp(self.reader(batch)).squeeze(1)


def gail_loss(positives: Tensor, negatives: Tensor) -> tuple[Tensor, Tensor]:
    """E[-log D(positive)] + E[-log(1 - D(negative))], and the accuracy, from logits."""
    loss = -F.logsigmoid(positives).mean() - F.logsigmoid(-negatives).mean()
    return loss, ((positives > 0).float().mean() + (negatives <= 0).float().mean()) / 2


def discriminator_loss(
    disc: Discriminator, batch: Batch, sub_trajectories: bool
) -> tuple[Tensor, Metrics]:
    """Eq. 5 on whole episodes, or Eq. 10 on all their prefixes too."""
    logits = disc(batch)  # one pass, so that batch norm sees both classes
    steps = batch.ends
    if sub_trajectories:
        steps = {name: torch.cat([steps[name], batch.unfinished[name]]) for name in steps}
    loss, accuracy = gail_loss(logits[steps["expert"]], logits[steps["agent"]])
    return loss, {"losses/discriminator": loss, "accuracy/discriminator": accuracy}


def bounded_reward(logits: Tensor, epsilon: float) -> Tensor:
    """-log(1 - D + epsilon), shifted and scaled to run from 0 at D = 0 to 1 at D = 1."""
    return torch.log((1 + epsilon) / (1 - logits.sigmoid() + epsilon)) / math.log(1 + 1 / epsilon)


def episode_rewards(disc: Discriminator, episodes: list[Episode], epsilon: float) -> Tensor:
    """Eq. 3's reward for each whole episode, (B,)."""
    batch = collate({"agent": episodes})
    return bounded_reward(disc(batch)[batch.ends["agent"]], epsilon)


def policy_loss(
    agent: Agent, obs: Observation, memory: Tensor, targets: Targets, args: Args
) -> tuple[Tensor, Metrics]:
    """PPO's loss, less the log barrier: unlike the entropy's, its pull on a rare action stays."""
    policy, values, _ = agent(obs, memory)
    loss, metrics = ppo_loss(policy, values, targets, args)
    return loss - args.barrier_coef * policy.mean(), metrics


def train(args: Args) -> None:
    require(args.reward_epsilon > 0, "--reward-epsilon must be above 0")
    require(args.num_steps % args.recurrence == 0, "--recurrence must divide --num-steps")
    require_range(args, "num_minibatches", 1, args.num_envs * args.num_steps // args.recurrence)
    env_id, eval_env_id = find_level(args.env_id), find_level(args.eval_env_id or args.env_id)
    demos = load_demos(env_id, args.demos, args.num_demos)
    run = Run(args)
    device = run.device
    demos = on_device(demos, device)
    envs = TrainingLevels(env_id, args.num_envs, [args.seed, run.step], args.done_termination)

    agent = Agent(args.network).to(device)
    disc = Discriminator(args.network).to(device)
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
    disc_optimizer = torch.optim.Adam(
        disc.parameters(), args.disc_learning_rate, eps=1e-5, fused=True
    )
    negatives = EpisodeBuffer(args.buffer_size, device)  # B_agent^oracle
    referee = Referee(env_id, args.done_termination)
    validation = Validation(env_id, args.eval_episodes, args.done_termination)
    run.keep(
        agent=agent,
        disc=disc,
        optimizer=optimizer,
        disc_optimizer=disc_optimizer,
        negatives=negatives,
        validation=validation,
    )

    T, N = args.num_steps, args.num_envs
    rollout = Rollout(T, N, device)
    actions = torch.zeros(T, N, dtype=torch.long, device=device)
    log_probs, values = torch.zeros(T, N, device=device), torch.zeros(T + 1, N, device=device)
    explore, ppo = compiled(agent.explore, args.compile), compiled(policy_loss, args.compile)
    mean_reward = 1.0  # of the last rollout's finished episodes

    for remaining in run.iterations(T * N, until=lambda: validation.streak >= args.stop_after):
        if args.anneal_lr:
            optimizer.param_groups[0]["lr"] = remaining * args.learning_rate
            disc_optimizer.param_groups[0]["lr"] = remaining * args.disc_learning_rate

        # Play. Each level keeps its episode's history, so an outcome holds a whole episode.
        outcomes: dict[tuple[int, int], Outcome] = {}  # by (time, level) of the last step
        with torch.no_grad():
            for t in range(T):
                step = explore(*rollout.observe(t, envs.views))
                actions[t], log_probs[t], values[t], rollout.memories[t + 1] = step
                outcomes |= {(t, i): end for i, end in envs.step(actions[t].tolist()).items()}
            values[T] = agent(*rollout.observe(T, envs.views))[1]
        metrics = episode_metrics(list(outcomes.values()))
        finished = {end: outcome for end, outcome in outcomes.items() if not outcome.timed_out}
        episodes = on_device([outcome.episode for outcome in finished.values()], device)
        succeeded = [outcome.success for outcome in finished.values()]  # from the true reward
        run.lap("collect")

        # Update the discriminator.
        # Only real failures become negatives. They grow scarce, so the buffer keeps old ones.
        negatives.extend(each for each, won in zip(episodes, succeeded, strict=True) if not won)
        disc.train()
        if negatives and mean_reward >= args.disc_min_reward:
            for _ in range(args.disc_updates):
                expert = draw(demos, args.disc_batch_size)
                learner = draw(negatives, args.disc_batch_size)
                batch = collate({"expert": expert, "agent": learner})
                loss, stats = discriminator_loss(disc, batch, args.sub_trajectories)
                descend(disc_optimizer, loss, args.disc_max_grad_norm)
                metrics.append(stats)
            # For the log: how many of these negatives are really successes?
            metrics += referee(learner)

        # Reward each finished episode on its last step (Eq. 3). A time-out earns 0.
        rewards = torch.zeros(T, N, device=device)
        disc.eval()
        if finished:
            with torch.no_grad():
                earned = episode_rewards(disc, episodes, args.reward_epsilon)
            rewards[tuple(zip(*finished, strict=True))] = earned
            mean_reward = earned.mean().item()
            for success, reward in zip(succeeded, earned.tolist(), strict=True):
                metrics.append({"reward/success" if success else "reward/failure": reward})
        run.lap("discriminator")

        # Update the policy by PPO.
        advantages = gae(rewards, values, rollout.starts[1:], args.gamma, args.gae_lambda)
        targets = Targets(actions, log_probs, values[:T], advantages)
        for _ in range(args.update_epochs):
            for obs, memory, steps in rollout.minibatches(args.num_minibatches, args.recurrence):
                loss, stats = ppo(agent, obs, memory, targets.at(steps), args)
                descend(optimizer, loss, args.max_grad_norm)
                metrics.append(stats)
        run.lap("policy")

        if (run.iteration + 1) % args.eval_interval == 0:
            metrics.append(validation(agent))
        run.log(*metrics)

    result = evaluate(
        agent, eval_env_id, args.eval_episodes, args.done_termination, run.dir / "episode.gif"
    )
    panels = {
        "Success": ["charts/success_rate", "charts/validation_success_rate"],
        "Negatives that are really successes": ["charts/false_negatives"],
        "Learned reward": ["reward/success", "reward/failure"],
    }
    run.finish(result, panels)


def main() -> None:
    train(parse(Args, __doc__, PAPER))


if __name__ == "__main__":
    main()
