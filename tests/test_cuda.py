"""CUDA graphs give the eager result. These tests need a GPU."""

import importlib
import json

from common.device import WARMUP_CALLS, CudaGraphs
from common.run.checkpoint import load_checkpoint

import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
ATARI = {"num_demos": 1, "pretrain_steps": 2, "total_timesteps": 8 * 256, "num_steps": 16}
BABYAI = {"num_demos": 50, "num_envs": 16, "total_timesteps": 8 * 320, "learning_rate": 1e-4}
CASES = {
    "hashreward": ("hashreward_atari", ATARI),
    "hashreward-paper": ("hashreward_atari", ATARI | {"preset": "paper"}),
    "hashreward-bc": ("hashreward_atari", ATARI | {"bc_coef": 0.5}),
    "vail": ("gail_atari_variants", ATARI | {"variant": "vail"}),
    "uh": ("gail_atari_variants", ATARI | {"variant": "uh"}),
    "constant": ("gail_atari_variants", ATARI | {"variant": "constant"}),
    "baseline": ("gail_babyai_baseline", BABYAI),
    "oracle": ("gail_babyai_oracle_filter", BABYAI),
    "fake-cond": ("gail_babyai_fake_cond", BABYAI),
    "fake-cond-film": ("gail_babyai_fake_cond", BABYAI | {"network": "paper"}),
    "expert": ("tools.dqn_expert", {"total_timesteps": 4096, "num_demos": 1, "candidates": 1}),
}


def test_a_replay_uses_new_inputs_and_changed_arguments():
    graphs, python_calls = CudaGraphs(torch.device("cuda"), enabled=True), []

    def scale_tensor(x, factor):
        python_calls.append(factor)
        return {"y": x * factor}

    inputs = [(torch.full((2,), float(i), device="cuda"), 1 + i // 8) for i in range(16)]
    outputs = [graphs.call_function(scale_tensor, *arguments) for arguments in inputs]
    assert [output["y"][0].item() for output in outputs] == [i * (1 + i // 8) for i in range(16)]
    assert python_calls == [1] * (WARMUP_CALLS + 1) + [2] * (WARMUP_CALLS + 1)


@pytest.fixture
def deterministic_kernels(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("deterministic_kernels", "short_episodes")
@pytest.mark.parametrize("case", CASES)
def test_graphs_train_the_same_weights_as_eager_mode(case, tmp_path):
    module_name, flags = CASES[case]
    script, parts = importlib.import_module(module_name), []
    for use_graphs in False, True:
        directory = tmp_path / str(use_graphs)
        script.train(script.Args(**flags, compile=use_graphs, eval_episodes=1, run_dir=directory))
        parts.append(load_checkpoint(directory / "checkpoint.pt")["parts"])
    for name in {"agent", "disc", "q_network"} & parts[0].keys():
        torch.testing.assert_close(parts[1][name], parts[0][name], rtol=0, atol=1e-6)

    for factor, device in enumerate(["cpu", "cuda"], start=2):  # a checkpoint moves between devices
        total = factor * flags["total_timesteps"]
        script.train(script.Args(resume=directory, total_timesteps=total, device=device))
    config = json.loads((directory / "result.json").read_text())["config"]
    devices = [segment["hardware"]["device"] for segment in [*config["earlier_segments"], config]]
    assert devices == [torch.cuda.get_device_name(), "cpu", torch.cuda.get_device_name()]
