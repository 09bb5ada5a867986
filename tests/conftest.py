import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from common import atari_eval
from common.atari_demos import BUNDLED_DEMO_DIRECTORY
from common.atari_env import AtariEnvs, EnvConfig, collect_random_obs
from common.atari_recording import Recording
from common.errors import CleanailError

import numpy as np
import pytest
import torch
from hypothesis import settings

ROOT = Path(__file__).parent.parent
CPU = torch.device("cpu")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

# One thread keeps every environment in this process, where a test's patches apply.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keep the tests' demonstrations out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def skipped_run_plots(monkeypatch):
    """Only a run in a subprocess draws curves.png, which takes longer than a short run trains."""
    monkeypatch.setattr("common.run.directory.plot_curves", lambda *_: None)


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def load_bundled_recording(rom_id="pong"):
    with np.load(BUNDLED_DEMO_DIRECTORY / f"{rom_id}.npz") as file:
        return Recording.from_arrays(file)


def truncate_recording(recording, num_episodes, num_steps):
    names = "actions", "executed_actions", "rewards"
    episodes = [
        episode._replace(**{name: getattr(episode, name)[:num_steps].copy() for name in names})
        for episode in recording.episodes
    ]
    return replace(recording, episodes=episodes).take_episodes(num_episodes)


@pytest.fixture(scope="session")
def short_demos(tmp_path_factory):
    """A recording of two 150-step Pong episodes, whose action depends on the frame."""
    path = tmp_path_factory.mktemp("demos") / "short.npz"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(atari_eval, "AtariEnvs", partial(AtariEnvs, max_steps=160))
        episodes = atari_eval.play("pong", move_paddle_to_center, [0, 0], 0, 0.3)
    truncate_recording(Recording("pong", 0.3, episodes, [0, 0], {}), 2, 150).save(path)
    return str(path)


def move_paddle_to_center(obs):
    paddle_row = obs[:, -1, 14:77, 74].argmax(1)
    return torch.where(paddle_row > 30, 2, 3)


@pytest.fixture
def short_episodes(monkeypatch):
    monkeypatch.setattr(atari_eval, "AtariEnvs", partial(AtariEnvs, max_steps=40))


@pytest.fixture(scope="session")
def random_obs():
    return collect_random_obs(EnvConfig("pong"), 0, num_steps=16)


@pytest.fixture
def cached_random_obs(random_obs, monkeypatch):
    """Spare a short run the seconds that it takes to collect random observations."""
    for module in "hashreward_atari", "gail_atari_variants", "tools.bc_atari", "tools.dqn_expert":
        monkeypatch.setattr(f"{module}.collect_random_obs", lambda *_: random_obs)


def run_python(*argv, check=True, cwd=ROOT):
    """Run `python ARGV...` as a user would."""
    command = [sys.executable, *map(str, argv)]
    process = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert not check or process.returncode == 0, process.stderr[-2000:]
    return process


def read_checkpoint(run_directory):
    return torch.load(Path(run_directory) / "checkpoint.pt", weights_only=True)


def read_json(path):
    return json.loads(Path(path).read_text())


def have_equal_weights(first_directory, second_directory):
    """Whether two runs ended with bit-identical networks."""
    first, second = (read_checkpoint(path)["parts"] for path in (first_directory, second_directory))
    names = first.keys() & {"agent", "disc", "q_network"}
    assert names
    return all(torch.equal(first[n][key], second[n][key]) for n in names for key in first[n])


def get_error_message(function, *args, **kwargs):
    """The message of the cleanail exception that `function` raises."""
    with pytest.raises(CleanailError) as error:
        function(*args, **kwargs)
    return str(error.value)


def record_calls(monkeypatch, module, name):
    """Returns the list to which each call's arguments are appended."""
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or function(*args))
    return calls


def list_code_blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, flags=re.DOTALL)
