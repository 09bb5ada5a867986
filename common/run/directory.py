"""One run: its directory, iteration counters, checkpoints, resumption and result."""

import itertools
import math
import re
import shlex
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from common.cli import RunArgs, get_script_path
from common.device import resolve_device
from common.errors import ConfigError, RunError, SignalInterrupt, WorkerError
from common.run.checkpoint import load_checkpoint, load_config, load_part, save_checkpoint
from common.run.curves import plot_curves, read_curves
from common.run.files import write_json
from common.run.logger import Logger, average_metrics
from common.run.metadata import collect_run_metadata

import torch
from filelock import FileLock, Timeout
from tqdm import tqdm

Metrics = dict[str, torch.Tensor | float]

CHECKPOINT_INTERVAL_SECONDS = 60
PROGRESS_BAR_METRICS = {"charts/episodic_return": "return", "charts/success_rate": "success"}


def format_directory_name(*parts: object) -> str:
    return re.sub(r"[^\w.=-]", "-", "__".join(map(str, parts)))


def create_unique_directory(prefix: Path) -> Path:
    for index in itertools.count(1):
        directory = prefix if index == 1 else Path(f"{prefix}-{index}")
        with suppress(FileExistsError):
            directory.mkdir(parents=True)
            break
    return directory


class Run:
    """A context manager that seeds PyTorch and locks the run directory.

    `inputs` are summaries, such as `demos` and `env`, that are printed and added to config.json.
    """

    def __init__(self, args: RunArgs, name: str = "", **inputs: Mapping[str, Any]) -> None:
        args.validate_flags()
        if args.track and not find_spec("wandb"):
            raise ConfigError("--track needs: pip install wandb")
        self.args, self.name, self.device = args, args.exp_name or name, resolve_device(args.device)
        flags = {k: v for k, v in asdict(args).items() if k not in ("run_dir", "resume")}
        if flags.get("demos"):  # so that the run resumes from any working directory
            flags["demos"] = inputs["demos"]["source"]
        script_path = get_script_path(type(args))
        self.config: dict[str, Any] = {"script": script_path.stem, "domain": args.DOMAIN}
        self.config |= {"run_id": uuid.uuid4().hex[:12], "args": flags, **inputs}
        self._metadata = collect_run_metadata(script_path, self.device)
        self.global_step = self.pretrain_step_count = self.iteration = self._completed_step = 0
        self._start_time, self._is_restored, self._is_extended = time.monotonic(), False, False
        self._parts: dict[str, Any] = {}
        self._checkpoint: dict[str, Any] = {}
        self._latest_metrics: dict[str, float] = {}
        for key, summary in inputs.items():
            print(f"{key}: " + ", ".join(f"{k} {v}" for k, v in summary.items() if v is not None))
        torch.manual_seed(args.seed % 2**64)

    def __enter__(self) -> Self:
        args = self.args
        parts = args.env_id, self.name, args.seed, time.strftime("%Y%m%d-%H%M%S")
        default_path = Path("runs", format_directory_name(*parts))
        with ExitStack() as stack:
            try:
                path = args.resume or args.run_dir or create_unique_directory(default_path)
                self.directory = Path(path).expanduser()
                self.directory.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self.directory / ".lock", blocking=False))
            except Timeout:
                raise RunError(f"another process is running in {self.directory}") from None
            except OSError as error:
                raise RunError(f"cannot write to {error.filename}: {error.strerror}") from None
            if args.resume:
                self._load_saved_run()
            elif any(file.name != ".lock" for file in self.directory.iterdir()):
                raise RunError(f"{self.directory} is in use: choose another --run-dir, or --resume")
            self.exit_stack = stack.pop_all()
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        with self.exit_stack:
            if error_type is WorkerError and "logger" in vars(self):  # raised before any update
                self.global_step = self._completed_step
                self.save_checkpoint()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start_time

    def _load_saved_run(self) -> None:
        saved, total = load_config(self.directory), self.args.total_timesteps
        # A run that was killed before its first checkpoint starts again.
        if any((self.directory / name).exists() for name in ("checkpoint.pt", "result.json")):
            self._checkpoint = load_checkpoint(self.directory / "checkpoint.pt")
            self.global_step = self._completed_step = self._checkpoint["step"]
            self.pretrain_step_count = self._checkpoint["pretrained"]
            self._start_time -= self._checkpoint["seconds"]
        for partial_file in self.directory.glob("checkpoint.pt.*.partial"):
            partial_file.unlink()
        self._is_extended = total != saved["args"]["total_timesteps"]
        if self._is_extended and total < self.global_step:
            raise ConfigError(f"--total-timesteps is {total}; expected at least {self.global_step}")
        if "demos" in saved and saved["demos"]["hash"] != self.config["demos"]["hash"]:
            hashes = f"{self.config['demos']['hash']}; expected {saved['demos']['hash']}"
            raise ConfigError(
                f"--resume needs the run's own demonstrations: their hash is {hashes}"
            )
        segments = saved.get("earlier_segments", [])
        segment = {key: saved.get(key) for key in self._metadata}
        if segment != self._metadata:  # other code or hardware trained up to this step
            segments.append(segment | {"end_step": self.global_step})
        self.config |= {"run_id": saved.get("run_id", self.config["run_id"])}
        self.config |= {"earlier_segments": segments}

    @cached_property
    def logger(self) -> Logger:
        """Opening it is the first write to the directory, so that a refused run changes nothing."""
        if self._checkpoint and not self._is_restored:
            raise RunError("call run.restore_checkpoint() before training a resumed run")
        if (result_path := self.directory / "result.json").exists():
            result_path.replace(self.directory / f"result-{self.global_step}.json")
        self.config |= self._metadata
        write_json(self.directory / "config.json", self.config)
        logger = Logger(self.directory, self.config, self.global_step)
        self.exit_stack.push(lambda error_type, *_: logger.close(int(error_type is not None)))
        command = shlex.join(["tensorboard", "--logdir", str(self.directory)])
        print(f"Running on {self.device}. Monitor with: {command}", flush=True)
        return logger

    def keep(self, **parts: Any) -> None:
        """Add objects with a `state_dict`, such as networks and optimizers, to each checkpoint."""
        if self._is_restored:
            raise RunError(f"pass {', '.join(parts)} to run.keep before run.restore_checkpoint()")
        self._parts |= parts

    def restore_checkpoint(self) -> None:
        """On --resume, load the state of the kept objects and of PyTorch's random generators."""
        self._is_restored = True
        if self._checkpoint:
            for name, part in self._parts.items():
                load_part(part, name, self._checkpoint, self.directory)
            torch.set_rng_state(self._checkpoint["rng"])
            if self.device.type == "cuda" and self._checkpoint["cuda_rng"] is not None:
                torch.cuda.set_rng_state(self._checkpoint["cuda_rng"], self.device)

    def save_checkpoint(self) -> None:
        for name, part in self._parts.items():
            if isinstance(part, torch.nn.Module):
                weight_sum = sum(weight.detach().sum() for weight in part.parameters())
                self._check_finite({f"a weight of {name}": float(weight_sum)})
        self.logger.writer.flush()
        is_cuda = self.device.type == "cuda"
        contents = {
            "step": self.global_step,
            "pretrained": self.pretrain_step_count,
            "seconds": self.seconds,
            "parts": {name: part.state_dict() for name, part in self._parts.items()},
            "rng": torch.get_rng_state(),
            "cuda_rng": torch.cuda.get_rng_state(self.device) if is_cuda else None,
        }
        save_checkpoint(self.directory / "checkpoint.pt", contents)

    def _iterate_with_checkpoints(self, should_continue: Callable[[], bool]) -> Iterator[None]:
        """A first SIGINT or SIGTERM saves after this iteration. A second SIGINT stops at once."""
        received_signals: list[int] = []

        def handle_signal(signal_number: int, _frame: object) -> None:
            if signal_number == signal.SIGINT and signal.SIGINT in received_signals:
                raise SignalInterrupt(signal_number)
            received_signals.append(signal_number)

        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():  # only it gets signals
                for number in signal.SIGINT, signal.SIGTERM:
                    stack.callback(signal.signal, number, signal.signal(number, handle_signal))
            last_save_time = -math.inf
            while should_continue() and not received_signals:
                if self.seconds - last_save_time > CHECKPOINT_INTERVAL_SECONDS:
                    self.save_checkpoint()
                    last_save_time = self.seconds
                yield
            self.save_checkpoint()
        if received_signals:
            flags = shlex.join(["--resume", str(self.directory)])
            print(f"\nSaved at step {self.global_step}. Continue with: {flags}")
            raise SignalInterrupt(received_signals[0])

    def iterate_pretraining(self, num_updates: int) -> Iterator[None]:
        """Count the updates that precede the first environment step."""
        if self.pretrain_step_count < num_updates:
            updates = self._iterate_with_checkpoints(lambda: self.pretrain_step_count < num_updates)
            for _ in tqdm(updates, "Pretraining", num_updates, initial=self.pretrain_step_count):
                yield
                self.pretrain_step_count += 1

    def iterate_training(
        self, batch_size: int, should_stop: Callable[[], bool] = lambda: False
    ) -> Iterator[float]:
        """Count to --total-timesteps or `should_stop()`. Yields the fraction of steps remaining."""
        total = self.args.total_timesteps
        if self._is_extended and should_stop():
            raise ConfigError(
                f"--total-timesteps has no effect: the run met its stopping rule at step "
                f"{self.global_step}. Also raise --stop-after, --patience or --target-return"
            )
        self.logger.writer.flush()
        iterations = self._iterate_with_checkpoints(
            lambda: self.global_step < total and not should_stop()
        )
        with tqdm(
            None, "Training", total, initial=self.global_step, unit="step", unit_scale=True
        ) as bar:
            for _ in iterations:
                self.iteration = self.global_step // batch_size
                self.global_step += batch_size
                self._phase_start_time = time.monotonic()
                yield 1 - self._completed_step / total
                self._completed_step = self.global_step
                bar.set_postfix(self._latest_metrics, refresh=False)
                bar.update(min(self.global_step, total) - bar.n)

    def log_phase_time(self, phase: str) -> None:
        """Log the seconds since the previous call, or since the start of the iteration."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        start_time, self._phase_start_time = self._phase_start_time, time.monotonic()
        seconds = self._phase_start_time - start_time
        self.logger.write_scalars({f"seconds/{phase}": seconds}, self.global_step)

    def log(self, *batches: Mapping[str, torch.Tensor | float]) -> None:
        """Log each metric's mean over the batches that have it."""
        scalars = average_metrics(batches) | {"charts/SPS": self.global_step / self.seconds}
        self._check_finite(scalars)
        self.logger.write_scalars(scalars, self.global_step)
        for name in PROGRESS_BAR_METRICS.keys() & scalars.keys():
            self._latest_metrics[PROGRESS_BAR_METRICS[name]] = scalars[name]

    def _check_finite(self, scalars: Mapping[str, float]) -> None:
        for name, value in scalars.items():
            if not math.isfinite(value):
                message = f"{name} is {value} at step {self.global_step}"
                raise RunError(f"{message}; the last finite checkpoint is kept")

    def write_results(self, result: Mapping[str, Any]) -> None:
        """Write result.json and curves.png."""
        self.logger.writer.flush()
        if curves := read_curves(self.directory):
            title = f"{self.name} on {self.args.env_id}, seed {self.args.seed}"
            expert_return = self.config.get("demos", {}).get("mean_return")
            plot_curves(self.directory / "curves.png", curves, title, expert_return)
        result = {"timesteps": self.global_step, "seconds": round(self.seconds, 1), **result}
        print(", ".join(f"{k} {v:.7g}" for k, v in result.items() if isinstance(v, int | float)))
        write_json(
            self.directory / "result.json", result | {"config": self.config, "curves": curves}
        )
        print(f"The run's files are in {self.directory}")
