"""The agent's latest Atari rollouts: the discriminator samples all of them, and PPO the newest."""

import math
from collections.abc import Iterator

from common.errors import ConfigError

import torch
from torch import Tensor

MAX_STACKS = 2_000_000  # at 28 KB each


class RolloutRingBuffer:
    """A ring buffer of frame stacks and actions, on the device."""

    def __init__(self, capacity: int, num_steps: int, num_envs: int, device: torch.device) -> None:
        if (stack_count := capacity * num_steps * num_envs) > MAX_STACKS:
            product = "--buffer-rollouts x --num-steps x --num-envs"
            raise ConfigError(f"{product} is {stack_count:,}; expected at most {MAX_STACKS:,}")
        shape = capacity, num_steps, num_envs
        pixels = torch.empty(*shape, 84, 84, 4, dtype=torch.uint8, device=device)
        self.obs = pixels.movedim(-1, -3)  # (..., 4, 84, 84), in channels-last memory format
        self.actions = torch.zeros(shape, dtype=torch.long, device=device)
        self.rollout_count = 0

    def get_next_slot(self) -> tuple[Tensor, Tensor]:
        """The oldest rollout's storage, to overwrite: obs (T, N, 4, 84, 84) and actions (T, N)."""
        slot = self.rollout_count % len(self.actions)
        self.rollout_count += 1
        return self.obs[slot], self.actions[slot]

    def iterate_batches(self, count: int, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Shuffled (obs, actions). No step repeats until every stored step has been drawn."""
        obs = self.obs[: self.rollout_count].flatten(0, 2)
        actions = self.actions[: self.rollout_count].flatten()
        passes = range(math.ceil(count * batch_size / len(actions)))
        order = torch.cat([torch.randperm(len(actions), device=actions.device) for _ in passes])
        for indices in order[: count * batch_size].split(batch_size):
            yield gather_obs(obs, indices), actions[indices]


def gather_obs(obs: Tensor, indices: Tensor) -> Tensor:
    """obs[indices], indexed in memory order so that each stack is one contiguous copy."""
    return obs.movedim(1, -1).index_select(0, indices).movedim(-1, 1)
