"""Train a Q-learning expert on an Atari game, then record its episodes as demonstrations.

The learner is PQN (github.com/mttga/purejaxql) with a dueling head: Q(lambda) targets from
parallel environments, with no replay buffer and no target network. It is the only Atari learner
here that receives the true reward.

    python -m tools.dqn_expert --env-id BreakoutNoFrameskip-v4
"""

import filecmp
import shlex
import statistics
from collections import deque
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, zip_longest
from typing import Annotated, Any

from common.atari_buffer import RolloutRingBuffer, gather_obs
from common.atari_demos import BUNDLED_DEMO_DIRECTORY, get_default_demo_path
from common.atari_env import AtariEnvs, EnvConfig, collect_random_obs, resolve_rom_id
from common.atari_eval import RecordedEpisode, evaluate_policy, make_action_fn, play
from common.atari_recording import Recording
from common.cli import (
    POSITIVE,
    Range,
    RunArgs,
    build_argv,
    check_range,
    exit_on_error,
    get_non_default_args,
    parse_args,
)
from common.device import CudaGraphs, set_learning_rate
from common.networks.atari import (
    FEATURE_DIMS,
    ObsPreprocessor,
    apply_random_shift,
    init_orthogonal,
    make_encoder,
)
from common.run.directory import Metrics, Run

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Adam

RETURN_WINDOW = 64  # training episodes in the mean that --target-return is compared with


@dataclass
class Args(RunArgs):
    DOMAIN = "atari"

    exp_name: str = "dqn_expert"
    """the name of this experiment"""
    env_id: str = "PongNoFrameskip-v4"
    """the id of the game"""
    total_timesteps: Annotated[int, Range(1)] = 5_000_000
    """total environment steps"""
    target_return: float | None = None
    """stop early when the mean return of the last 64 training episodes reaches this value"""
    compile: bool = True
    """on CUDA, replay the Q-network's step and update as CUDA graphs"""
    noop_max: Annotated[int, Range(0, 120)] = 30
    """each episode starts with 1 to this many one-frame no-ops; 0 for none"""

    # PQN
    sticky_actions: Annotated[float, Range(0, 1)] = 0.1
    """the probability that a frame repeats the previous action in training"""
    num_envs: Annotated[int, Range(1, 4_096)] = 32
    """the number of parallel environments"""
    num_steps: Annotated[int, Range(1, 8_192)] = 32
    """steps per environment in a rollout"""
    learning_rate: Annotated[float, Range(0)] = 3e-4
    """Adam's learning rate, which decays linearly to zero"""
    gamma: Annotated[float, Range(0, 1)] = 0.99
    """the discount factor"""
    q_lambda: Annotated[float, Range(0, 1)] = 0.85
    """lambda of the Q(lambda) targets"""
    update_epochs: Annotated[int, Range(1)] = 2
    """passes over each rollout"""
    num_minibatches: Annotated[int, Range(1)] = 8
    """minibatches in a pass"""
    max_grad_norm: Annotated[float, POSITIVE] = 10.0
    """the maximum norm of the gradient"""
    shift: Annotated[int, Range(0, 42)] = 0
    """train on frames shifted at random by up to this many pixels"""
    exploration_steps: Annotated[int, Range(1)] = 100_000
    """environment steps over which epsilon falls from 1 to --end-e"""
    end_e: Annotated[float, Range(0, 1)] = 0.01
    """the final epsilon"""

    # Recording and evaluation
    num_demos: Annotated[int, Range(1, 1_000)] = 20
    """episodes to record"""
    candidates: Annotated[int, Range(1, 1_000)] = 40
    """episodes that the trained expert plays; the best --num-demos of them are recorded"""
    demo_repeat_prob: Annotated[float, Range(0, 1)] = 0.05
    """the probability that a recorded step repeats the previous action, so that episodes differ"""
    tie_margin: Annotated[float, Range(0)] = 0.02
    """after training, Q-values within this margin of the maximum are treated as ties"""
    eval_episodes: Annotated[int, Range(1, 1_000)] = 16
    """episodes in each of the final evaluations, without and with sticky actions"""

    def validate_flags(self) -> None:
        super().validate_flags()
        check_range(
            "num_minibatches", self.num_minibatches, Range(1, self.num_steps * self.num_envs)
        )
        check_range("candidates", self.candidates, Range(self.num_demos))


