"""Time the scripts, their environments alone, their setup tasks, and Stable-Baselines3's PPO.

Each script runs as a user would start it, for --seconds of training. Use an idle machine.

    pip install psutil stable-baselines3 opencv-python-headless
    python -m tools.benchmark
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import hashreward_atari
from common import atari_demos, babyai_demos
from common.atari_env import AtariEnvs, EnvConfig
from common.atari_eval import evaluate_policy
from common.babyai_episodes import NUM_ACTIONS
from common.babyai_eval import Evaluator
from common.babyai_vector_env import BabyAIVectorEnv
from common.cli import INT_PARSER_REGISTRY, POSITIVE, build_argv, exit_on_error, validate_fields
from common.device import resolve_device
from common.errors import ConfigError, RunError
from common.networks.babyai import Agent
from common.run.checkpoint import load_config
from common.run.files import write_json
from common.run.metadata import PROJECT_ROOT, collect_run_metadata
from tools.experiments.markdown import format_rows
from tools.scripts import get_bundled_path, import_script

import torch
import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

Script = Literal[
    "hashreward_atari",
    "gail_atari_variants",
    "gail_babyai_fake_cond",
    "gail_babyai_baseline",
    "gail_babyai_oracle_filter",
]
Preset = Literal["fast", "paper"]
Row = dict[str, Any]

PHASES = "collect", "discriminator", "policy"
TASKS = {  # the task on which speed was tuned, then one on which it was not
    "atari": ("pong", "qbert"),
    "babyai": ("BabyAI-GoToLocal-v0", "BabyAI-PickupLoc-v0"),
}


@dataclass
class Args:
    seconds: Annotated[float, POSITIVE] = 20
    """of training in each case, after a warm-up of a fifth as long"""
    script: list[Script] = field(default_factory=lambda: list(get_args(Script)))
    """the scripts to time"""
    preset: list[Preset] = field(default_factory=lambda: list(get_args(Preset)))
    """the presets to time"""
    untuned: bool = True
    """also time a game and a level on which speed was not tuned"""
    one_thread: bool = True
    """also time each case on one thread"""
    chores: bool = True
    """also time the setup tasks: loading and generating demonstrations, and evaluating"""
    peer: bool = True
    """also time Stable-Baselines3"""
    device: str = "auto"
    """a torch device; auto is CUDA if available, else the CPU"""
    compile: bool | None = None
    """pass --compile or --no-compile to the scripts (default: neither)"""
    out: Path = Path("runs/benchmark")
    """the figures go in OUT-training.json and OUT-chores.json"""


@contextmanager
def use_thread_count(thread_count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def profile_process(argv: list[str], run_directory: Path, seconds: float) -> float:
    """Let a script train for `seconds`. Returns the peak memory of its processes, in MB."""
    import psutil

    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    log_path, peak_bytes = run_directory.with_suffix(".log"), 0
    with log_path.open("wb") as log:
        command = [sys.executable, "-m", *argv]
        process = subprocess.Popen(
            command, cwd=PROJECT_ROOT, env=environment, stdout=log, stderr=log
        )
    try:
        while process.poll() is None and not (run_directory / "checkpoint.pt").exists():
            time.sleep(0.05)  # the first checkpoint directly precedes the first iteration
        deadline = time.monotonic() + seconds
        while process.poll() is None and time.monotonic() < deadline:
            processes = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
            peak_bytes = max(peak_bytes, sum(p.memory_info().rss for p in processes))
            time.sleep(0.5)
        if process.poll() is not None:
            raise RunError(f"{argv[0]} exited: {log_path.read_text().splitlines()[-1:]}")
    finally:
        process.terminate()
        process.wait()
    return peak_bytes / 1e6


def count_warmup_iterations(iteration_count: int, period: int) -> int:
    """A sixth of them, and enough more that the rest are whole periods of discriminator updates."""
    timed_count = (iteration_count - iteration_count // 6) // period * period
    return iteration_count - timed_count if timed_count else 0


def time_training(name: str, flags: dict[str, Any], directory: Path, seconds: float) -> Row:
    run_directory, start_time = Path(tempfile.mkdtemp(dir=directory)), time.time()
    argv = [name, *build_argv(flags | {"run_dir": run_directory})]
    peak_megabytes = profile_process(argv, run_directory, 1.2 * seconds)
    events = EventAccumulator(str(run_directory), size_guidance={"scalars": 0}).Reload()
    phases = {phase: events.Scalars(f"seconds/{phase}") for phase in PHASES}
    iteration_starts = [event.wall_time - event.value for event in phases["collect"]]
    period = load_config(run_directory)["args"].get("disc_interval", 1)
    first = count_warmup_iterations(len(iteration_starts), period)
    step_count = phases["collect"][0].step * (len(iteration_starts) - first)
    durations = {phase: sum(event.value for event in phases[phase][first:]) for phase in PHASES}
    return {
        "Steps/s": round(step_count / (phases["policy"][-1].wall_time - iteration_starts[first])),
        **{f"{p.title()} %": round(100 * durations[p] / sum(durations.values())) for p in PHASES},
        "Peak MB": round(peak_megabytes),
        "Start-up s": round(iteration_starts[0] - start_time, 1),
    }


def measure_step_rate(step: Callable[[], object], num_envs: int, seconds: float) -> int:
    start_time, step_count = time.monotonic(), 0
    while time.monotonic() < start_time + seconds:
        step()
        step_count += num_envs
    return round(step_count / (time.monotonic() - start_time))


def measure_env_sps(domain: str, task: str, num_envs: int, seconds: float) -> int:
    """The environments alone, with random actions: the limit of a synchronous training loop."""
    if domain == "atari":
        envs = AtariEnvs(EnvConfig(task), num_envs, 0)
        actions = torch.empty(num_envs, dtype=torch.long)
        return measure_step_rate(
            lambda: envs.step(actions.random_(envs.num_actions)), num_envs, seconds
        )
    with closing(BabyAIVectorEnv(task, num_envs, [0], True)) as babyai_envs:
        actions = torch.empty(num_envs, dtype=torch.long)
        return measure_step_rate(
            lambda: babyai_envs.step(actions.random_(NUM_ACTIONS).tolist()), num_envs, seconds
        )


def time_cases(directory: Path, device: torch.device, args: Args) -> Iterator[Row]:
    peer_rates, env_rates = {}, {}
    for name, preset in itertools.product(args.script, args.preset):
        defaults = import_script(get_bundled_path(name)).Args(preset=preset)
        for task in TASKS[defaults.DOMAIN][: 2 if args.untuned else 1]:
            flags: dict[str, Any] = {"env_id": task, "preset": preset, "device": args.device}
            flags |= {"total_timesteps": 10**9}
            flags |= {} if args.compile is None else {"compile": args.compile}
            if defaults.DOMAIN == "babyai":
                babyai_demos.load_demos(task, None, None)  # fills the cache
            else:
                flags |= {"num_demos": 1, "pretrain_steps": 0}
            if args.peer and defaults.DOMAIN == "atari" and task not in peer_rates:
                from tools.sb3_baseline import measure_sps

                peer_rates[task] = round(measure_sps(task, device, args.seconds))
            if (env_key := (task, defaults.num_envs)) not in env_rates:
                env_rates[env_key] = measure_env_sps(defaults.DOMAIN, *env_key, args.seconds / 5)

            timing, one_thread_sps = time_training(name, flags, directory, args.seconds), None
            if args.one_thread:
                with use_thread_count(1):
                    one_thread_sps = time_training(name, flags, directory, args.seconds)["Steps/s"]
            sps, peer_sps = timing["Steps/s"], peer_rates.get(task)
            yield {
                "Script": name,
                "Preset": preset,
                "Task": babyai_demos.normalize_env_name(task),
                "Steps/s": sps,
                "One thread": one_thread_sps,
                "Environments alone": env_rates[env_key],
                "Peer": peer_sps,
                "Ratio to peer": peer_sps and round(sps / peer_sps, 1),
            } | timing


def time_setup_tasks(directory: Path, device: torch.device) -> Iterator[Row]:
    env_id, gif_path = TASKS["babyai"][0], directory / "episode.gif"
    atari_agent = hashreward_atari.make_agent(hashreward_atari.Args(), 6).to(device)
    babyai_agent = Agent("light").to(device)
    tasks: dict[str, Callable[[], object]] = {
        "Replay Pong's 20 episodes": partial(atari_demos.load_demos, "pong", None, None),
        "Generate 1,953 GoToLocal demonstrations": partial(
            babyai_demos.load_demos, env_id, None, None
        ),
        "Load them from the cache": partial(babyai_demos.load_demos, env_id, None, None),
        "Evaluate an untrained policy: 2 x 16 Pong episodes": partial(
            evaluate_policy, atari_agent, EnvConfig("pong"), 16, 1, gif_path
        ),
        "Evaluate an untrained policy: 500 GoToLocal episodes": partial(
            Evaluator(env_id, 500, True).test_policy, babyai_agent, gif_path
        ),
    }
    for name, task in tasks.items():
        start_time = time.monotonic()
        task()
        yield {"Task": name, "Seconds": round(time.monotonic() - start_time, 2)}


def run_benchmark(args: Args) -> None:
    validate_fields(args)
    if not all(map(find_spec, ["psutil", "stable_baselines3", "cv2"] if args.peer else ["psutil"])):
        raise ConfigError(
            "the benchmark needs: pip install psutil stable-baselines3 opencv-python-headless"
        )
    device = resolve_device(args.device)
    flags = {name: value for name, value in asdict(args).items() if name != "out"}
    config = {"args": flags} | collect_run_metadata(Path(__file__), device)
    with tempfile.TemporaryDirectory() as directory:
        os.environ["XDG_CACHE_HOME"] = directory  # an empty cache, and not the user's
        tables = {"chores": time_setup_tasks(Path(directory), device)} if args.chores else {}
        tables["training"] = time_cases(Path(directory), device, args)
        for name, table in tables.items():
            rows: list[Row] = []
            for row in table:  # saved after each case, so that an interruption loses only one
                rows.append(row)
                write_json(
                    Path(f"{args.out.expanduser()}-{name}.json"), {"config": config, "rows": rows}
                )
            print(format_rows(rows), flush=True)


def main() -> None:
    with exit_on_error():
        run_benchmark(tyro.cli(Args, description=__doc__, registry=INT_PARSER_REGISTRY))


if __name__ == "__main__":
    main()
