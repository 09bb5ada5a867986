import pickle
from importlib.metadata import version

from common import atari_demos, atari_frame_stacks
from common.atari_demos import BUNDLED_DEMO_DIRECTORY, DemoDataset, load_demos
from common.atari_env import AtariEnvs, EnvConfig, collect_random_obs
from common.atari_eval import play
from common.atari_frame_stacks import load_frame_stacks
from common.atari_recording import Recording, replay_recording
from common.errors import DemoError
from common.networks.atari import SCORE_ROWS
from tools.experiments.results import load_paper_scores
from tools.experiments.tables import ROM_IDS

import numpy as np
import pytest
import torch
from ale_py.vector_env import AtariVectorEnv
from conftest import ROOT, get_error_message, load_bundled_recording, truncate_recording
from hypothesis import given, settings
from hypothesis import strategies as st


def get_pairs(demos):
    return demos[torch.arange(len(demos))]


def have_equal_pairs(first, second):
    return all(map(torch.equal, get_pairs(first), get_pairs(second)))


def read_recording(path):
    with np.load(path) as file:
        return Recording.from_arrays(file)


@pytest.mark.parametrize(
    "rom_id", sorted(path.stem for path in BUNDLED_DEMO_DIRECTORY.glob("*.npz"))
)
def test_bundled_episodes_are_distinct_and_replay_to_their_rewards(rom_id):
    recording = load_bundled_recording(rom_id)
    episodes, provenance = recording.episodes, recording.provenance
    assert len({episode.actions.tobytes() for episode in episodes}) == 20
    assert np.mean([e.rewards.sum() for e in episodes]) == pytest.approx(provenance["demo_return"])
    assert "tools.dqn_expert" in provenance["command"] and provenance["timesteps"] >= 400_000
    assert sum(len(e.actions) for e in episodes) * 84 * 84 < 1.6e9  # so it loads in under 2 GB
    assert rom_id in SCORE_ROWS

    num_steps = np.flatnonzero(episodes[0].rewards)[4] + 1  # up to the fifth reward
    prefix = truncate_recording(recording, 2, num_steps)
    frames, _, actions = replay_recording(prefix)  # refuses any step whose reward differs
    assert len(actions) == 2 * num_steps - sum(prefix.noops)
    assert len(frames) == 2 * (num_steps + 3)  # each frame is stored once


@pytest.mark.parametrize("rom_id", ROM_IDS.split())
def test_a_bundled_recording_has_standard_starts_and_80_percent_of_the_papers_score(rom_id):
    episodes = load_bundled_recording(rom_id).episodes
    assert episodes[0].env_config == EnvConfig(rom_id, noop_max=30, fire_reset=False)
    assert 6 <= sum(episode.noop_frames % 2 for episode in episodes) <= 14
    low, high = (load_paper_scores()[rom_id, None, method] for method in ("random", "expert"))
    assert np.mean([e.rewards.sum() for e in episodes]) >= low + 0.8 * (high - low)


def test_the_bundled_recordings_are_small_and_their_emulator_is_pinned():
    assert 0 < sum(path.stat().st_size for path in BUNDLED_DEMO_DIRECTORY.glob("*.npz")) < 2_000_000
    assert (
        f'"ale-py=={load_bundled_recording().ale_version}"' in (ROOT / "pyproject.toml").read_text()
    )


@pytest.mark.usefixtures("short_episodes")
def test_a_replay_has_the_observations_and_actions_of_the_recorded_policy(tmp_path):
    seen_obs = []

    def select_action(obs):
        seen_obs.append(obs[0])
        return torch.randint(6, (1,))

    (episode,) = play("pong", select_action, [5], 0, 0.25)
    assert (episode.actions != episode.executed_actions).any()
    Recording("pong", 0.25, [episode], [5], {}).save(path := tmp_path / "demos.npz")
    demos = load_demos("pong", str(path), None)
    obs, actions = get_pairs(demos)
    assert obs.dtype == torch.uint8 and obs.is_contiguous(memory_format=torch.channels_last)
    assert (
        torch.equal(obs, torch.stack(seen_obs[5:]))
        and actions.tolist() == episode.actions[5:].tolist()
    )
    assert demos.get_env_config(None, 0.1) == EnvConfig("pong", 30, False, 0.1)
    assert demos.get_env_config(4).noop_max == 4


@pytest.mark.usefixtures("short_episodes")
def test_a_replay_does_not_depend_on_the_cpp_random_draw(monkeypatch):
    episodes = play("pong", lambda obs: torch.randint(6, (len(obs),)), [0, 0], 0, 0.25, noop_max=5)
    recording = Recording("pong", 0.25, episodes, [0, 0], {})
    expected_frames = replay_recording(recording)[0]
    reset, noop_counts = AtariVectorEnv.reset, []

    def reset_with_another_draw(self, seed):
        obs, info = reset(self, seed=(seed + 12_345) % 2**31)
        noop_counts.append(info["episode_frame_number"][0])
        return obs, info

    monkeypatch.setattr(AtariVectorEnv, "reset", reset_with_another_draw)
    assert np.array_equal(replay_recording(recording)[0], expected_frames)
    assert len(noop_counts) > 2  # a recorded seed gave another count


