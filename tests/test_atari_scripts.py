import math
from dataclasses import replace
from functools import partial

import gail_atari_variants as variants
import hashreward_atari as hashreward
from common import atari_env
from common.atari_buffer import RolloutRingBuffer
from common.atari_demos import load_demos
from common.atari_env import AtariEnvs
from tools import bc_atari

import pytest
import torch
from conftest import CPU, have_equal_weights, read_checkpoint, read_json, record_calls, run_python
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

SCRIPTS = [hashreward, variants]
DISC_VARIANTS = [name for name in variants.VARIANTS if name != "constant"]
TINY = {
    "total_timesteps": 4 * 64,
    "num_envs": 2,
    "num_steps": 32,
    "num_minibatches": 2,
    "update_epochs": 1,
    "pretrain_steps": 2,
    "disc_batch_size": 16,
    "disc_updates": 2,
    "code_length": 16,
    "eval_episodes": 1,
    "device": "cpu",
}


@pytest.fixture(scope="module")
def demos(short_demos):
    return load_demos("pong", short_demos, None)


@pytest.fixture
def train_briefly(demos, cached_random_obs, tmp_path, monkeypatch):
    """Trains HashReward or a variant, without the evaluation, and returns the run directory."""

    def train(name, **flags):
        run_directory = tmp_path / str(len(list(tmp_path.iterdir())))
        script, args = make_args(name, run_dir=run_directory, **flags)
        monkeypatch.setattr(script, "load_demos", lambda *_: demos)
        monkeypatch.setattr(script, "evaluate_policy", lambda *_: {})
        script.train(args)
        return run_directory

    return train


def make_args(name, **flags):
    if name == "hashreward":
        return hashreward, hashreward.Args(**TINY | flags)
    return variants, variants.Args(**TINY | flags, variant=name)


def make_disc_case(name, **flags):
    """A script, its flags, a new discriminator, and a batch whose halves differ."""
    script, args = make_args(name, **flags)
    obs = torch.randint(100, (16, 4, 84, 84), dtype=torch.uint8)
    obs[:8, :, :40] += 100
    return script, args, script.make_discriminator(args, 6), obs, torch.randint(6, (16,))


def get_modules_with_grad(disc, loss):
    """The parts of `disc` that get a gradient from `loss`."""
    disc.zero_grad()
    loss.backward(retain_graph=True)
    return {
        n.split(".")[0] for n, p in disc.named_parameters() if p.grad is not None and p.grad.any()
    }


@pytest.mark.parametrize("script", SCRIPTS)
def test_terms_1_to_4_match_hand_computed_values(script):
    states = torch.tensor([[1.0, 2.0], [0.0, 0.0]]).view(2, 2, 1, 1)
    code = torch.tensor([[0.5, -1.0], [-3.0, 0.0]])

    def decode(code):
        return code.view(-1, 2, 1, 1)

    reconstruction, quantization = script.compute_autoencoder_losses(decode, states, code, 1)
    assert reconstruction == (0.5**2 + 3**2) + 3**2  # the one pair's s_i, plus its s_j
    assert quantization == 0.5**2 + (2**2 + 1**2)
    assert script.compute_autoencoder_losses(decode, states, code, 2) == (2 * 9.25, quantization)


@pytest.mark.parametrize("script", SCRIPTS)
def test_terms_5_and_6_match_hand_computed_values(script):
    code = torch.tensor([[1.0, 1.0], [1.0, 0.0], [1.0, -1.5], [0.0, 0.0]])
    is_expert = torch.tensor([True, True, False, False])
    # Pairs (0, 1) and (2, 3) share a label, at squared distances 1 and 3.25. Pairs (1, 2) and
    # (3, 0) do not, at 2.25 and 2, inside the margin 2l = 4.
    similar_loss, dissimilar_loss = script.compute_contrastive_losses(
        code, is_expert, torch.tensor([1, 2, 3, 0])
    )
    assert (similar_loss, dissimilar_loss) == ((1 + 3.25) / 2 / 4, (1.75 + 2) / 2 / 4)
    # Pair (0, 2), at 6.25, is past the margin. Pair (1, 3) is at 1.
    assert script.compute_contrastive_losses(code, is_expert, torch.tensor([2, 3, 0, 1])) == (
        0,
        2 * 3 / 2 / 4,
    )


