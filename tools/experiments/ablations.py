"""HashReward's leave-one-out ablations: each sets one group of flags to the paper's values."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from tools.experiments.tables import TableEntry
from tools.scripts import get_bundled_path, import_script

ABLATION_TABLE = "atari-ablations"
ABLATION_SCRIPT = "hashreward_atari"
ABLATION_ROM_IDS = "pong", "boxing"

# The base is the defaults. Every flag that --preset paper changes, except --total-timesteps, is in
# exactly one group. The last entry combines two groups.
ABLATION_GROUPS = {
    "base": "",
    "network": "network",
    "preprocessing": "subtract_background hide_score",
    "head": "action_input",
    "loss-weights": "hash_coef reconstruction_coef pair_coef",
    "autoencoder": "decode_every pretrain_steps",
    "disc-schedule": """disc_learning_rate disc_batch_size disc_updates disc_interval
        buffer_rollouts""",
    "disc-shift": "disc_shift",
    "reward": "reward norm_reward survival_bonus reward_scale",
    "ppo": """learning_rate num_envs num_steps gae_lambda update_epochs num_minibatches clip_coef
        clip_vloss""",
    "sticky-actions": "sticky_actions",
    "code": "code_length code_batch_norm",
    "sticky-actions+code": "sticky_actions code_length code_batch_norm",
}


def get_paper_flags(group: str) -> dict[str, Any]:
    paper_args = import_script(get_bundled_path(ABLATION_SCRIPT)).Args(preset="paper")
    return {name: getattr(paper_args, name) for name in ABLATION_GROUPS[group].split()}


def iterate_ablation_entries() -> Iterator[TableEntry]:
    for group, rom_id in product(ABLATION_GROUPS, ABLATION_ROM_IDS):
        flags = {"env_id": rom_id} | get_paper_flags(group)
        yield TableEntry(group, rom_id, 1, ABLATION_SCRIPT, flags, None)


def identify_ablation_group(flags: dict[str, Any]) -> str:
    """The group that a run has at the paper's values. The empty group, base, matches last."""
    return next(g for g in reversed(ABLATION_GROUPS) if get_paper_flags(g).items() <= flags.items())
