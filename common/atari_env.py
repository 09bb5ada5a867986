"""Atari environments: ROM ids, episode starts, and a batch of them in ALE's vector environment."""

import difflib
import functools
import re
from typing import Any, NamedTuple

from common.errors import ConfigError

import numpy as np
import torch
from ale_py import Action, roms
from ale_py.vector_env import AtariVectorEnv
from torch import Tensor

MAX_EPISODE_STEPS = 27_000  # the standard limit: 108,000 frames, at 4 frames a step
MAX_NOOP_FRAMES = 120
TWO_PLAYER_ROM_IDS = "combat", "joust", "maze_craze", "warlords"  # ALE exits the process on these
FIRE = 1  # its index in every minimal action set that has it


class EnvConfig(NamedTuple):
    """The defaults equal Gymnasium's AtariPreprocessing on a NoFrameskip-v4 id."""

    rom_id: str
    noop_max: int = 30  # 1 to noop_max one-frame no-ops start each episode; 0 for none
    fire_reset: bool = False  # one frame of FIRE starts each episode, as in format 1 recordings
    sticky_action_prob: float = 0.0  # the probability that a frame repeats the previous action


def resolve_rom_id(env_id: str) -> str:
    """The ROM that `PongNoFrameskip-v4`, `ALE/Pong-v5` or `pong` names, in any letter case."""
    rom_ids = {rom_id.replace("_", ""): rom_id for rom_id in roms.get_all_rom_ids()}
    affixes = r"^(ale_py:)?(ale/)?|(noframeskip|deterministic)?(-v\d)?$|[_ ]"
    name = re.sub(affixes, "", env_id.strip().lower())
    if name not in rom_ids:
        matches = [rom_ids[key] for key in difflib.get_close_matches(name, rom_ids, cutoff=0.5)]
        raise ConfigError(f"{env_id!r} is not an Atari game; try {' or '.join(matches) or 'pong'}")
    if rom_ids[name] in TWO_PLAYER_ROM_IDS:
        raise ConfigError(f"{env_id!r} needs two players; expected a single-player game")
    return rom_ids[name]


def make_vector_env(config: EnvConfig, num_envs: int, **options: Any) -> AtariVectorEnv:
    """The only pixel pipeline, for learners and replays: stacks of four 84x84 grayscale frames."""
    return AtariVectorEnv(
        config.rom_id,
        num_envs,
        num_threads=min(num_envs, torch.get_num_threads()),
        noop_max=config.noop_max + 1,  # ALE draws from [0, noop_max)
        use_fire_reset=config.fire_reset,
        repeat_action_probability=config.sticky_action_prob,
        reward_clipping=False,
        autoreset_mode="SameStep",  # so that no step is spent on a reset, with an ignored action
        **options,
    )


@functools.cache
def get_action_names(rom_id: str) -> list[str]:
    """The ROM's minimal action set, in index order."""
    return [action.name for action in make_vector_env(EnvConfig(rom_id), 1).ale.get_action_set()]


class StepResult(NamedTuple):
    """NumPy arrays with one row per environment."""

    reward: np.ndarray  # the true reward, unclipped: for experts and for logging only
    terminated: np.ndarray
    truncated: np.ndarray  # the episode reached the step limit without terminating
    final_obs: np.ndarray  # valid only in the rows where `truncated` is set
    lost_life: np.ndarray  # excludes the last life, which `terminated` covers


class AtariEnvs:
    """A batch of environments. A finished episode is reset within the same step.

    With `auto_fire`, the first action of each life is replaced by FIRE, as in OpenAI Baselines.
    Breakout waits for FIRE, so a policy could otherwise collect a positive reward without playing.
    """

    def __init__(
        self,
        config: EnvConfig,
        num_envs: int,
        seed: int | list[int],
        auto_fire: bool = True,
        max_steps: int = MAX_EPISODE_STEPS,
    ) -> None:
        self.config = config
        self.envs = make_vector_env(config, num_envs, max_num_frames_per_episode=4 * max_steps)
        action_set = self.envs.ale.get_action_set()
        self.num_actions = len(action_set)
        self._auto_fire = auto_fire and action_set[FIRE] == Action.FIRE
        self._rng = np.random.default_rng(seed)  # runs with adjacent seeds share no episode
        self._running_returns = np.zeros(num_envs)
        self._episode_returns: list[float] = []
        self.seeds = np.zeros(num_envs, dtype=np.int64)  # of each environment's last seeded reset
        info = self._reset_envs(np.ones(num_envs, dtype=bool))
        self.noop_frames = info["episode_frame_number"].copy()  # of the first episodes
        self._lives = info["lives"].copy()
        self.needs_fire = self._auto_fire & (self._lives > 0)

    def _reset_envs(self, mask: np.ndarray) -> dict[str, np.ndarray]:
        """Reset the masked environments with new seeds, until each has drawn at least one no-op."""
        self.seeds[mask] = self._rng.integers(2**31, size=mask.sum())  # ALE takes 31 bits
        obs, info = self.envs.reset(seed=self.seeds[mask], options={"reset_mask": mask})
        return self._accept_obs(obs, info)

    def _accept_obs(self, obs: np.ndarray, info: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        self.obs = torch.from_numpy(obs)  # (num_envs, 4, 84, 84) uint8, on the CPU
        drew_zero = info["episode_frame_number"] == 0  # ALE can draw 0 no-ops; Gymnasium cannot
        return self._reset_envs(drew_zero) if self.config.noop_max and drew_zero.any() else info

    def step(self, actions: Tensor) -> StepResult:
        """Step every environment. `self.obs` then holds the observations for the next actions."""
        executed_actions = np.where(self.needs_fire, FIRE, actions.cpu().numpy())
        obs, reward, terminated, truncated, info = self.envs.step(executed_actions)
        final_obs, dones = info.get("final_obs", obs), terminated | truncated
        lives = self._accept_obs(obs, info)["lives"].copy()
        lost_life, self._lives = (lives < self._lives) & ~dones, lives
        self.needs_fire = self._auto_fire & (lost_life | (dones & (lives > 0)))

        self._running_returns += reward
        self._episode_returns += self._running_returns[dones].tolist()
        self._running_returns[dones] = 0
        return StepResult(reward, terminated, truncated & ~terminated, final_obs, lost_life)

    def pop_episode_returns(self) -> list[float]:
        """The unclipped returns of the episodes terminated or truncated since the last call."""
        episode_returns, self._episode_returns = self._episode_returns, []
        return episode_returns


def collect_random_obs(config: EnvConfig, seed: int, num_steps: int = 512) -> Tensor:
    """Observations of a uniformly random policy, (4 * num_steps, 4, 84, 84) uint8."""
    envs = AtariEnvs(config, 4, seed)
    actions = np.random.default_rng(seed).integers(envs.num_actions, size=(num_steps, 4))
    obs = []
    for step_actions in torch.from_numpy(actions):
        envs.step(step_actions)
        obs.append(envs.obs)
    return torch.cat(obs)