def test_a_game_without_demonstrations_names_the_command_that_records_them():
    assert "python -m tools.dqn_expert --env-id zaxxon" in get_error_message(
        load_demos, "zaxxon", None, None
    )


def test_another_game_too_few_episodes_or_no_file_is_refused(short_demos):
    assert "'pong'; expected boxing" in get_error_message(load_demos, "boxing", short_demos, None)
    assert "only 2" in get_error_message(load_demos, "pong", short_demos, 3)
    assert "absent.npz is neither" in get_error_message(load_demos, "pong", "absent.npz", None)


def test_a_failed_replay_names_the_step_and_both_emulator_versions(short_demos, tmp_path):
    recording, path = read_recording(short_demos), str(tmp_path / "demos.npz")
    recording.episodes[1].rewards[40] += 1
    recording.ale_version = "0.0.7"
    recording.save(path)
    message = get_error_message(load_demos, "pong", path, None)
    assert "episode 1 does not replay" in message and "step 40" in message
    assert f"ale-py 0.0.7; ale-py {version('ale-py')} is installed" in message
    recording.episodes[0].executed_actions[3] = 6
    recording.save(path)
    assert "pong has no action 6" in get_error_message(load_demos, "pong", path, None)


def test_corrupt_files_are_refused_by_cause(short_demos, tmp_path, monkeypatch):
    path, arrays = tmp_path / "demos.npz", dict(np.load(short_demos))

    def get_message():
        return get_error_message(load_demos, "pong", str(path), None)

    for contents, cause in [
        (b"", "unknown type"),
        (b"PK\x03\x04", "truncated"),
        (pickle.dumps(arrays), "a pickle"),
    ]:
        path.write_bytes(contents)
        assert (
            cause in get_message()
            and str(path) in get_message()
            and "docs/demonstrations.md" in get_message()
        )
    torch.save({"obs": torch.zeros(1)}, path)
    assert "a PyTorch file" in get_message()
    with path.open("wb") as file:
        np.save(file, arrays["actions"])
    assert "a .npy array" in get_message()
    for change, cause in [
        ({"format_version": 3}, "format 3"),
        ({"actions": arrays["actions"][1:]}, "actions has shape (299,); expected (300,)"),
        ({"noops": [0, 150]}, "noops[1]=150"),
        ({"noop_frames": [31, 1]}, "noop_frames has values"),
        ({"seeds": [2**31, 0]}, "seeds"),
        ({"game": np.array(None)}, "pickle"),
    ]:
        np.savez(path, **arrays | change)
        assert cause in get_message()
    monkeypatch.setattr(atari_demos, "MAX_FILE_BYTES", 100)
    monkeypatch.delattr(np, "load")  # refused before anything is decompressed
    assert "the limit is 100" in get_message()


@pytest.fixture(scope="module")
def tiny_recording(short_demos, tmp_path_factory):
    path = tmp_path_factory.mktemp("tiny") / "clean.npz"
    truncate_recording(read_recording(short_demos), 1, 20).save(path)
    return path, load_demos("pong", str(path), None)


@settings(max_examples=40)
@given(position=st.floats(0, 1, exclude_max=True), mask=st.integers(1, 255), truncate=st.booleans())
def test_a_corrupted_recording_gives_the_clean_pairs_or_a_demo_error(
    tiny_recording, position, mask, truncate
):
    clean_path, expected = tiny_recording
    contents = bytearray(clean_path.read_bytes())
    index = int(position * len(contents))
    contents[index] ^= mask
    (path := clean_path.with_name("corrupt.npz")).write_bytes(
        contents[:index] if truncate else contents
    )
    try:
        actual = load_demos("pong", str(path), None)
    except DemoError as error:
        assert str(path) in str(error)
    else:
        assert have_equal_pairs(actual, expected)


@pytest.fixture(scope="module")
def episode_arrays():
    """Observations (3, 25, 4, 84, 84), with a final one per episode, and actions (3, 24)."""
    envs, actions = (
        AtariEnvs(EnvConfig("pong"), 3, 0),
        np.random.default_rng(0).integers(6, size=(24, 3)),
    )
    obs = [envs.obs]
    for step_actions in torch.from_numpy(actions):
        envs.step(step_actions)
        obs.append(envs.obs)
    return torch.stack(obs, dim=1).numpy(), actions.T


