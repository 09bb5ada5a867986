"""Generating BabyAI demonstrations with minigrid's bot, on all cores."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import partial

from common.babyai_env import Level
from common.babyai_episodes import DONE, Episode
from common.errors import DemoError, WorkerError

import gymnasium as gym
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector.utils import CloudpickleWrapper
from minigrid.envs.babyai.core.roomgrid_level import RoomGridLevel
from minigrid.envs.babyai.core.verifier import ObjDesc
from minigrid.utils.baby_ai_bot import BabyAIBot, GoNextToSubgoal
from tqdm import tqdm

MAX_SEED_ATTEMPTS = 100  # seeds reserved for each demonstration, because the bot fails on some
CHUNK_SIZE = 50


def iterate_bot_actions(env: RoomGridLevel) -> Iterator[int]:
    """minigrid's bot, with subgoals adjusted on the two kinds of level that it cannot solve."""
    if any(obj and obj.contains for obj in env.grid.grid):  # KeyInBox: open the box first
        bot, box = BabyAIBot(env), ObjDesc("box")
        box.find_matching_objs(env)
        bot.stack = [GoNextToSubgoal(bot, box)]
        yield from iter(bot.replan, DONE)
        yield env.actions.toggle
    bot = BabyAIBot(env)
    if env.carrying:  # PutNext...Carrying: drop the subgoals that fetch the object
        del bot.stack[-2:]
    yield from iter(bot.replan, None)


def run_bot_episode(env: Level, seed: int) -> Episode | None:
    """The bot's actions up to success, then Done. None if the bot fails."""
    env.reset(seed)
    actions, result = iterate_bot_actions(env.env), None
    try:
        while result is None:
            result = env.step(DONE if env.satisfied else int(next(actions)))
    except Exception:  # the bot raises several types when it finds no plan
        return None
    return result.episode if result.success else None


def run_bot_episodes(env_id: str | EnvSpec, indices: range) -> list[Episode]:
    """Demonstration n depends on n alone, so a smaller set is a prefix of a larger one."""
    env, episodes = Level(env_id), []
    for index in indices:
        seeds = range(index * MAX_SEED_ATTEMPTS, (index + 1) * MAX_SEED_ATTEMPTS)
        episode = next(filter(None, (run_bot_episode(env, seed) for seed in seeds)), None)
        if episode is None:
            raise DemoError(f"minigrid's bot fails on all seeds in {seeds}: pass your own --demos")
        episodes.append(episode)
    return episodes


def run_chunk(spec: CloudpickleWrapper, indices: range) -> list[Episode]:
    return run_bot_episodes(spec(), indices)  # type: ignore[arg-type]


def initialize_worker() -> None:
    """Leave SIGINT to the parent, and exit when it does, even if it is killed."""

    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


def generate_demos(env_id: str, indices: range) -> list[Episode]:
    chunks = [indices[start : start + CHUNK_SIZE] for start in range(0, len(indices), CHUNK_SIZE)]
    spec, worker_count = gym.spec(env_id), min(len(chunks), torch.get_num_threads())
    run_one = partial(run_chunk, CloudpickleWrapper(lambda: spec))  # type: ignore[arg-type, return-value]
    with ProcessPoolExecutor(worker_count, initializer=initialize_worker) as pool:
        try:
            results = (pool.map if worker_count > 1 else map)(run_one, chunks)
            bar = tqdm(results, "Generating demonstrations", len(chunks), unit_scale=CHUNK_SIZE)
            return [episode for chunk in bar for episode in chunk]
        except BrokenExecutor:
            raise WorkerError from None
        finally:
            pool.shutdown(cancel_futures=True)