def test_equation_6_weighs_its_terms_and_labels_the_expert_1():
    weights = {"hash_coef": 0.5, "quantization_coef": 30.0, "pair_coef": 70.0}
    weights |= {"reconstruction_coef": 3.0}
    _, args, disc, obs, actions = make_disc_case("hashreward", disc_shift=0, **weights)
    loss, metrics = hashreward.compute_discriminator_loss(disc, obs, actions, args)
    d = disc(obs, actions).sigmoid()
    torch.testing.assert_close(
        metrics["losses/discriminator"], -d[:8].log().mean() - (1 - d[8:]).log().mean()
    )
    unlabelled = 3 * metrics["losses/reconstruction"] + 30 * metrics["losses/quantization"]
    pairs = metrics["losses/pair_pull"] + metrics["losses/pair_push"]
    torch.testing.assert_close(
        loss, 0.5 * (unlabelled + 70 * pairs) + metrics["losses/discriminator"]
    )
    torch.testing.assert_close(
        hashreward.compute_pretraining_loss(disc, obs, args), 0.5 * unlabelled
    )


@given(st.lists(st.floats(-9, 9, width=32, allow_subnormal=False), min_size=1))
def test_the_code_is_exactly_binary_and_its_gradient_passes_straight_through(values):
    code = torch.tensor([0.0, *values], requires_grad=True)
    bits = hashreward.binarize_code(code)
    assert bits.tolist() == [1, *(1 if value >= 0 else -1 for value in values)]
    assert torch.equal(torch.autograd.grad(bits, code, code.detach())[0], code)


HEAD, BOTH = {"head"}, {"head", "encoder"}
AE, ALL = {"reconstruction"}, {"reconstruction", "quantization", "pair_pull", "pair_push"}


@pytest.mark.parametrize(
    ("name", "terms", "trained_by_l_d", "trained", "binary"),
    [
        ("hashreward", ALL, BOTH, BOTH | {"decoder"}, True),
        ("gail", set(), BOTH, BOTH, False),
        ("ae", set(), HEAD, HEAD, False),
        ("ae-up", AE, HEAD, BOTH | {"decoder"}, False),
        ("uh", set(), HEAD, HEAD, True),
        ("uh-up", AE | {"quantization"}, HEAD, BOTH | {"decoder"}, True),
        ("sup-ae", ALL - {"quantization"}, BOTH, BOTH | {"decoder"}, False),
        ("vail", {"kl"}, BOTH | {"gaussian"}, BOTH | {"gaussian", "beta"}, False),
    ],
)
def test_each_methods_losses_and_gradient_paths(name, terms, trained_by_l_d, trained, binary):
    script, args, disc, obs, actions = make_disc_case(name)
    before = {key: value.clone() for key, value in disc.state_dict().items()}
    _, metrics = script.compute_discriminator_loss(disc.train(), obs, actions, args)
    assert {key[7:] for key in metrics if key.startswith("losses/")} == terms | {"discriminator"}
    assert get_modules_with_grad(disc, metrics["losses/discriminator"]) == trained_by_l_d
    assert all(
        value.equal(before[key]) or "running" in key or "tracked" in key
        for key, value in disc.state_dict().items()
    )
    script.step_discriminator(disc, torch.optim.Adam(disc.parameters()), obs, actions, args)
    changed = [key for key, value in disc.state_dict().items() if not value.equal(before[key])]
    assert {key.split(".")[0] for key in changed} == trained  # batch-norm statistics included

    code = torch.randn(16, 16)
    assert (
        disc.eval().classify_code(code, actions).equal(disc.classify_code(2 * code, actions))
        == binary
    )


@pytest.mark.parametrize("name", ["ae", "ae-up", "uh", "uh-up", "sup-ae"])
def test_pretraining_quantizes_only_the_binary_variants(name):
    _, args, disc, obs, _ = make_disc_case(name, reconstruction_coef=3.0)
    states = disc.preprocessor(obs)
    terms = variants.compute_autoencoder_losses(disc.decoder, states, disc.encoder(states), 8)
    expected = args.hash_coef * (3 * terms[0] + ("uh" in name) * 0.01 * terms[1])
    assert variants.compute_pretraining_loss(disc, obs, args) == expected
    assert get_modules_with_grad(disc, expected) == {"encoder", "decoder"}


def test_the_variants_with_all_terms_equal_hashreward(train_briefly, monkeypatch):
    everything = variants.Variant(reconstruction=True, binary_code=True, contrastive=True)
    monkeypatch.setitem(variants.VARIANTS, "gail", everything)
    assert have_equal_weights(train_briefly("hashreward"), train_briefly("gail"))


