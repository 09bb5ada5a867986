"""Run a paper's table, or your own script, over seeds and a grid of flags: locally or on Slurm.

The same command can be repeated at any time: it skips finished runs, and resumes the others.

    python -m tools.sweep babyai-2 --env-id GoToLocal --fraction 64 --dry-run
    python -m tools.sweep atari-2 --env-id pong --seeds 1 -- --total-timesteps 5e5
    python -m tools.sweep --script my_fork.py --env-id pong --grid gamma=0.9,0.99
"""

import hashlib
import itertools
import json
import os
import shlex
import shutil
import sys
import time
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

from common.atari_env import resolve_rom_id
from common.babyai_env import resolve_env_id
from common.cli import (
    BOOKKEEPING_FLAGS,
    INT_PARSER_REGISTRY,
    Range,
    build_argv,
    exit_on_error,
    format_flag,
    get_field_types,
    parse_args,
    validate_fields,
)
from common.demo_io import resolve_demo_path
from common.errors import ConfigError, RunError
from common.run.directory import format_directory_name
from common.run.metadata import PROJECT_ROOT, hash_script
from tools.experiments.ablations import ABLATION_TABLE, iterate_ablation_entries
from tools.experiments.job import Job
from tools.experiments.results import identify_experiment, normalize_flags
from tools.experiments.tables import TableEntry, iterate_entries
from tools.scripts import BUNDLED_MODULES, get_bundled_path, import_script, is_bundled

import torch
import tyro

Table = Literal[
    "babyai-2", "babyai-3", "babyai-4", "babyai-5", "babyai-6", "atari-2", "atari-ablations"
]
BUNDLED_FILE_NAMES = {f"{name}.py" for name in BUNDLED_MODULES}
RESERVED_FLAGS = {"seed": "--seeds", "env_id": "--env-id", "run_dir": "--out", "resume": "--out"}


@dataclass
class Args:
    table: tyro.conf.Positional[Table | None] = None
    """a paper's table, or our ablations. Flags after a lone -- go to every run"""
    env_id: list[str] = field(default_factory=list)
    """only these levels or games"""
    method: list[str] = field(default_factory=list)
    """only these rows of the table (default: all but the Atari experts)"""
    fraction: list[Literal[64, 8, 1]] = field(default_factory=list)
    """only these demonstration sets of a BabyAI table: 64 is the paper's 1/64"""
    seeds: list[int] = field(default_factory=lambda: [1, 2, 3])
    """one run of each setting for each of these"""
    script: list[Path] = field(default_factory=list)
    """run these scripts, such as a fork and its original, instead of a table"""
    grid: list[str] = field(default_factory=list)
    """run every combination of these values, as in gamma=0.9,0.99 norm-adv=true,false"""
    out: Path = Path("runs/sweep")
    """the parent of the run directories"""
    dry_run: bool = False
    """print the commands, and run nothing"""
    threads: Annotated[int, Range(1)] = 1
    """cores for each run"""
    workers: Annotated[int | None, Range(1)] = None
    """concurrent local runs (default: as many as the cores allow)"""
    slurm: bool = False
    """submit to Slurm and return; a job that is preempted or times out is requeued"""
    partition: str | None = None
    """the Slurm partition"""
    gpus: Annotated[int, Range(0)] = 0
    """GPUs for each Slurm job"""
    memory_gb: Annotated[int, Range(1)] = 8
    """memory for each Slurm job"""
    timeout_min: Annotated[int, Range(1)] = 240
    """the time limit of each Slurm job"""


def select_entries(table: str, args: Args) -> list[TableEntry]:
    entries = [*(iterate_ablation_entries() if table == ABLATION_TABLE else iterate_entries(table))]
    tasks = list(map(resolve_rom_id if table.startswith("atari") else resolve_env_id, args.env_id))
    methods = [method.lower() for method in args.method]
    for name, requested in ("task", tasks), ("method", methods), ("fraction", args.fraction):
        known = list(dict.fromkeys(getattr(entry, name) for entry in entries))
        for value in set(requested) - set(known):
            raise ConfigError(f"{table} has no {name} {value}, only {', '.join(map(str, known))}")
        entries = [entry for entry in entries if not requested or getattr(entry, name) in requested]
    return [entry for entry in entries if methods or entry.method != "expert"]


def list_base_runs(args: Args) -> list[tuple[Path, dict[str, Any]]]:
    """Each script and its flags, before the seeds, the grid and the flags after --."""
    if bool(args.table) == bool(args.script):
        raise ConfigError("expected either a table, such as atari-2, or --script")
    if args.table:
        return [(get_bundled_path(e.script), e.flags) for e in select_entries(args.table, args)]
    if args.method or args.fraction:
        raise ConfigError("--method and --fraction select from a table; with --script, use --grid")
    env_flags = [{"env_id": env_id} for env_id in args.env_id] or [{}]
    # A bundled script's name is enough, for an installed cleanail.
    paths = [
        get_bundled_path(p.stem) if str(p) in BUNDLED_FILE_NAMES and not p.exists() else p
        for p in args.script
    ]
    return [(path.expanduser().resolve(), flags) for path in paths for flags in env_flags]


def expand_grid(grid: list[str], args_class: type) -> list[list[str]]:
    """The command-line arguments of each combination."""
    axes, field_types = [], get_field_types(args_class)
    for axis in grid:
        name, _, text = axis.partition("=")
        name, values = name.replace("-", "_"), [value.strip() for value in text.split(",")]
        if name not in field_types or not all(values):
            raise ConfigError(f"--grid has {axis!r}; expected FLAG=A,B for a flag of the script")
        if field_types[name][0] is not bool:
            axes.append([[f"{format_flag(name)}={value}"] for value in values])
        elif {value.lower() for value in values} <= {"true", "false"}:
            axes.append([build_argv({name: value.lower() == "true"}) for value in values])
        else:
            raise ConfigError(f"--grid has {axis!r}; expected the values true and false")
    return [list(itertools.chain(*combination)) for combination in itertools.product(*axes)]


