"""Atari recordings: episode starts and actions, which the emulator replays to produce pixels.

The format is in docs/demonstrations.md.
"""

import functools
import itertools
import json
import threading
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from common.atari_env import (
    MAX_EPISODE_STEPS,
    MAX_NOOP_FRAMES,
    EnvConfig,
    make_vector_env,
    resolve_rom_id,
)
from common.atari_eval import RecordedEpisode
from common.demo_io import Arrays, read_array, read_int_array, resolve_demo_count
from common.run.files import open_atomic_write

import numpy as np
import torch
from ale_py.vector_env import AtariVectorEnv
from tqdm.contrib.concurrent import thread_map

FORMAT_VERSION = 2
MAX_EPISODES, MAX_STEPS = 1_000, 2_000_000  # a step takes 7 KB once it is replayed


@dataclass
class Recording:
    game: str
    sticky: float  # the `sticky` of `play`, for information: the executed actions are stored
    episodes: list[RecordedEpisode]
    noops: list[int]  # each episode's initial no-op steps, which are not imitated
    provenance: dict[str, Any]
    ale_version: str = version("ale-py")

    def save(self, path: Path | str) -> None:
        env_configs, seeds, noop_frames, actions, executed_actions, rewards = zip(
            *self.episodes, strict=True
        )
        with open_atomic_write(Path(path)) as file:
            np.savez_compressed(
                file,
                format_version=FORMAT_VERSION,
                game=self.game,
                ale_version=self.ale_version,
                sticky=self.sticky,
                noop_max=max(config.noop_max for config in env_configs),
                seeds=seeds,
                noop_frames=noop_frames,
                lengths=[len(episode_actions) for episode_actions in actions],
                noops=self.noops,
                actions=np.concatenate(actions).astype(np.uint8),
                executed_actions=np.concatenate(executed_actions).astype(np.uint8),
                rewards=np.concatenate(rewards),
                provenance=json.dumps(self.provenance),
            )

    @classmethod
    def from_arrays(cls, file: Arrays) -> Recording:
        rom_id, sticky = resolve_rom_id(str(file["game"])), float(file["sticky"])
        if not 0 <= sticky <= 1:
            raise ValueError(f"sticky is {sticky}; expected a probability")
        seeds = read_int_array(file, "seeds", 0, 2**31 - 1).ravel()
        if file["format_version"] == 1:  # FIRE starts each episode, and the emulator repeats
            config = EnvConfig(rom_id, noop_max=0, fire_reset=True, sticky_action_prob=sticky)
            added = {
                "noop_frames": np.zeros_like(seeds),
                "executed_actions": read_array(file, "actions"),
            }
            file = {**file, **added, "ale_version": "0.12.1"}
        else:
            config = EnvConfig(rom_id, int(read_int_array(file, "noop_max", 0, MAX_NOOP_FRAMES)))

        lengths = read_int_array(file, "lengths", 1, MAX_EPISODE_STEPS).astype(np.int64)
        per_episode = {
            "lengths": lengths,
            "noops": read_int_array(file, "noops", 0, MAX_EPISODE_STEPS),
            "noop_frames": read_int_array(file, "noop_frames", 0, config.noop_max),
        }
        per_step = {
            "actions": read_int_array(file, "actions", 0, 17),
            "executed_actions": read_int_array(file, "executed_actions", 0, 17),
            "rewards": read_array(file, "rewards").astype(float),
        }
        for arrays, size in (per_episode, len(seeds)), (per_step, int(lengths.sum())):
            for name, array in arrays.items():
                if array.shape != (size,):
                    raise ValueError(f"{name} has shape {array.shape}; expected ({size},)")
        noops = per_episode["noops"]
        for i in np.flatnonzero(noops >= lengths):
            raise ValueError(f"noops[{i}]={noops[i]} must be less than lengths[{i}]={lengths[i]}")

        columns = [np.split(array, np.cumsum(lengths)[:-1]) for array in per_step.values()]
        rows = zip(seeds.tolist(), per_episode["noop_frames"].tolist(), *columns, strict=True)
        episodes = [RecordedEpisode(config, *row) for row in rows]
        provenance = json.loads(str(file["provenance"]))
        return cls(rom_id, sticky, episodes, noops.tolist(), provenance, str(file["ale_version"]))

    def take_episodes(self, num_demos: int | None) -> Recording:
        count = resolve_demo_count(num_demos, len(self.episodes))
        return replace(self, episodes=self.episodes[:count], noops=self.noops[:count])


def reset_to_recorded_start(env: AtariVectorEnv, episode: RecordedEpisode) -> np.ndarray:
    """Reset with the recorded seed, then with others, until the no-op count is the recorded one.

    The C++ standard library draws that count, so a seed can give another count on another platform.
    """
    seeds = itertools.chain([episode.seed], itertools.count())
    while True:
        obs, info = env.reset(seed=next(seeds))
        if episode.env_config.fire_reset or info["episode_frame_number"][0] == episode.noop_frames:
            return obs


def replay_recording(recording: Recording) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Replay the episodes in parallel and check every reward.

    Returns the frames (F, 84, 84), the index of each pair's last frame (N,), and the actions (N,).
    """
    episodes = recording.episodes
    lengths = np.array([len(episode.actions) for episode in episodes])
    if len(lengths) > MAX_EPISODES or lengths.sum() > MAX_STEPS:
        raise ValueError(
            f"it has {len(lengths):,} episodes and {lengths.sum():,} steps; "
            f"the limits are {MAX_EPISODES:,} and {MAX_STEPS:,}: lower --num-demos"
        )
    offsets = np.cumsum(lengths + 3) - lengths  # in `frames`; 3 padding frames precede an episode
    frames = np.zeros((lengths.sum() + 3 * len(episodes), 84, 84), dtype=np.uint8)

    @functools.cache
    def get_thread_env(_thread_id: int, config: EnvConfig) -> AtariVectorEnv:
        return make_vector_env(config, 1)  # reusable, because a seeded reset reloads the ROM

    def replay_episode(index: int) -> None:
        episode = episodes[index]
        env = get_thread_env(threading.get_ident(), episode.env_config)
        largest_action = max(episode.actions.max(), episode.executed_actions.max())
        if not env.single_action_space.contains(largest_action):  # ALE would hang
            raise ValueError(f"{recording.game} has no action {largest_action}")
        obs = reset_to_recorded_start(env, episode)
        for t, action in enumerate(episode.executed_actions.astype(np.int64)[:, None]):
            frames[offsets[index] + t] = obs[0, -1]
            obs, reward, terminated, truncated, _ = env.step(action)
            is_done_early = (terminated[0] or truncated[0]) and t < lengths[index] - 1
            if reward[0] != episode.rewards[t] or is_done_early:
                raise ValueError(
                    f"episode {index} does not replay: its reward or termination differs at step "
                    f"{t}. Recorded with ale-py {recording.ale_version}; "
                    f"ale-py {version('ale-py')} is installed"
                )

    indices, thread_count = range(len(episodes)), torch.get_num_threads()
    thread_map(replay_episode, indices, max_workers=thread_count, desc="Replaying demonstrations")
    last_frame_indices, actions = [], []
    for episode, offset, noop_steps in zip(episodes, offsets, recording.noops, strict=True):
        last_frame_indices.append(offset + np.arange(noop_steps, len(episode.actions)))
        actions.append(episode.actions[noop_steps:])
    return frames, np.concatenate(last_frame_indices), np.concatenate(actions).astype(np.int64)