def test_vails_kl_and_beta_step_match_hand_computed_values():
    mean, std = torch.tensor([[1.0, 0.0], [0.0, 0.0]]), torch.tensor([[1.0, 2.0], [1.0, 1.0]])
    expected = (0.5 + (4 - 1) / 2 - math.log(2) + 0) / 2
    assert variants.compute_kl_to_prior(mean, std.log()).item() == pytest.approx(expected)
    _, args, disc, obs, actions = make_disc_case("vail")
    assert disc.beta == 0 and variants.compute_next_beta(disc.beta, torch.tensor(0.4), args) == 0
    disc.beta = torch.tensor(0.002)
    loss, metrics = variants.compute_discriminator_loss(disc, obs, actions, args)
    excess = metrics["losses/kl"].item() - 0.5
    assert loss.item() == pytest.approx(metrics["losses/discriminator"].item() + 0.002 * excess)
    assert disc.beta == 0.002  # the loss changes no buffer
    optimizer = torch.optim.Adam(disc.parameters())
    kl = variants.step_discriminator(disc, optimizer, obs, actions, args)["losses/kl"].item()
    assert disc.beta.item() == pytest.approx(0.002 + 1e-5 * (kl - 0.5))


@pytest.mark.parametrize("name", ["hashreward", *DISC_VARIANTS])
def test_only_vail_samples_and_sees_no_action(name):
    _, _, disc, obs, actions = make_disc_case(name)
    assert disc(obs, actions).equal(disc(obs, actions)) == (name != "vail")
    disc.eval()
    assert disc(obs, actions).equal(disc(obs, (actions + 1) % 6)) == (name == "vail")


@pytest.mark.parametrize("name", ["hashreward", *DISC_VARIANTS])
def test_the_reward_rises_with_p_expert_and_training_favors_the_expert(name):
    script, args, disc, obs, actions = make_disc_case(name)
    optimizer = torch.optim.Adam(disc.parameters(), 1e-3)
    for _ in range(30):
        script.step_discriminator(disc.train(), optimizer, obs, actions, args)
    p_expert = disc.eval()(obs, actions).sigmoid()
    for form in "logit", "probability":
        rewards = script.compute_reward(disc, obs, actions, replace(args, reward=form))
        assert rewards[:8].mean() > rewards[8:].mean()
        assert (rewards[p_expert.argsort()].diff() >= -1e-6).all()
    assert rewards.equal(p_expert)


def test_the_constant_reward_is_not_standardized(train_briefly, monkeypatch):
    calls = record_calls(monkeypatch, variants, "compute_gae")
    assert "disc" not in read_checkpoint(train_briefly("constant"))["parts"]
    assert all(rewards.eq(0.03 * (1 + 3)).all() for rewards, *_ in calls) and len(calls) == 4


@pytest.mark.parametrize("name", ["hashreward", "gail"])
def test_rewards_are_standardized_then_offset_then_scaled(name, train_briefly, monkeypatch):
    calls = record_calls(monkeypatch, make_args(name)[0], "compute_gae")
    train_briefly(name, survival_bonus=5.0, reward_scale=0.5)
    moments = [(rewards.mean().item(), rewards.std(correction=0).item()) for rewards, *_ in calls]
    assert moments == 4 * [pytest.approx((2.5, 0.5), abs=1e-3)]


@pytest.mark.parametrize("name", ["hashreward", "constant"])
@pytest.mark.parametrize("episodic_life", [True, False])
def test_a_lost_life_ends_the_return_with_no_bootstrap(
    name, episodic_life, train_briefly, monkeypatch
):
    class LifeLossEnvs(AtariEnvs):
        def step(self, actions):
            return super().step(actions)._replace(lost_life=actions.numpy() == 2)

    script = make_args(name)[0]
    monkeypatch.setattr(script, "AtariEnvs", LifeLossEnvs)
    calls = record_calls(monkeypatch, script, "update_policy")
    train_briefly(name, episodic_life=episodic_life, total_timesteps=64)
    rollout = calls[0][2]
    lost_life = rollout.actions == 2
    assert lost_life.any() and rollout.dones.flatten().equal(lost_life & episodic_life)
    assert not rollout.final_values.any()


@pytest.mark.parametrize("name", ["hashreward", "gail"])
def test_the_discriminator_trains_on_shifted_frames_and_rewards_unshifted_ones(name):
    def is_random(function, disc_shift):
        return not function(disc, obs, actions, replace(args, disc_shift=disc_shift)).equal(
            function(disc, obs, actions, replace(args, disc_shift=disc_shift))
        )

    def compute_l_d(*inputs):
        return script.compute_discriminator_loss(*inputs)[1]["losses/discriminator"]

    script, args, disc, obs, actions = make_disc_case(name)
    assert (
        is_random(compute_l_d, 2)
        and not is_random(compute_l_d, 0)
        and not is_random(script.compute_reward, 2)
    )


