"""Evaluate a run's saved policy, in its own setting or another, and render an episode.

The result and the GIF go in RUN_DIR/evaluations. The run's own files are not changed.

    python -m tools.evaluate RUN_DIR --env-id GoToRedBall
    python -m tools.evaluate RUN_DIR --sticky-actions 0.25
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from common.atari_env import resolve_rom_id
from common.atari_eval import EVAL_STICKY_ACTION_PROB, compute_episode_returns
from common.babyai_eval import Evaluator
from common.cli import (
    INT_PARSER_REGISTRY,
    Range,
    check_range,
    exit_on_error,
    format_flag,
    validate_fields,
)
from common.errors import ConfigError
from common.run.directory import format_directory_name
from common.run.files import write_json
from tools.inference import SavedRun

import numpy as np
import tyro


@dataclass
class Args:
    run_dir: tyro.conf.Positional[Path]
    """the directory of a run, finished or not"""
    script: Path | None = None
    """the path of the run's script, for a fork that is not in the working directory"""
    env_id: str | None = None
    """another BabyAI level (default: the run's test level)"""
    sticky_actions: Annotated[float | None, Range(0, 1)] = None
    """on Atari, the probability that a frame repeats the previous action (default: 0 and 0.25)"""
    noop_max: Annotated[int | None, Range(0, 120)] = None
    """on Atari, start with 1 to this many one-frame no-ops (default: the run's own starts)"""
    eval_episodes: Annotated[int | None, Range(1, 100_000)] = None
    """the number of episodes (default: as in the run's own evaluation)"""
    seed: Annotated[int | None, Range(0)] = None
    """on Atari, seeds the episodes and the actions (default: the run's seed)"""
    device: str = "auto"
    """a torch device; auto is CUDA if available, else the CPU"""


def evaluate_babyai(run: SavedRun, args: Args, output_directory: Path) -> None:
    for name in "sticky_actions", "noop_max", "seed":
        if getattr(args, name) is not None:
            raise ConfigError(f"{format_flag(name)} is for Atari runs, and this is a BabyAI run")
    num_episodes = args.eval_episodes or run.args.eval_episodes
    env_id = args.env_id or run.args.eval_env_id or run.args.env_id
    evaluator = Evaluator(env_id, num_episodes, getattr(run.args, "done_termination", True))
    agent, env_id = run.load_agent(), evaluator.env_id
    output_directory.mkdir(parents=True, exist_ok=True)
    gif_path = output_directory / f"{format_directory_name(env_id, f'episodes={num_episodes}')}.gif"
    result = evaluator.test_policy(agent, gif_path)
    write_json(gif_path.with_suffix(".json"), {"env_id": env_id, "episodes": num_episodes} | result)
    rates = ", ".join(f"{key} {result[key]:.4g}" for key in ("success_rate", "stock_success_rate"))
    print(f"{rates} in {num_episodes} episodes: {gif_path}")


def evaluate_atari(run: SavedRun, args: Args, output_directory: Path) -> None:
    config, num_episodes = run.env_config, args.eval_episodes or run.args.eval_episodes
    check_range("eval_episodes", num_episodes, Range(1, 1_000))
    if resolve_rom_id(args.env_id or config.rom_id) != config.rom_id:
        raise ConfigError(f"--env-id is {args.env_id}; this policy can only play {config.rom_id}")
    seed = run.args.seed if args.seed is None else args.seed
    name_parts = [f"episodes={num_episodes}", f"seed={seed}"]
    if args.noop_max is not None:
        config = config._replace(noop_max=args.noop_max, fire_reset=False)
        name_parts.append(f"noop_max={args.noop_max}")
    agent, starts = run.load_agent(), {"noop_max": config.noop_max, "fire_reset": config.fire_reset}
    output_directory.mkdir(parents=True, exist_ok=True)
    default_probs = 0.0, EVAL_STICKY_ACTION_PROB
    for prob in default_probs if args.sticky_actions is None else [args.sticky_actions]:
        gif_path = output_directory / f"{format_directory_name(f'sticky={prob}', *name_parts)}.gif"
        config = config._replace(sticky_action_prob=prob)
        returns = compute_episode_returns(agent, config, num_episodes, seed, gif_path)
        key, mean = "eval_return_sticky" if prob else "eval_return", float(np.mean(returns))
        result = {key: mean, "sticky": prob, "scores": returns, "starts": starts}
        write_json(gif_path.with_suffix(".json"), result)
        print(
            f"{key} {mean:.7g} in {num_episodes} episodes, noop_max {config.noop_max}: {gif_path}"
        )


def evaluate_run(args: Args) -> None:
    validate_fields(args)
    run = SavedRun(args.run_dir, args.script, args.device)
    output_directory = run.directory / "evaluations" / f"step={run.checkpoint['step']}"
    (evaluate_atari if run.args.DOMAIN == "atari" else evaluate_babyai)(run, args, output_directory)


def main() -> None:
    with exit_on_error():
        evaluate_run(tyro.cli(Args, description=__doc__, registry=INT_PARSER_REGISTRY))


if __name__ == "__main__":
    main()
