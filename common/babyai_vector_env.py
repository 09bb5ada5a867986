"""A batch of BabyAI training environments, sharded across worker processes."""

import multiprocessing
import signal
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection

from common.babyai_env import TRAINING_SEEDS, Level, resolve_env_id, stack_obs
from common.babyai_episodes import EpisodeResult
from common.babyai_observation import ObsBatch
from common.errors import WorkerError

import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector.utils import CloudpickleWrapper

MIN_ENVS_PER_PROCESS = 16  # with fewer, a process costs more time than it saves
QUEUE_LENGTH = 6  # episodes per environment that can be generated ahead


class LevelQueue:
    """One environment's episodes. Generating a level costs 20 steps, so it can be done ahead."""

    def __init__(self, spec: EnvSpec, seed: list[int], done_termination: bool) -> None:
        self.rng = np.random.default_rng(seed)  # its own, so that sharding changes no episode
        self.finished = deque(Level(spec, done_termination) for _ in range(QUEUE_LENGTH))
        self.ready: deque[Level] = deque()  # the first is the current episode
        self.generate_level()

    def generate_level(self) -> None:
        self.ready.append(level := self.finished.popleft())
        level.reset(int(self.rng.integers(TRAINING_SEEDS, 2**62)))

    def step(self, action: int) -> EpisodeResult | None:
        if result := self.ready[0].step(action):
            self.finished.append(self.ready.popleft())
            if not self.ready:
                self.generate_level()
        return result


class EnvShard:
    """One process's environments."""

    def __init__(
        self, spec: EnvSpec, seed: list[int], done_termination: bool, indices: list[int]
    ) -> None:
        self.queues = {i: LevelQueue(spec, [*seed, i], done_termination) for i in indices}

    def step(self, actions: list[int]) -> tuple[dict[int, EpisodeResult], ObsBatch]:
        """`actions` has one entry per environment of all shards, or is empty to only observe."""
        results = {i: queue.step(actions[i]) for i, queue in self.queues.items() if actions}
        obs = stack_obs([queue.ready[0] for queue in self.queues.values()])
        return {index: result for index, result in results.items() if result}, obs

    def generate_ahead(self, is_interrupted: Callable[[], bool]) -> None:
        """Fill the queues, the shortest first."""
        for length in range(1, QUEUE_LENGTH):
            for queue in self.queues.values():
                if len(queue.ready) == length:
                    if is_interrupted():
                        return
                    queue.generate_level()


def run_worker(connection: Connection, make_shard: Callable[[], EnvShard]) -> None:
    """Step one EnvShard until `connection` closes. Generates levels while the networks compute."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # so that the parent can finish a rollout and save
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    shard = make_shard()
    with suppress(EOFError, ConnectionError):
        while True:
            connection.send(shard.step(connection.recv()))
            shard.generate_ahead(connection.poll)


class BabyAIVectorEnv:
    """A finished episode is reset within the same step. `obs` is the input for the next actions."""

    def __init__(self, env_id: str, num_envs: int, seed: list[int], done_termination: bool) -> None:
        make_shard = partial(EnvShard, gym.spec(resolve_env_id(env_id)), seed, done_termination)
        shard_count = min(torch.get_num_threads(), num_envs // MIN_ENVS_PER_PROCESS)
        self.local_shard = make_shard(list(range(num_envs))) if shard_count <= 1 else None
        context = multiprocessing.get_context("spawn")  # a fork would inherit the directory's lock
        self.connections = []
        for indices in [] if self.local_shard else np.array_split(range(num_envs), shard_count):
            connection, child_connection = context.Pipe()
            factory = CloudpickleWrapper(partial(make_shard, indices.tolist()))  # type: ignore[type-var]
            context.Process(target=run_worker, args=(child_connection, factory)).start()
            child_connection.close()  # so that recv raises EOFError if the worker exits
            self.connections.append(connection)
            weakref.finalize(self, connection.close)  # also at exit, before Python joins the worker
        self.step([])

    def step(self, actions: list[int]) -> dict[int, EpisodeResult]:
        """Step every environment. Returns the results of the finished episodes, by index."""
        replies = [self.local_shard.step(actions)] if self.local_shard else []
        try:
            for connection in self.connections:
                connection.send(actions)
            replies += [connection.recv() for connection in self.connections]
        except EOFError, ConnectionError:
            raise WorkerError from None
        results, obs_batches = zip(*replies, strict=True)
        self.obs = ObsBatch(*map(np.concatenate, zip(*obs_batches, strict=True)))
        return {index: result for shard in results for index, result in shard.items()}

    def close(self) -> None:
        for connection in self.connections:
            connection.close()
