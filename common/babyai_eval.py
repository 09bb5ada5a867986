"""Measurements that use BabyAI's true reward: the success rate, and the false negative rate."""

import textwrap
from collections.abc import Callable, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

from common.babyai_env import TEST_SEEDS, VALIDATION_SEEDS, Level, resolve_env_id, stack_obs
from common.babyai_episodes import DONE, Episode, EpisodeResult
from common.babyai_observation import convert_obs
from common.networks.babyai import Agent

import numpy as np
import torch
from minigrid.envs.babyai.core import verifier
from PIL import Image, ImageDraw

SUCCESS_THRESHOLD = 0.99  # of the paper's stopping rule
MAX_PARALLEL_EPISODES, GIF_EPISODES, GIF_STEPS, NUM_REPLAYS = 500, 8, 64, 16
CONJUNCTIONS: dict[str, Callable[..., verifier.Instr]] = {
    ", then ": verifier.BeforeInstr,
    " after you ": verifier.AfterInstr,
    " and ": verifier.AndInstr,
}
VERBS = {"go to": verifier.GoToInstr, "pick up": verifier.PickupInstr, "open": verifier.OpenInstr}


@torch.no_grad()
def run_greedy_episodes(agent: Agent, envs: list[Level], stock_rule: bool) -> list[EpisodeResult]:
    """Run each environment, already reset, to the end of its episode.

    Under BabyAI's stock rule, the policy's Done is masked, and the episode ends at success.
    """
    lstm_state = agent.get_initial_state(len(envs))
    results: dict[int, EpisodeResult] = {}
    while active_indices := [i for i in range(len(envs)) if i not in results]:
        obs = convert_obs(stack_obs([envs[i] for i in active_indices]), lstm_state.device)
        (log_probs,), _, lstm_state[active_indices] = agent(obs, lstm_state[active_indices])
        if stock_rule:
            log_probs[:, DONE] = -torch.inf
        for i, action in zip(active_indices, log_probs.argmax(1).tolist(), strict=True):
            result = envs[i].step(action)
            if stock_rule and not result and (envs[i].satisfied or envs[i].failed):
                result = envs[i].step(DONE)
            if result:
                results[i] = result
    return [results[i] for i in range(len(envs))]


def compute_episode_metrics(result: EpisodeResult) -> dict[str, Any]:
    return {
        "charts/success_rate": result.success,
        "charts/ever_satisfied": result.ever_satisfied,
        "charts/timed_out": result.timed_out,
        "charts/episodic_length": len(result.episode.actions),
    }


class Evaluator:
    """Greedy episodes on seeds that neither training nor the demonstrations use."""

    def __init__(self, env_id: str, num_episodes: int, done_termination: bool) -> None:
        self.env_id, self.num_episodes = resolve_env_id(env_id), num_episodes
        self.done_termination = done_termination
        self.next_seed, self.consecutive_passes = VALIDATION_SEEDS, 0

    def run_episodes(
        self, agent: Agent, first_seed: int, stock_rule: bool = False
    ) -> list[EpisodeResult]:
        was_training, results = agent.training, []
        agent.eval()
        all_seeds = range(first_seed, first_seed + self.num_episodes)
        for seeds in batched(all_seeds, MAX_PARALLEL_EPISODES):
            envs = [Level(self.env_id, self.done_termination or stock_rule) for _ in seeds]
            for env, seed in zip(envs, seeds, strict=True):
                env.reset(seed)
            results += run_greedy_episodes(agent, envs, stock_rule)
        agent.train(was_training)
        return results

    def validate_policy(self, agent: Agent) -> dict[str, Any]:
        """Count toward the stopping rule, on new episodes: one easy set would pass repeatedly."""
        rate = np.mean([result.success for result in self.run_episodes(agent, self.next_seed)])
        self.next_seed += self.num_episodes
        self.consecutive_passes = self.consecutive_passes + 1 if rate >= SUCCESS_THRESHOLD else 0
        return {"charts/validation_success_rate": float(rate)}

    def test_policy(self, agent: Agent, gif_path: Path) -> dict[str, Any]:
        results = self.run_episodes(agent, TEST_SEEDS)
        stock_results = self.run_episodes(agent, TEST_SEEDS, stock_rule=True)
        write_gif(gif_path, self.env_id, results[:GIF_EPISODES])
        return {
            "success_rate": float(np.mean([result.success for result in results])),
            "ever_satisfied": float(np.mean([result.ever_satisfied for result in results])),
            "stock_success_rate": float(np.mean([r.ever_satisfied for r in stock_results])),
        }

    def state_dict(self) -> dict[str, int]:
        return {"seed": self.next_seed, "consecutive_passes": self.consecutive_passes}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.next_seed, self.consecutive_passes = state["seed"], state["consecutive_passes"]


