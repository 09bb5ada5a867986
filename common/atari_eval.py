"""Running whole Atari episodes: to evaluate a policy, to render it, or to record an expert."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, chain
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from common.atari_env import (
    FIRE,
    MAX_NOOP_FRAMES,
    AtariEnvs,
    EnvConfig,
    make_vector_env,
    resolve_rom_id,
)
from common.errors import ConfigError

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

EVAL_STICKY_ACTION_PROB = 0.25  # the standard value, from Machado et al. (2018)
GIF_STEPS = 450  # 30 seconds at 15 steps a second

ActionFn = Callable[[Tensor], Tensor]  # observations (B, 4, 84, 84) uint8 to actions (B,)


class Policy(Protocol):
    def select_action(self, obs: Tensor) -> Tensor: ...
    def parameters(self) -> Iterator[torch.nn.Parameter]: ...


class RecordedEpisode(NamedTuple):
    """One whole episode, with all that an exact replay needs."""

    env_config: EnvConfig
    seed: int
    noop_frames: int  # the frames that the reset consumed
    actions: np.ndarray  # selected by the policy
    executed_actions: np.ndarray  # sent to the emulator; they differ where an action was repeated
    rewards: np.ndarray


def run_episodes(
    config: EnvConfig,
    action_fn: ActionFn,
    noop_steps: list[int],
    seed: int | list[int],
    auto_fire: bool,
    step_repeat_prob: float = 0.0,
) -> list[RecordedEpisode]:
    """One episode per entry of `noop_steps`, the number of no-op steps before `action_fn` acts.

    Each episode has its own emulator, so that a long episode does not keep the others running.
    """
    rngs = np.random.default_rng(seed).spawn(len(noop_steps))
    envs = [AtariEnvs(config, 1, int(rng.integers(2**63)), auto_fire) for rng in rngs]
    starts = [(int(env.seeds[0]), int(env.noop_frames[0])) for env in envs]
    steps: list[list[tuple[int, int, int]]] = [[] for _ in envs]  # action, executed action, reward

    def step_env(index: int, action: int) -> bool:
        """Returns whether the episode continues."""
        env, history = envs[index], steps[index]
        if not 0 <= action < env.num_actions:  # ALE would hang
            raise ConfigError(f"action is {action}; {config.rom_id} has 0 to {env.num_actions - 1}")
        executed_action = action
        if env.needs_fire[0]:
            action = executed_action = FIRE
        elif len(history) < noop_steps[index]:
            action = executed_action = 0
        elif history and rngs[index].random() < step_repeat_prob:
            executed_action = history[-1][1]
        result = env.step(torch.tensor([executed_action]))
        history.append((action, executed_action, result.reward[0]))
        return not (result.terminated[0] or result.truncated[0])

    def step_envs(chunk: tuple[tuple[int, int], ...]) -> list[int]:
        """One thread's (index, action) pairs. Returns the indices whose episodes continue."""
        return [index for index, action in chunk if step_env(index, action)]

    active_indices, thread_count = list(range(len(envs))), torch.get_num_threads()
    bar = tqdm(desc="Episodes", total=len(envs), mininterval=1, miniters=0)
    with bar, ThreadPoolExecutor(thread_count) as pool, torch.no_grad():
        while active_indices:
            actions = action_fn(torch.cat([envs[i].obs for i in active_indices])).tolist()
            pairs = zip(active_indices, actions, strict=True)
            chunks = batched(pairs, math.ceil(len(actions) / thread_count), strict=False)
            active_indices = list(chain.from_iterable(pool.map(step_envs, chunks)))
            bar.update(len(envs) - len(active_indices) - bar.n)
    return [
        RecordedEpisode(config, *start, *np.transpose(history))
        for start, history in zip(starts, steps, strict=True)
    ]


def play(
    env_id: str,
    action_fn: ActionFn,
    noops: list[int],
    seed: int | list[int],
    sticky: float,
    noop_max: int = 30,
) -> list[RecordedEpisode]:
    """Episodes for a `Recording`: one per entry of `noops`, its number of initial no-op steps.

    A step repeats the previous action with probability `sticky`. That is drawn here and not in the
    emulator, so that a replay does not depend on the emulator's seed.
    """
    if not 0 <= noop_max <= MAX_NOOP_FRAMES:
        raise ConfigError(f"noop_max is {noop_max}; expected 0 to {MAX_NOOP_FRAMES}")
    config = EnvConfig(resolve_rom_id(env_id), noop_max)
    return run_episodes(config, action_fn, noops, seed, auto_fire=True, step_repeat_prob=sticky)


def make_action_fn(policy: Policy) -> ActionFn:
    device = next(policy.parameters()).device
    return lambda obs: policy.select_action(obs.to(device))


def write_gif(path: Path, episode: RecordedEpisode) -> None:
    """Replay the first GIF_STEPS steps, in color and at full resolution."""
    options = {"grayscale": False, "img_height": 210, "img_width": 160, "stack_num": 1}
    env = make_vector_env(episode.env_config, 1, **options)
    env.reset(seed=episode.seed)
    actions = episode.executed_actions[:-1][:GIF_STEPS]
    first, *rest = [Image.fromarray(env.step(action)[0][0, 0]) for action in actions[:, None]]
    first.save(path, save_all=True, append_images=rest, duration=70, loop=0)


def compute_episode_returns(
    policy: Policy, config: EnvConfig, num_episodes: int, seed: int, gif_path: Path | None
) -> list[float]:
    """The unclipped returns of whole episodes, on seeds that training does not use.

    FIRE is not pressed automatically, as in a stock environment, unless the policy requests it.
    """
    torch.manual_seed(seed % 2**64)  # so that tools.evaluate repeats a run's own figures
    action_fn, auto_fire = make_action_fn(policy), getattr(policy, "needs_auto_fire", False)
    episodes = run_episodes(config, action_fn, [0] * num_episodes, [seed, 0, 1], auto_fire)
    if gif_path:
        write_gif(gif_path, episodes[0])
    return [float(episode.rewards.sum()) for episode in episodes]


def evaluate_policy(
    policy: Policy, config: EnvConfig, num_episodes: int, seed: int, gif_path: Path
) -> dict[str, Any]:
    """A run's result: its returns without sticky actions, and with them."""
    plain_config = config._replace(sticky_action_prob=0.0)
    sticky_config = config._replace(sticky_action_prob=EVAL_STICKY_ACTION_PROB)
    plain = compute_episode_returns(policy, plain_config, num_episodes, seed, gif_path)
    sticky = compute_episode_returns(policy, sticky_config, num_episodes, seed, None)
    return {
        "eval_return": float(np.mean(plain)),
        "eval_return_sticky": float(np.mean(sticky)),
        "eval_scores": plain,
        "eval_scores_sticky": sticky,
        "starts": {"noop_max": config.noop_max, "fire_reset": config.fire_reset},
    }