@settings(max_examples=120)
@given(
    dtype=st.sampled_from(["u1", "i2", ">u4", "f4", "f8 0-1", "f2 0-1"]),
    keys=st.sampled_from([("obs", "actions"), ("States", "Acts"), ("OBSERVATIONS", "action")]),
    switches=st.tuples(*[st.booleans()] * 5),
    num_demos=st.sampled_from([None, 1, 2]),
)
def test_every_frame_stack_layout_gives_the_same_pairs(
    episode_arrays, dtype, keys, switches, num_demos
):
    has_final_obs, is_time_major, is_flat, is_channels_last, has_unit_axis = switches
    all_obs, all_actions = episode_arrays
    obs, actions = all_obs if has_final_obs else all_obs[:, :-1], all_actions
    if is_time_major:
        obs, actions = obs.swapaxes(0, 1), actions.T
    if is_flat:
        obs, actions = obs.reshape(-1, 4, 84, 84), actions.ravel()
    if is_channels_last:
        obs = np.moveaxis(obs, -3, -1)
    if has_unit_axis:
        obs, actions = obs[:, None], actions[..., None]
    obs = (obs / 255 if "0-1" in dtype else obs).astype(dtype[:3].strip())
    file = {keys[0]: obs, keys[1]: actions.astype(obs.dtype), "game": "pong"}
    actual_obs, actual_actions = get_pairs(
        DemoDataset(load_frame_stacks(file, "pong", num_demos), None)
    )
    assert np.array_equal(actual_obs, np.concatenate(all_obs[:num_demos, :-1]))
    assert np.array_equal(actual_actions, all_actions[:num_demos].ravel())


def test_a_frame_stack_file_has_standard_starts_and_a_summary(episode_arrays, tmp_path):
    obs, actions = episode_arrays
    np.savez(path := tmp_path / "stacks.npz", obs=obs, actions=actions * 0 + [[0], [3], [3]])
    demos = load_demos("pong", str(path), None)
    assert (
        demos.get_env_config(None) == EnvConfig("pong", noop_max=30)
        and len(demos.frames) == 72 + 3 * 3
    )
    assert (demos.summary["episodes"], demos.summary["pairs"]) == (3, 72)
    assert demos.summary["actions"] == "NOOP=33% FIRE=0% RIGHT=0% LEFT=67%"

    np.savez(
        path,
        obs=obs,
        actions=actions * 0 + [[0], [3], [4]],
        full_action_space=True,
        game=b"ALE/Pong-v5",
    )
    assert load_demos("pong", str(path), None).actions.unique_consecutive().tolist() == [0, 2, 3]


def test_shuffled_stacks_load_whole_but_have_no_episodes(episode_arrays):
    order = np.random.default_rng(0).permutation(72)
    obs, actions = (
        np.concatenate(episode_arrays[0][:, :-1])[order],
        episode_arrays[1].ravel()[order],
    )
    file = {"obs": obs, "actions": actions, "game": "pong"}
    assert np.array_equal(
        get_pairs(DemoDataset(load_frame_stacks(file, "pong", None), None))[0], obs
    )
    with pytest.raises(ValueError, match="do not overlap"):
        load_frame_stacks(file, "pong", 2)


def test_invalid_frame_stacks_are_refused_by_cause(
    episode_arrays, random_obs, tmp_path, monkeypatch
):
    monkeypatch.setattr(atari_frame_stacks, "collect_random_obs", lambda *_, **__: random_obs)
    obs, actions = np.concatenate(episode_arrays[0][:, :-1]), episode_arrays[1].ravel()
    boxing_obs = collect_random_obs(EnvConfig("boxing"), 5, num_steps=18)
    for arrays, cause in [
        ({"obs": obs[:, ::-1], "actions": actions}, "newest frame first"),
        ({"obs": obs * 0, "actions": actions, "game": "pong"}, "all black"),
        ({"x": obs, "y": actions}, "['x', 'y']; expected one named obs"),
        ({"obs": obs, "states": obs, "actions": actions}, "expected one named obs"),
        ({"obs": obs, "actions": actions[:-7]}, "actions (65,)"),
        (
            {"obs": obs.reshape(3, 24, 4, 84, 84), "actions": actions.reshape(24, 3)},
            "actions (24, 3)",
        ),
        ({"obs": obs / 127.5 - 1, "actions": actions}, "expected 0 to 255"),
        ({"obs": obs / 64, "actions": actions, "game": "pong"}, "fractional"),
        ({"obs": obs[:, :3], "actions": actions}, "expected (N, 4, 84, 84)"),
        ({"obs": obs, "actions": actions + 6}, "expected 0 to 5"),
        ({"obs": obs, "actions": actions + 0.5}, "actions has"),
        ({"obs": obs, "actions": actions * 0 + 2, "full_action_space": True}, "the action UP"),
        ({"obs": boxing_obs, "actions": actions}, "no frame resembles pong"),
        ({"obs": obs, "actions": actions, "game": "BreakoutNoFrameskip-v4"}, "expected pong"),
    ]:
        np.savez(path := tmp_path / "stacks.npz", **arrays)
        assert cause in get_error_message(load_demos, "pong", str(path), None)
