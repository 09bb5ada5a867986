"""Writing metrics to TensorBoard and, with --track, to Weights & Biases."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter


def average_metrics(batches: Iterable[Mapping[str, Tensor | float]]) -> dict[str, float]:
    """Each metric's mean over the batches that have it, with one device read per metric."""
    columns = defaultdict(list)
    for batch in batches:
        for name, value in batch.items():
            columns[name].append(value)
    with torch.no_grad():
        return {name: float(sum(values)) / len(values) for name, values in columns.items()}


class Logger:
    def __init__(self, run_directory: Path, config: dict[str, Any], start_step: int) -> None:
        # TensorBoard orders event files by name, which starts with the second of their creation.
        if any(run_directory.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(1 - time.time() % 1)
        # Events logged after the checkpoint are purged, so that a resumed curve does not branch.
        self.writer = SummaryWriter(str(run_directory), purge_step=start_step + 1, flush_secs=10)
        self.wandb_run = None
        if config["args"]["track"]:
            import wandb

            self.wandb_run = wandb.init(
                project=config["args"]["wandb_project_name"],
                entity=config["args"]["wandb_entity"],
                id=config["run_id"],
                resume="allow",
                reinit="create_new",
                name=run_directory.name,
                dir=run_directory,
            )
            self.wandb_run.config.update(config["args"], allow_val_change=True)
            self.wandb_run.define_metric("*", step_metric="global_step")

    def write_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        for name, value in scalars.items():
            self.writer.add_scalar(name, value, step)
        if self.wandb_run:
            self.wandb_run.log({**scalars, "global_step": step})

    def write_reconstructions(self, states: Tensor, reconstructions: Tensor, step: int) -> None:
        """Draw the newest frame of each state (B, 4, 84, 84) above its reconstruction."""
        columns = torch.cat([states[:, -1], reconstructions[:, -1]], dim=1)
        low, high = states[:, -1].aminmax()
        image = ((torch.hstack(list(columns)) - low) / (high - low + 1e-8)).clamp(0, 1)
        self.writer.add_image("reconstructions", image, step, dataformats="HW")

    def close(self, exit_code: int = 0) -> None:
        if self.wandb_run:
            self.wandb_run.finish(exit_code)
        self.writer.close()