class QNetwork(nn.Module):
    needs_auto_fire = True  # a greedy policy that does not serve in Breakout would wait forever

    def __init__(self, preprocessor: nn.Module, num_actions: int, tie_margin: float) -> None:
        super().__init__()
        self.tie_margin = tie_margin
        self.preprocessor = preprocessor
        self.encoder = make_encoder("light")
        # Initial Q-values are near 0: an underestimated action is rarely selected or updated.
        self.value = init_orthogonal(nn.Linear(FEATURE_DIMS["light"], 1), gain=0.01)
        self.advantage = init_orthogonal(nn.Linear(FEATURE_DIMS["light"], num_actions), gain=0.01)

    def forward(self, obs: Tensor, max_shift: int = 0) -> Tensor:
        """Q(s, a) = V(s) + A(s, a) - mean_a A(s, a), shape (B, num_actions)."""
        features = self.encoder(apply_random_shift(self.preprocessor(obs), max_shift))
        advantage = self.advantage(features)
        return self.value(features) + advantage - advantage.mean(1, keepdim=True)

    def select_action(self, obs: Tensor) -> Tensor:
        """The greedy action. A tie goes to FIRE, and otherwise to the lowest index.

        A plain argmax over near-equal values is label noise for an imitator. FIRE, action 1,
        precedes NOOP so that an imitator learns to serve in Breakout.
        """
        q_values = self(obs)
        is_tied = q_values >= q_values.amax(1, keepdim=True) - self.tie_margin
        return torch.where(is_tied[:, 1], 1, is_tied.byte().argmax(1))


class ReturnWindow(deque[float]):
    """The latest training returns. They are checkpointed, so a run that stopped stays stopped."""

    def __init__(self) -> None:
        super().__init__(maxlen=RETURN_WINDOW)

    def reaches_target(self, target: float | None) -> bool:
        return target is not None and len(self) == self.maxlen and statistics.mean(self) >= target

    def state_dict(self) -> dict[str, list[float]]:
        return {"returns": list(map(float, self))}

    def load_state_dict(self, state: dict[str, list[float]]) -> None:
        self.extend(state["returns"])


def make_agent(args: Args, num_actions: int, random_obs: Tensor | None = None) -> QNetwork:
    return QNetwork(ObsPreprocessor(random_obs, None), num_actions, args.tie_margin)


def compute_q_lambda_returns(
    rewards: Tensor, max_q_values: Tensor, dones: Tensor, gamma: float, q_lambda: float
) -> Tensor:
    """R_t = r_t + gamma (1 - done_t) [lambda R_{t+1} + (1 - lambda) max_a Q(s_{t+1}, a)].

    `rewards`, `dones` and the result are (T, num_envs); `max_q_values` is (T + 1, num_envs).
    """
    returns = max_q_values.clone()  # R_T = max_a Q(s_T, a)
    for t in reversed(range(len(rewards))):
        next_value = q_lambda * returns[t + 1] + (1 - q_lambda) * max_q_values[t + 1]
        returns[t] = rewards[t] + gamma * ~dones[t] * next_value
    return returns[:-1]


@torch.no_grad()
def collect_rollout(
    q_network: QNetwork,
    envs: AtariEnvs,
    buffer: RolloutRingBuffer,
    graphs: CudaGraphs,
    epsilon: float,
    args: Args,
) -> tuple[Tensor, Tensor, Tensor]:
    """Epsilon-greedy observations, actions and Q(lambda) targets, flattened to T * num_envs."""
    obs, actions = buffer.get_next_slot()
    max_q_values = torch.zeros(args.num_steps + 1, args.num_envs)
    rewards, dones = torch.zeros(actions.shape), torch.zeros(actions.shape, dtype=torch.bool)
    explores = torch.rand(actions.shape) < epsilon
    random_actions = torch.randint(envs.num_actions, actions.shape)
    for t in range(args.num_steps):
        obs[t] = envs.obs.to(obs.device)
        max_q_values[t], greedy_actions = graphs.call_function(q_network, obs[t]).cpu().max(1)
        actions[t] = step_actions = torch.where(explores[t], random_actions[t], greedy_actions)
        step = envs.step(step_actions)
        rewards[t] = torch.from_numpy(np.sign(step.reward))
        dones[t] = torch.from_numpy(step.terminated | step.truncated | step.lost_life)
    max_q_values[-1] = q_network(envs.obs.to(obs.device)).amax(1)
    returns = compute_q_lambda_returns(rewards, max_q_values, dones, args.gamma, args.q_lambda)
    return obs.flatten(0, 1), actions.flatten(), returns.flatten().to(obs.device)


def step_q_network(
    q_network: QNetwork, optimizer: Adam, obs: Tensor, actions: Tensor, returns: Tensor, args: Args
) -> Metrics:
    q_values = q_network(obs, args.shift).gather(1, actions[:, None]).squeeze(1)
    loss = F.mse_loss(q_values, returns)
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(q_network.parameters(), args.max_grad_norm)
    optimizer.step()
    return {"losses/td_loss": loss.detach()}