@pytest.mark.parametrize("name", ["hashreward", "gail"])
def test_no_reset_step_reaches_ppo_or_the_discriminator(name, train_briefly, monkeypatch):
    """Every stored action was taken on the stored observation, across episode boundaries too."""
    script, transitions = make_args(name)[0], []

    class RecordingEnvs(AtariEnvs):
        def step(self, actions):
            obs, step = self.obs, super().step(actions)
            transitions.append((obs, actions.clone(), torch.from_numpy(step.truncated), self.obs))
            return step

    monkeypatch.setattr(script, "AtariEnvs", partial(RecordingEnvs, max_steps=50))
    reward_calls, gae_calls = (
        record_calls(monkeypatch, script, "compute_reward"),
        record_calls(monkeypatch, script, "compute_gae"),
    )
    train_briefly(name)
    obs, actions, truncated, next_obs = map(torch.cat, zip(*transitions, strict=True))
    rollouts = [call for call in reward_calls if len(call[1]) == 64]
    assert torch.cat([call[1] for call in rollouts]).equal(obs)
    assert torch.cat([call[2] for call in rollouts]).equal(actions)
    assert (
        torch.cat([call[2] for call in gae_calls]).flatten().equal(truncated)
        and truncated.sum() >= 4
    )
    assert (
        torch.cat([call[3] for call in gae_calls]).flatten().ne(0).equal(truncated)
    )  # bootstrapped
    # A step either advances the stack by one frame, or starts the next episode.
    assert next_obs[~truncated, :3].equal(obs[~truncated, 1:]) and not next_obs[truncated, :3].any()


def test_the_ring_buffer_samples_only_filled_rollouts_and_overwrites_the_oldest():
    buffer = RolloutRingBuffer(3, 2, 2, CPU)
    for index in range(1, 6):
        for part in buffer.get_next_slot():
            part.fill_(index)
        ((obs, actions),) = buffer.iterate_batches(1, 100)
        assert set(actions.tolist()) == set(range(max(index - 2, 1), index + 1))
        assert obs.eq(actions[:, None, None, None]).all()


@pytest.mark.parametrize("name", ["hashreward", *variants.VARIANTS])
def test_the_true_reward_changes_no_weight_and_the_seed_does(name, train_briefly, monkeypatch):
    before = train_briefly(name)
    step, altered_rewards = atari_env.AtariVectorEnv.step, []

    def step_with_altered_reward(self, actions):
        obs, reward, *rest = step(self, actions)
        altered_rewards.extend(7 - 3 * reward + actions)
        return obs, 7 - 3 * reward + actions, *rest

    monkeypatch.setattr(atari_env.AtariVectorEnv, "step", step_with_altered_reward)
    after = train_briefly(name)
    assert have_equal_weights(before, after)
    assert len(altered_rewards) == TINY["total_timesteps"] and min(altered_rewards) > 0
    if name in ("hashreward", "gail"):
        assert not have_equal_weights(before, train_briefly(name, seed=2**70))