def plan_job(path: Path, base_flags: dict[str, Any], argv: list[str], seed: int, args: Args) -> Job:
    """The job's directory name depends only on its settings. Invalid flags are refused here."""
    script = import_script(path)
    names = {word[2:].partition("=")[0].replace("-", "_") for word in argv if word[:2] == "--"}
    for name in names & RESERVED_FLAGS.keys():
        raise ConfigError(
            f"a sweep sets {format_flag(name)}: pass {RESERVED_FLAGS[name]} before --"
        )
    if "demos" in names:  # the table's count is that of the bot's demonstrations
        base_flags = {name: value for name, value in base_flags.items() if name != "num_demos"}
    parsed = parse_args(script.Args, None, [*build_argv(base_flags | {"seed": seed}), *argv])
    all_flags = json.loads(json.dumps(asdict(parsed), default=str))
    if all_flags.get("demos"):
        all_flags["demos"] = str(resolve_demo_path(all_flags["demos"]))

    flags = normalize_flags(script, all_flags)
    identity = sorted(flags.items()) + ([] if is_bundled(path) else [("script", hash_script(path))])
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:8]
    method = identify_experiment(path.stem, script, all_flags).method
    directory = args.out.expanduser() / format_directory_name(flags["env_id"], method, digest, seed)
    defaults = asdict(script.Args())
    flags |= {k: v for k, v in all_flags.items() if k in BOOKKEEPING_FLAGS and v != defaults[k]}
    python_path = os.pathsep.join(filter(None, [str(PROJECT_ROOT), os.environ.get("PYTHONPATH")]))
    environment = {"OMP_NUM_THREADS": str(args.threads), "PYTHONPATH": python_path}
    script_argv = ["-m", BUNDLED_MODULES[path.stem]] if is_bundled(path) else [str(path)]
    return Job(script_argv, build_argv(flags | {"seed": seed}), directory, environment)


def plan_jobs(args: Args, extra_argv: list[str]) -> list[Job]:
    jobs = [
        plan_job(path, flags, [*extra_argv, *grid_argv], seed, args)
        for seed, (path, flags) in itertools.product(args.seeds, list_base_runs(args))
        for grid_argv in expand_grid(args.grid, import_script(path).Args)
    ]
    return list({job.run_directory: job for job in jobs}.values())


def submit_slurm_jobs(jobs: list[Job], args: Args) -> None:
    if not (find_spec("submitit") and shutil.which("sbatch")):
        raise ConfigError("--slurm needs Slurm's sbatch command, and: pip install submitit")
    import submitit

    executor = submitit.SlurmExecutor(args.out.expanduser() / "logs", max_num_timeout=1_000)
    options = {"partition": args.partition, "gpus_per_node": args.gpus}
    executor.update_parameters(
        job_name="cleanail",
        time=args.timeout_min,
        cpus_per_task=args.threads,
        mem=f"{args.memory_gb}G",
        **{name: value for name, value in options.items() if value},
    )
    for job in jobs:
        print(f"Slurm job {executor.submit(job).job_id}: {job.run_directory}")


def run_local_jobs(jobs: list[Job], args: Args) -> None:
    log_directory = args.out.expanduser() / "logs"
    log_directory.mkdir(parents=True, exist_ok=True)
    worker_count = args.workers or max(torch.get_num_threads() // args.threads, 1)
    pending = jobs[::-1]
    running: dict[Path, Job] = {}  # by log file
    try:
        while pending or running:
            while pending and len(running) < worker_count:
                job = pending.pop()
                log_path = log_directory / f"{job.run_directory.name}.log"
                with log_path.open("ab") as log_file:
                    job.start_process(log_file)
                running[log_path] = job
                print(f"Started {job.run_directory}", flush=True)
            time.sleep(0.5)
            for log_path, job in list(running.items()):
                if job.process.poll() is not None:
                    del running[log_path]
                    failure = f"Failed, see {log_path}"
                    print(
                        f"Finished {job.run_directory}" if job.is_finished else failure, flush=True
                    )
    except KeyboardInterrupt:
        print("\nSaving the runs. The same command resumes the sweep.")
        raise
    finally:
        for job in running.values():
            job.process.terminate()
        for job in running.values():
            job.process.wait()
    if failure_count := sum(not job.is_finished for job in jobs):
        raise RunError(f"{failure_count} of {len(jobs)} runs failed")


def run_sweep(argv: list[str]) -> None:
    split = argv.index("--") if "--" in argv else len(argv)
    args = tyro.cli(Args, args=argv[:split], description=__doc__, registry=INT_PARSER_REGISTRY)
    validate_fields(args)
    all_jobs = plan_jobs(args, argv[split + 1 :])
    jobs = [job for job in all_jobs if not job.is_finished]
    print(f"{len(all_jobs)} runs, of which {len(all_jobs) - len(jobs)} are finished", flush=True)
    if args.dry_run:
        for job in jobs:
            print(shlex.join(["python", *job.argv]))
    elif jobs:
        (submit_slurm_jobs if args.slurm else run_local_jobs)(jobs, args)


def main() -> None:
    with exit_on_error():
        run_sweep(sys.argv[1:])


if __name__ == "__main__":
    main()
