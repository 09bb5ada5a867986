"""Reading and writing checkpoint.pt and config.json, and migrating those of earlier releases."""

import io
import json
import pickle
import re
from pathlib import Path
from typing import Any

from common.errors import RunError
from common.run.files import open_atomic_write

import torch

FORMAT_VERSION = 2
FORMAT_1_KEY_RENAMES = {
    r"^pixels\.": "preprocessor.",
    r"^decoder\.paint\.": "decoder.to_patches.",
    r"^reader\.": "trajectory_encoder.",
    r"\broute\.vectors\.": "action_embedding.embedding.",
    r"\bencoder\.words$": "encoder.token_embeddings",
    r"\bencoder\.ask\.": "encoder.instruction_queries.",
    r"\bencoder\.always_ask\.": "encoder.constant_queries.",
    r"\bencoder\.view\.": "encoder.projection.",
    r"^streak$": "consecutive_passes",
    r"^waited$": "epochs_since_best",
}
DQN_FLAGS = "buffer_size", "batch_size", "n_step", "target_network_frequency", "learning_starts"
ATARI_ADDED_FLAGS = {"action_input": "select", "reconstruction_coef": 1.0}
BABYAI_CHANGES = ("disc_min_reward",), {"reward_scale": 1.0, "min_mean_logit": None}
# By script: the flags removed since format 1, and what its runs did where a flag has been added.
FORMAT_1_FLAG_CHANGES: dict[str, tuple[tuple[str, ...], dict[str, Any]]] = {
    "dqn_expert": (DQN_FLAGS, {}),
    "bc_atari": ((), {"shift": 0}),
    "hashreward_atari": ((), ATARI_ADDED_FLAGS),
    "gail_atari_variants": ((), ATARI_ADDED_FLAGS | {"vail_original": False}),
    "gail_babyai_baseline": BABYAI_CHANGES,
    "gail_babyai_oracle_filter": BABYAI_CHANGES,
    "gail_babyai_fake_cond": BABYAI_CHANGES,
}


def save_checkpoint(path: Path, contents: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # serialize in memory first: torch.save obscures a full disk's error
    torch.save({"format_version": FORMAT_VERSION, **contents}, buffer)
    with open_atomic_write(path) as file:
        file.write(buffer.getbuffer())


def load_checkpoint(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise RunError(f"{path} does not exist")
    try:
        contents: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        version, parts = contents["format_version"], contents["parts"]
    except OSError, RuntimeError, EOFError, LookupError, TypeError, pickle.UnpicklingError:
        raise RunError(f"{path} is corrupt, or is not a cleanail checkpoint") from None
    if version not in (1, FORMAT_VERSION):
        raise RunError(f"{path} has format {version}; expected 1 or 2: upgrade cleanail")
    for pattern, new_key in FORMAT_1_KEY_RENAMES.items() if version == 1 else ():
        for name, state in parts.items():
            parts[name] = {re.sub(pattern, new_key, key): value for key, value in state.items()}
    if version == 1 and "q_network" in parts:
        parts["recent_returns"] = {"returns": []}
    return contents


def load_part(part: Any, name: str, checkpoint: dict[str, Any], run_directory: Path) -> None:
    try:
        part.load_state_dict(checkpoint["parts"][name])
    except (KeyError, ValueError, RuntimeError) as error:
        raise RunError(f"cannot load state_dict {name!r} from {run_directory}: {error}") from None


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Add what a format 1 config leaves implicit, and remove the flags that no longer exist."""
    if "domain" in config:
        return config
    removed, added = FORMAT_1_FLAG_CHANGES.get(config["script"], ((), {}))
    flags = {name: value for name, value in config["args"].items() if name not in removed} | added
    if "eval_env_id" in flags:
        return config | {"domain": "babyai", "args": flags}
    starts = {"noop_max": 0, "fire_reset": flags.pop("fire_reset", True)}
    return config | {"domain": "atari", "args": flags, "env": starts}


def load_config(run_directory: Path) -> dict[str, Any]:
    try:
        config = json.loads((run_directory.expanduser() / "config.json").read_text())
        return migrate_config(
            config | {"script": str(config["script"]), "args": {**config["args"]}}
        )
    except OSError, ValueError, LookupError, TypeError:
        raise RunError(f"{run_directory} is not a run directory with a valid config.json") from None