def test_the_paper_presets_update_is_one_pass_over_three_rollouts():
    args = hashreward.Args(preset="paper")
    buffer = RolloutRingBuffer(args.buffer_rollouts, args.num_steps, args.num_envs, CPU)
    for rollout_indices in torch.arange(3 * 1024).view(3, 128, 8):
        buffer.get_next_slot()[1].copy_(rollout_indices)
    batches = buffer.iterate_batches(args.disc_updates, args.disc_batch_size // 2)
    indices = torch.stack([actions for _, actions in batches])
    assert indices.shape == (12, 256) and (indices.diff() < 0).any()
    assert indices.flatten().sort().values.equal(torch.arange(3 * 1024))


@pytest.mark.parametrize("name", ["hashreward", "gail"])
def test_the_paper_preset_concatenates_the_one_hot_action_to_the_code(name):
    head = make_disc_case(name, preset="paper")[2].head
    code = torch.randn(2, 16)
    inputs = torch.cat([code, torch.tensor([[0.0, 0, 0, 0, 0, 1], [0, 1, 0, 0, 0, 0]])], dim=1)
    expected = head[2](head[0](inputs).relu())[:, 0]
    assert head.compute_logits(code, torch.tensor([5, 1])).equal(expected)


def test_the_paper_presets_vail_has_one_linear_unit_and_its_own_reward():
    _, args, disc, obs, actions = make_disc_case("vail", preset="paper")
    mean = disc.gaussian(disc.encoder(disc.preprocessor(obs)))[:, :16]
    p_expert = (mean @ disc.head.weight[0] + disc.head.bias).sigmoid()
    rewards = variants.compute_reward(disc.eval(), obs, actions, args)
    torch.testing.assert_close(rewards, -(1 - p_expert).log())


@pytest.mark.parametrize("script", SCRIPTS)
def test_bc_coef_adds_the_cloning_gradient_to_ppos(script):
    args = script.Args(bc_coef=0.5, bc_shift=0, max_grad_norm=1e9)
    agent, obs = script.make_agent(args, 6), torch.randint(256, (4, 4, 84, 84), dtype=torch.uint8)
    optimizer, expert_actions = torch.optim.SGD(agent.parameters(), 0), torch.tensor([3, 5])
    batch = script.PPOBatch(torch.tensor([0, 1]), *torch.randn(3, 2))
    script.step_policy(agent, optimizer, obs[:2], batch, None, args)
    ppo_gradient = agent.actor.bias.grad.clone()
    metrics = script.step_policy(agent, optimizer, obs[:2], batch, (obs[2:], expert_actions), args)
    probs = agent(obs[2:])[0].exp()
    torch.testing.assert_close(metrics["losses/bc"], -(probs[0, 3] * probs[1, 5]).log() / 2)
    bc_gradient = (probs - torch.eye(6)[expert_actions]).mean(0)  # of the softmax's cross-entropy
    torch.testing.assert_close(agent.actor.bias.grad - ppo_gradient, 0.5 * bc_gradient)


@pytest.mark.parametrize(("bc_coef", "expected_count"), [(0.0, 0), (0.5, 4 * 2)])
def test_only_the_cloning_batch_is_shifted(bc_coef, expected_count, train_briefly, monkeypatch):
    calls = record_calls(monkeypatch, variants, "apply_random_shift")
    train_briefly("constant", bc_coef=bc_coef, bc_batch_size=5)
    shifted_calls = [(len(states), max_shift) for states, max_shift in calls if max_shift]
    assert shifted_calls == expected_count * [(5, 2)]


def test_the_paper_preset_updates_its_discriminator_once_in_three_rollouts(train_briefly):
    parts = read_checkpoint(train_briefly("hashreward", preset="paper", disc_updates=1))["parts"]
    assert parts["disc_optimizer"]["state"][0]["step"] == 2 + 2  # pretraining, rollouts 1 and 4


@pytest.mark.parametrize("name", ["hashreward", "gail"])
def test_logging_changes_no_weight(name, train_briefly, monkeypatch):
    with_logging = train_briefly(name)
    monkeypatch.setattr(make_args(name)[0], "log_code_diagnostics", lambda *_: {})
    assert have_equal_weights(with_logging, train_briefly(name))


def test_a_short_run_of_the_real_command(tmp_path):
    flags = "--env-id PongNoFrameskip-v4 --total-timesteps 2.8e3 --num-envs 2 --num-steps 128"
    flags += " --update-epochs 1 --num-demos 1 --pretrain-steps 5 --disc-batch-size 64"
    flags += " --eval-episodes 1"
    output = run_python("hashreward_atari.py", *flags.split(), "--run-dir", tmp_path).stdout
    assert (
        "demos: episodes 1, pairs " in output
        and "noop_max 30, fire_reset False, sticky_action_prob" in output
    )
    result = read_json(tmp_path / "result.json")
    assert result["timesteps"] == 2_816 and result["starts"] == {
        "noop_max": 30,
        "fire_reset": False,
    }
    curves = result["curves"]
    assert curves["reward/expert"][-1][1] > curves["reward/agent"][-1][1] + 1
    assert all(-21 <= score <= -15 for _, score in curves["charts/episodic_return"])
    assert Image.open(tmp_path / "episode.gif").n_frames > 100 and Image.open(
        tmp_path / "curves.png"
    )
    events = EventAccumulator(str(tmp_path)).Reload()
    assert events.Scalars("discriminator/accuracy")[-1].value > 0.7
    assert events.Scalars("discriminator/distinct_codes")[-1].value > 32  # no collapse
    assert events.Images("reconstructions")[0].height == 2 * 84


@pytest.mark.usefixtures("short_episodes", "cached_random_obs")
def test_cloning_fits_its_demonstrations(short_demos, tmp_path):
    args = bc_atari.Args(
        demos=short_demos,
        total_timesteps=3_000,
        batch_size=32,
        patience=20,
        eval_episodes=1,
        device="cpu",
    )
    bc_atari.train(replace(args, run_dir=tmp_path))
    losses = read_json(tmp_path / "result.json")["curves"]["losses/training"]
    assert losses[-1][1] < losses[0][1] / 2