def write_gif(path: Path, env_id: str, results: list[EpisodeResult]) -> None:
    """Replay the episodes, each under its instruction."""
    env, frames = Level(env_id).env, []
    for result in results:
        env.reset(seed=result.episode.seed)
        caption, actions = textwrap.fill(env.mission, 42), result.episode.actions
        final_caption = f"{caption}\n{'success' if result.success else 'failure'}"
        for t, action in enumerate([*actions[:GIF_STEPS].tolist(), None, None]):
            frame = Image.new("RGB", (320, 400))
            view = Image.fromarray(env.get_frame(tile_size=16 if env.width > 10 else 40))
            frame.paste(view.resize((320, 320 * view.height // view.width)), (0, 80))
            text = caption if t < len(actions) else final_caption
            ImageDraw.Draw(frame).text((6, 4), text, font_size=15)
            frames.append(frame.quantize(method=Image.Quantize.FASTOCTREE))
            if action is not None:
                env.step(action)
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=250, loop=0)


def parse_object(text: str) -> verifier.ObjDesc:
    vocabularies = verifier.OBJ_TYPES, verifier.COLOR_NAMES, verifier.LOC_NAMES
    attributes = [next((w for w in text.split() if w in words), None) for words in vocabularies]
    return verifier.ObjDesc(*attributes)


def parse_instruction(text: str) -> verifier.Instr:
    """The inverse of minigrid's `Instr.surface`."""
    for conjunction, instruction_type in CONJUNCTIONS.items():
        if conjunction in text:
            return instruction_type(*map(parse_instruction, text.split(conjunction, 1)))
    for verb, instruction_type in VERBS.items():
        if text.startswith(verb):
            return instruction_type(parse_object(text))
    return verifier.PutNextInstr(*map(parse_object, text.split(" next to ")))


class FalseNegativeEstimator:
    """For the logs only: do the discriminator's negatives satisfy the instructions they carry?"""

    def __init__(self, env_id: str, done_termination: bool) -> None:
        self.env = Level(resolve_env_id(env_id), done_termination)

    def check_success(self, episode: Episode) -> bool:
        """Replay the episode from its seed, and verify it against its instruction, true or fake."""
        self.env.reset(episode.seed)
        if episode.instruction != self.env.instruction:
            fake_instruction = parse_instruction(episode.instruction)
            fake_instruction.reset_verifier(self.env.env)
            self.env.env.instrs = fake_instruction  # type: ignore[attr-defined]
        *_, result = map(self.env.step, episode.actions.tolist())
        return result is not None and result.success

    def compute_metrics(self, negatives: Sequence[Episode]) -> list[dict[str, Any]]:
        """Check about NUM_REPLAYS evenly spaced episodes."""
        replayable = [episode for episode in negatives if episode.seed >= 0]
        sample = replayable[:: max(len(replayable) // NUM_REPLAYS, 1)]
        return [{"charts/false_negatives": self.check_success(episode)} for episode in sample]