def save_recording(recording: Recording, run: Run) -> None:
    """It becomes the game's default if there is none, or if the default came from this run."""
    default_path = get_default_demo_path(recording.game)
    is_default = not default_path.exists() or (
        default_path.parent != BUNDLED_DEMO_DIRECTORY
        and any(filecmp.cmp(default_path, path, False) for path in run.directory.glob("*.npz"))
    )
    stem = f"{recording.game}-{run.global_step}"  # a resume can record again at the same step
    names = (f"{stem}.npz" if index == 1 else f"{stem}-{index}.npz" for index in count(1))
    path = next(run.directory / name for name in names if not (run.directory / name).exists())
    recording.save(path)
    if is_default:
        recording.save(default_path)
        print(f"The scripts now load {recording.game}'s demonstrations from {default_path}")
    else:
        flags = shlex.join(["--demos", str(path)])
        print(f"{recording.game} already has default demonstrations. To use these, pass {flags}")


def select_demos(candidates: list[RecordedEpisode], num_demos: int) -> list[RecordedEpisode]:
    """The best distinct episodes of each frame phase, which is the no-op count modulo 4.

    An expert is better in some phases, and a plain top-k would leave the others undemonstrated.
    """
    distinct = {episode.actions.tobytes(): episode for episode in candidates}.values()
    ranked = sorted(distinct, key=lambda episode: -episode.rewards.sum())
    phases = [[e for e in ranked if e.noop_frames % 4 == phase] for phase in range(4)]
    interleaved = chain.from_iterable(zip_longest(*phases))
    return [episode for episode in interleaved if episode is not None][:num_demos]


def record_demos(q_network: QNetwork, rom_id: str, args: Args, run: Run) -> dict[str, Any]:
    """Play greedy episodes, and save the best of them."""
    action_fn, noops = make_action_fn(q_network), [0] * args.candidates
    seed = [args.seed, 0, 2]
    candidates = play(rom_id, action_fn, noops, seed, args.demo_repeat_prob, args.noop_max)
    episodes = select_demos(candidates, args.num_demos)
    if len(episodes) < args.num_demos:
        print(f"Only {len(episodes)} of the episodes are distinct, so only those are recorded.")
    result = {
        "demo_return": statistics.mean(float(e.rewards.sum()) for e in episodes),
        "candidate_return": statistics.mean(float(e.rewards.sum()) for e in candidates),
    }
    flags = {"env_id": args.env_id} | get_non_default_args(run.config["args"], Args())
    command = shlex.join(["python", "-m", "tools.dqn_expert", *build_argv(flags)])
    provenance = {"command": command, "timesteps": run.global_step, **result}
    recording = Recording(rom_id, args.demo_repeat_prob, episodes, [0] * len(episodes), provenance)
    save_recording(recording, run)
    return result


def train(args: Args) -> None:
    rom_id, batch_size = resolve_rom_id(args.env_id), args.num_steps * args.num_envs
    env_config = EnvConfig(rom_id, args.noop_max, sticky_action_prob=args.sticky_actions)
    with Run(args, env=env_config._asdict()) as run:
        device, graphs = run.device, CudaGraphs(run.device, args.compile)
        buffer = RolloutRingBuffer(1, args.num_steps, args.num_envs, device)
        envs = AtariEnvs(env_config, args.num_envs, [args.seed, run.global_step])
        random_obs = collect_random_obs(env_config, args.seed)
        q_network = make_agent(args, envs.num_actions, random_obs).to(device)
        optimizer = Adam(q_network.parameters(), args.learning_rate, fused=True)
        recent_returns = ReturnWindow()
        run.keep(q_network=q_network, optimizer=optimizer, recent_returns=recent_returns)
        run.restore_checkpoint()

        is_target_reached = partial(recent_returns.reaches_target, args.target_return)
        for remaining_fraction in run.iterate_training(batch_size, is_target_reached):
            set_learning_rate(optimizer, remaining_fraction * args.learning_rate)
            epsilon = max(1 - run.global_step / args.exploration_steps, args.end_e)
            obs, actions, returns = collect_rollout(q_network, envs, buffer, graphs, epsilon, args)
            episode_returns = envs.pop_episode_returns()
            recent_returns.extend(episode_returns)

            metrics: list[Metrics] = [{"charts/episodic_return": x} for x in episode_returns]
            for _ in range(args.update_epochs):
                permutation = torch.randperm(batch_size, device=device)
                for indices in permutation.tensor_split(args.num_minibatches):
                    batch = gather_obs(obs, indices), actions[indices], returns[indices]
                    metrics.append(
                        graphs.call_function(step_q_network, q_network, optimizer, *batch, args)
                    )
            run.log(*metrics, {"losses/q_values": returns.mean()})

        result, gif_path = record_demos(q_network, rom_id, args, run), run.directory / "episode.gif"
        result |= evaluate_policy(q_network, env_config, args.eval_episodes, args.seed, gif_path)
        run.write_results(result)


def main() -> None:
    with exit_on_error():
        train(parse_args(Args, __doc__))


if __name__ == "__main__":
    main()
