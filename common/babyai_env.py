"""BabyAI environments in which an episode ends only at the Done action or at the step limit.

The stock environment terminates at success, which would leak the true reward to an imitator.
"""

import functools
from difflib import get_close_matches
from typing import cast

from common.babyai_episodes import DONE, LEFT, RIGHT, Episode, EpisodeResult, encode_action_heading
from common.babyai_observation import ObsBatch, build_observation, normalize_instruction
from common.errors import ConfigError

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from minigrid.envs.babyai.core import verifier
from minigrid.envs.babyai.core.roomgrid_level import RoomGridLevel

# The first environment seed of each disjoint range. Demonstrations count up from 0.
VALIDATION_SEEDS, TEST_SEEDS, TRAINING_SEEDS = 10**9, 2 * 10**9, 3 * 10**9

# minigrid's own Done mode is a global, set from $BABYAI_DONE_ACTIONS. `Level` replaces it.
verifier.use_done_actions = False


def resolve_env_id(env_id: str) -> str:
    """The id that `BabyAI-GoToLocal-v0` or `GoToLocal` (its newest version) names, in any case."""
    names = sorted(name for name in gym.registry if name.startswith("BabyAI-"))
    env_ids = {key: name for name in names for key in (name[7:].lower(), name[7:-3].lower())}
    key = env_id.strip().lower().removeprefix("minigrid:").removeprefix("babyai-")
    if key not in env_ids:
        matches = " or ".join(dict.fromkeys(env_ids[k] for k in get_close_matches(key, env_ids)))
        raise ConfigError(f"{env_id!r} is not a BabyAI level; try {matches or 'GoToLocal'}")
    return env_ids[key]


class Level:
    """One environment, which stores its current episode, however many rollouts that spans."""

    def __init__(self, env_id: str | EnvSpec, done_termination: bool = True) -> None:
        spec = gym.spec(env_id) if isinstance(env_id, str) else env_id
        self.env = cast(RoomGridLevel, gym.make(spec, disable_env_checker=True).unwrapped)
        self.env.gen_obs = functools.partial(build_observation, self.env)  # type: ignore[method-assign]
        self.env._rand_int = self._draw_int  # type: ignore[method-assign]
        self.done_termination = done_termination

    def _draw_int(self, low: int, high: int) -> int:
        """minigrid's own draw as a Python int: its grid arithmetic is slow on NumPy scalars."""
        return int(self.env.np_random.integers(low, high))

    def reset(self, seed: int) -> None:
        obs, _ = self.env.reset(seed=seed)
        self.seed, self.instruction = seed, normalize_instruction(obs["mission"])
        self.images: list[np.ndarray] = [obs["image"]]
        self.actions: list[int] = []
        self.action_heading = DONE  # of the previous action
        self.satisfied = self.ever_satisfied = self.failed = False

    def step(self, action: int) -> EpisodeResult | None:
        """Returns the episode's result if this action ends it."""
        self.actions.append(action)
        net_right_turns = self.actions.count(RIGHT) - self.actions.count(LEFT)
        self.action_heading = encode_action_heading(action, net_right_turns)
        if action == DONE and self.done_termination:
            return self._make_result(timed_out=False, success=self.satisfied)
        obs, reward, terminated, truncated, _ = self.env.step(action)
        self.failed |= terminated and not reward  # a few levels forbid some actions
        self.satisfied = reward > 0 and not self.failed
        self.ever_satisfied |= self.satisfied
        if truncated and self.done_termination:
            return self._make_result(timed_out=True, success=False)
        if truncated:  # without Done termination, every episode runs to the step limit
            return self._make_result(timed_out=False, success=self.ever_satisfied)
        self.images.append(obs["image"])
        return None

    def _make_result(self, timed_out: bool, success: bool) -> EpisodeResult:
        cells, actions = np.array(self.images), np.array(self.actions, dtype=np.uint8)
        episode = Episode(self.instruction, cells, actions, self.seed)
        return EpisodeResult(episode, timed_out, success, self.ever_satisfied)


def stack_obs(envs: list[Level]) -> ObsBatch:
    return ObsBatch(
        np.array([env.images[-1] for env in envs]),
        np.array([env.instruction for env in envs], dtype=object),
        np.array([env.action_heading for env in envs]),
        np.array([not env.actions for env in envs]),
    )
