"""The methods that the HashReward paper compares with, and a survival control that it lacks.

Each is hashreward_atari.py with the parts that VARIANTS lists removed or replaced. All settings
are shared, so that the comparison is fair. `constant` imitates nothing: it rewards every step
equally, and so measures what survival alone scores.

Cai et al., "Expert-Level Atari Imitation Learning from Demonstrations Only", arXiv 1909.03773:
Table 2. VAIL is from Peng et al., arXiv 1810.00821. See docs/atari.md.

    python gail_atari_variants.py --env-id PongNoFrameskip-v4 --variant gail
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, Self

from common.atari_buffer import RolloutRingBuffer, gather_obs
from common.atari_demos import DemoDataset, load_demos
from common.atari_env import AtariEnvs, collect_random_obs, resolve_rom_id
from common.atari_eval import evaluate_policy
from common.cli import POSITIVE, Paper, Range, RunArgs, check_range, exit_on_error, parse_args
from common.device import CudaGraphs, set_learning_rate
from common.networks.atari import (
    FEATURE_DIMS,
    NetworkType,
    ObsPreprocessor,
    apply_random_shift,
    init_orthogonal,
    make_encoder,
)
from common.run.directory import Metrics, Run

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Adam


class Variant(NamedTuple):
    has_discriminator: bool = True
    reconstruction: bool = False  # terms 1 and 2 of Eq. 7, which imply a decoder and pretraining
    binary_code: bool = False  # terms 3 and 4, and the discriminator receives sign(b(s))
    contrastive: bool = False  # terms 5 and 6
    variational: bool = False  # VAIL's sampled code and KL constraint
    frozen_encoder: bool = False  # after pretraining
    detach_code: bool = False  # L_D does not train the encoder


VARIANTS = {  # HashReward is Variant(reconstruction=True, binary_code=True, contrastive=True)
    "gail": Variant(),
    "ae": Variant(reconstruction=True, detach_code=True, frozen_encoder=True),
    "ae-up": Variant(reconstruction=True, detach_code=True),
    "uh": Variant(reconstruction=True, binary_code=True, detach_code=True, frozen_encoder=True),
    "uh-up": Variant(reconstruction=True, binary_code=True, detach_code=True),
    "sup-ae": Variant(reconstruction=True, contrastive=True),
    "vail": Variant(variational=True),
    "constant": Variant(has_discriminator=False),
}


@dataclass
class Args(RunArgs):
    DOMAIN = "atari"

    exp_name: str = ""
    """the name of this experiment (default: the variant's)"""
    variant: Literal["gail", "ae", "ae-up", "uh", "uh-up", "sup-ae", "vail", "constant"] = "gail"
    """the entry of VARIANTS to run"""
    env_id: str = "PongNoFrameskip-v4"
    """the id of the game"""
    total_timesteps: Annotated[int, Range(1), Paper(10_000_000)] = 1_000_000
    """total environment steps"""
    preset: Literal["fast", "paper"] = "fast"
    """paper selects the published network and settings; explicit flags override them"""
    compile: bool = True
    """on CUDA, replay the policy step and the updates as CUDA graphs"""
    demos: str | None = None
    """a demonstration file or Minari dataset (default: the game's bundled recording)"""
    num_demos: Annotated[int | None, Range(1)] = None
    """the number of demonstration episodes to use (default: all)"""
    eval_episodes: Annotated[int, Range(1, 1_000)] = 16
    """episodes in each of the final evaluations, without and with sticky actions"""

    # Environment and observations
    noop_max: Annotated[int | None, Range(0, 120)] = None
    """1 to this many one-frame no-ops start an episode (default: as in the demos, 30 in ours)"""
    sticky_actions: Annotated[float, Range(0, 1), Paper(0.0)] = 0.1
    """the probability that a frame repeats the previous action in training"""
    network: Annotated[NetworkType, Paper("nature")] = "light"
    """the encoder of the policy and of the discriminator"""
    subtract_background: Annotated[bool, Paper(False)] = True
    """subtract the mean frame of random play"""
    hide_score: Annotated[bool, Paper(False)] = True
    """mask the rows in which the game draws its score"""

    # Discriminator and reward
    code_length: Annotated[int, Range(1, 16_384), Paper(1024)] = 256
    """l, the number of bits in a code; the paper does not state it"""
    code_batch_norm: Annotated[bool, Paper(False)] = True
    """batch-normalize b(s), which keeps every bit in use"""
    action_input: Annotated[Literal["concat", "select"], Paper("concat")] = "select"
    """the one-hot action is concatenated to the code, or selects one of the head's outputs"""
    hash_coef: Annotated[float, Range(0), Paper(1.0)] = 0.002
    """weight of L_H against L_D in Eq. 6"""
    reconstruction_coef: Annotated[float, Range(0), Paper(255.0**2)] = 1.0
    """weight of terms 1 and 2 of Eq. 7; 255^2 turns pixels in [0, 1] into pixels in [0, 255]"""
    quantization_coef: Annotated[float, Range(0)] = 0.01
    """lambda, the weight of terms 3 and 4 of Eq. 7"""
    pair_coef: Annotated[float, Range(0), Paper(1.0)] = 0.1
    """weight of terms 5 and 6 of Eq. 7"""
    decode_every: Annotated[int, Range(1), Paper(1)] = 8
    """estimate terms 1 and 2 of Eq. 7 from every n-th state of a batch"""
    pretrain_steps: Annotated[int, Range(0), Paper(20_000)] = 150
    """autoencoder updates before imitation starts"""
    disc_learning_rate: Annotated[float, Range(0), Paper(3e-4)] = 5e-4
    """Adam's learning rate for the autoencoder and the discriminator"""
    disc_batch_size: Annotated[int, Range(2, 16_384), Paper(512)] = 128
    """states in a discriminator batch, half of them the expert's"""
    disc_updates: Annotated[int, Range(1), Paper(12)] = 8
    """gradient steps in each discriminator update; --preset paper makes one full pass"""
    disc_interval: Annotated[int, Range(1), Paper(3)] = 1
    """rollouts between discriminator updates"""
    buffer_rollouts: Annotated[int, Range(1), Paper(3)] = 16
    """the number of recent rollouts from which the agent's states are sampled"""
    disc_shift: Annotated[int, Range(0, 42), Paper(0)] = 2
    """train the discriminator on states shifted at random by up to this many pixels"""
    reward: Annotated[Literal["logit", "probability"], Paper("probability")] = "logit"
    """the logit of D, or D itself"""
    norm_reward: Annotated[bool, Paper(False)] = True
    """standardize the rewards of each rollout"""
    survival_bonus: Annotated[float, Paper(0.0)] = 3.0
    """then add this, so that rewards are positive like D and an early termination costs return"""
    reward_scale: Annotated[float, Range(0), Paper(1.0)] = 0.03
    """then multiply by this"""
    vail_original: Annotated[bool, Paper(True)] = False
    """give VAIL its own paper's head, one linear unit, and its reward, -log(1 - D)"""
    vail_max_kl: Annotated[float, Range(0)] = 0.5
    """I_c, VAIL's limit on the information in the code, in nats"""
    vail_beta_rate: Annotated[float, Range(0)] = 1e-5
    """the step size of beta, the Lagrange multiplier of that limit"""

    # PPO
    learning_rate: Annotated[float, Range(0), Paper(2.5e-4)] = 7e-4
    """Adam's learning rate for the policy"""
    anneal_lr: bool = True
    """decay both learning rates linearly to zero"""
    num_envs: Annotated[int, Range(1, 4_096), Paper(8)] = 16
    """the number of parallel environments"""
    num_steps: Annotated[int, Range(1, 8_192), Paper(128)] = 64
    """steps per environment in a rollout"""
    gamma: Annotated[float, Range(0, 1)] = 0.99
    """the discount factor"""
    episodic_life: bool = True
    """treat a lost life as terminal in the return, without resetting the environment"""
    gae_lambda: Annotated[float, Range(0, 1), Paper(0.95)] = 0.9
    """lambda of the generalized advantage estimate"""
    update_epochs: Annotated[int, Range(1), Paper(4)] = 3
    """epochs over each rollout"""
    num_minibatches: Annotated[int, Range(1), Paper(4)] = 8
    """minibatches in an epoch"""
    norm_adv: bool = True
    """standardize the advantages of each minibatch"""
    clip_coef: Annotated[float, Range(0), Paper(0.1)] = 0.2
    """the clipping range of the probability ratio"""
    clip_vloss: Annotated[bool, Paper(True)] = False
    """clip the value's change to the same range"""
    ent_coef: Annotated[float, Range(0)] = 0.01
    """weight of the entropy bonus"""
    vf_coef: Annotated[float, Range(0)] = 0.5
    """weight of the value loss"""
    max_grad_norm: Annotated[float, POSITIVE] = 0.5
    """the maximum norm of the policy's gradient"""

    # Behavioral cloning, which is not in the paper
    bc_coef: Annotated[float, Range(0)] = 0.0
    """weight of -log pi(the expert's action) in PPO's loss; HashReward + BC uses 0.5"""
    bc_batch_size: Annotated[int, Range(1, 16_384)] = 64
    """expert states for each of PPO's minibatches"""
    bc_shift: Annotated[int, Range(0, 42)] = 2
    """those states are shifted at random by up to this many pixels"""

    def validate_flags(self) -> None:
        super().validate_flags()
        batch_size = self.num_steps * self.num_envs
        check_range("num_minibatches", self.num_minibatches, Range(1, batch_size))


class Agent(nn.Module):
    def __init__(self, preprocessor: nn.Module, num_actions: int, network: NetworkType) -> None:
        super().__init__()
        self.preprocessor = preprocessor
        self.encoder = make_encoder(network)
        self.actor = init_orthogonal(nn.Linear(FEATURE_DIMS[network], num_actions), gain=0.01)
        self.critic = init_orthogonal(nn.Linear(FEATURE_DIMS[network], 1), gain=1)

    def forward(self, obs: Tensor, max_shift: int = 0) -> tuple[Tensor, Tensor]:
        """uint8 observations (B, 4, 84, 84) to log pi(. | s), (B, num_actions), and V(s), (B,)."""
        features = self.encoder(apply_random_shift(self.preprocessor(obs), max_shift))
        return self.actor(features).log_softmax(1), self.critic(features).squeeze(1)

    def get_action_and_value(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        log_probs, values = self(obs)
        gumbel_noise = -torch.empty_like(log_probs).exponential_().log()
        actions = (log_probs + gumbel_noise).argmax(1)  # samples without a device synchronization
        return actions, gather_actions(log_probs, actions), values

    def select_action(self, obs: Tensor) -> Tensor:
        return self.get_action_and_value(obs)[0]


class Decoder(nn.Module):
    """Codes (B, l) to reconstructed states s', (B, 4, 84, 84)."""

    def __init__(self, code_length: int) -> None:
        super().__init__()
        self.expand = nn.Sequential(nn.Linear(code_length, 9 * 9 * 32), nn.ReLU())
        self.upsample = nn.Sequential(nn.ConvTranspose2d(32, 16, 5, stride=2), nn.ReLU())
        # ConvTranspose2d(16, 4, 4, stride=4) as a matrix product, which is faster on a CPU.
        self.to_patches = nn.Linear(16, 4 * 4 * 4)

    def forward(self, code: Tensor) -> Tensor:
        features = self.expand(code).view(-1, 9, 9, 32).permute(0, 3, 1, 2)
        features = self.upsample(features).permute(0, 2, 3, 1)  # (B, 21, 21, 16)
        patches = self.to_patches(features).view(-1, 21, 21, 4, 4, 4)
        return patches.transpose(2, 3).reshape(-1, 84, 84, 4).permute(0, 3, 1, 2)


class ActionHead(nn.Sequential):
    """An MLP from codes (B, l) and actions (B,) to logits (B,)."""

    def __init__(self, num_actions: int, args: Args) -> None:
        concatenates = args.action_input == "concat"
        super().__init__(
            nn.Linear(args.code_length + (num_actions if concatenates else 0), 256),
            nn.ReLU(),
            nn.Linear(256, 1 if concatenates else num_actions),
        )
        self.num_actions, self.concatenates = num_actions, concatenates

    def compute_logits(self, code: Tensor, actions: Tensor) -> Tensor:
        if not self.concatenates:
            return gather_actions(self(code), actions)
        one_hot_actions = torch.eye(self.num_actions, device=code.device)[actions]
        return self(torch.cat([code, one_hot_actions], dim=1)).squeeze(1)


def make_vail_head(args: Args) -> nn.Module:
    """z (B, l) to logits (B, 1). VAIL's discriminator has no action input."""
    if args.vail_original:
        return nn.Linear(args.code_length, 1)
    return nn.Sequential(nn.Linear(args.code_length, 256), nn.ReLU(), nn.Linear(256, 1))


class Discriminator(nn.Module):
    """An encoder, a classifier on its code, and the other parts that the variant has."""

    beta: Tensor
    head: Any

    def __init__(self, preprocessor: nn.Module, num_actions: int, args: Args) -> None:
        super().__init__()
        self.variant = VARIANTS[args.variant]
        self.preprocessor = preprocessor  # observation -> s
        self.encoder = nn.Sequential(  # s -> b(s), real-valued
            make_encoder(args.network), nn.Linear(FEATURE_DIMS[args.network], args.code_length)
        )
        if args.code_batch_norm:
            self.encoder.append(nn.BatchNorm1d(args.code_length, affine=False))
        self.decoder = Decoder(args.code_length) if self.variant.reconstruction else None
        if self.variant.variational:  # b(s) -> the mean and log standard deviation of z
            self.gaussian = nn.Linear(args.code_length, 2 * args.code_length)
            self.register_buffer("beta", torch.zeros(()))
            self.head = make_vail_head(args)
        else:
            self.head = ActionHead(num_actions, args)

    def train(self, mode: bool = True) -> Self:
        """A frozen encoder stays in eval mode, which freezes its batch-norm statistics too."""
        super().train(mode)
        self.encoder.train(mode and not self.variant.frozen_encoder)
        return self

    def classify_code(self, code: Tensor, actions: Tensor) -> Tensor:
        """The logit of D = P(expert): (B, l) and (B,) to (B,)."""
        if self.variant.detach_code:
            code = code.detach()
        if self.variant.variational:  # z is sampled in training; rewards use its mean
            mean, log_std = self.gaussian(code).chunk(2, dim=1)
            z = mean + log_std.exp() * torch.randn_like(mean) if self.training else mean
            return self.head(z).squeeze(1)
        if self.variant.binary_code:
            code = binarize_code(code)
        return self.head.compute_logits(code, actions)

    def forward(self, obs: Tensor, actions: Tensor) -> Tensor:
        return self.classify_code(self.encoder(self.preprocessor(obs)), actions)


def make_preprocessor(args: Args, random_obs: Tensor | None) -> nn.Module:
    """`random_obs` is None when a checkpoint will supply the background."""
    background_obs = random_obs if args.subtract_background else None
    return ObsPreprocessor(background_obs, resolve_rom_id(args.env_id) if args.hide_score else None)


def make_agent(args: Args, num_actions: int, random_obs: Tensor | None = None) -> Agent:
    return Agent(make_preprocessor(args, random_obs), num_actions, args.network)


def make_discriminator(
    args: Args, num_actions: int, random_obs: Tensor | None = None
) -> Discriminator:
    return Discriminator(make_preprocessor(args, random_obs), num_actions, args)


def gather_actions(values: Tensor, actions: Tensor) -> Tensor:
    """Each row's value for its action: (..., num_actions) and (...) to (...)."""
    return values.gather(-1, actions.unsqueeze(-1)).squeeze(-1)


def standardize_values(values: Tensor) -> Tensor:
    return (values - values.mean()) / (values.std(correction=0) + 1e-8)


def binarize_code(code: Tensor) -> Tensor:
    """sign(b), with 0 -> +1, and a straight-through gradient so that L_D trains the encoder."""
    return torch.where(code >= 0, 1.0, -1.0) + (code - code.detach())


def compute_autoencoder_losses(
    decoder: nn.Module, states: Tensor, code: Tensor, decode_stride: int
) -> tuple[Tensor, Tensor]:
    """Eq. 7, terms 1 + 2 and terms 3 + 4 before lambda, averaged over pairs.

    Every state is s_i in one pair and s_j in another, so each sum is twice a batch mean.
    """
    targets = states[::decode_stride].movedim(1, -1)  # channels last, which avoids two copies
    reconstructions = decoder(code[::decode_stride]).movedim(1, -1)
    squared_error = F.mse_loss(reconstructions, targets, reduction="sum") / len(targets)
    quantization_error = (1 - code.abs()).square().sum(1).mean()
    return 2 * squared_error, 2 * quantization_error  # ||s - s'||^2 and ||1 - |b(s)|||^2


def compute_contrastive_losses(
    code: Tensor, is_expert: Tensor, pair_indices: Tensor
) -> tuple[Tensor, Tensor]:
    """Eq. 7, terms 5 and 6, averaged over the pairs (i, pair_indices[i]). `code` is (B, l)."""
    distance = (code - code[pair_indices]).square().sum(1)  # ||b(s_i) - b(s_j)||^2
    is_similar = (is_expert == is_expert[pair_indices]).float()  # I(y_ij)
    margin = 2 * code.shape[1]  # 2l: the distance of binary codes that differ in half their bits
    similar_loss = 0.5 * (is_similar * distance).mean()
    dissimilar_loss = 0.5 * ((1 - is_similar) * (margin - distance).relu()).mean()
    return similar_loss, dissimilar_loss


def compute_kl_to_prior(mean: Tensor, log_std: Tensor) -> Tensor:
    """KL(N(mean, std^2) || N(0, I)): summed over the code, averaged over the batch."""
    return (0.5 * (mean.square() + (2 * log_std).exp() - 1) - log_std).sum(1).mean()


@torch.no_grad()
def compute_next_beta(beta: Tensor, kl: Tensor | float, args: Args) -> Tensor:
    """VAIL's dual ascent: beta <- max(0, beta + rate (KL - I_c))."""
    return (beta + args.vail_beta_rate * (kl - args.vail_max_kl)).relu()


def compute_hash_loss(
    disc: Discriminator, states: Tensor, code: Tensor, is_expert: Tensor | None, args: Args
) -> tuple[Tensor, Metrics]:
    """L_H: the variant's terms of Eq. 7. Terms 5 and 6 need labels, which pretraining lacks."""
    assert disc.decoder is not None
    reconstruction, quantization = compute_autoencoder_losses(
        disc.decoder, states, code, args.decode_every
    )
    loss = args.reconstruction_coef * reconstruction
    metrics: Metrics = {"losses/reconstruction": reconstruction}
    if disc.variant.binary_code:
        loss = loss + args.quantization_coef * quantization
        metrics["losses/quantization"] = quantization
    if disc.variant.contrastive and is_expert is not None:
        pair_indices = torch.randperm(len(code), device=code.device)
        similar_loss, dissimilar_loss = compute_contrastive_losses(code, is_expert, pair_indices)
        loss = loss + args.pair_coef * (similar_loss + dissimilar_loss)
        metrics |= {"losses/pair_pull": similar_loss, "losses/pair_push": dissimilar_loss}
    return args.hash_coef * loss, metrics


def compute_pretraining_loss(disc: Discriminator, obs: Tensor, args: Args) -> Tensor:
    states = disc.preprocessor(obs)
    return compute_hash_loss(disc, states, disc.encoder(states), None, args)[0]


def compute_discriminator_loss(
    disc: Discriminator, obs: Tensor, actions: Tensor, args: Args
) -> tuple[Tensor, Metrics]:
    """L_D plus the variant's other losses, on a batch whose first half is the expert's."""
    is_expert = torch.arange(len(obs), device=obs.device) < len(obs) // 2
    states = apply_random_shift(disc.preprocessor(obs), args.disc_shift)
    code = disc.encoder(states)

    # Eq. 1: L_D = -E_expert[log D] - E_agent[log(1 - D)], two means over half the batch each.
    logits = disc.classify_code(code, actions)
    loss = 2 * F.binary_cross_entropy_with_logits(logits, is_expert.float())
    accuracy = ((logits > 0) == is_expert).float().mean()
    metrics: Metrics = {"losses/discriminator": loss, "discriminator/accuracy": accuracy}
    if disc.variant.reconstruction and not disc.variant.frozen_encoder:
        hash_loss, hash_metrics = compute_hash_loss(disc, states, code, is_expert, args)
        loss, metrics = loss + hash_loss, metrics | hash_metrics
    if disc.variant.variational:
        kl = compute_kl_to_prior(*disc.gaussian(code).chunk(2, dim=1))
        loss = loss + disc.beta * (kl - args.vail_max_kl)
        metrics |= {"losses/kl": kl, "discriminator/beta": disc.beta.clone()}
    return loss, metrics


@torch.no_grad()
def compute_reward(disc: Discriminator, obs: Tensor, actions: Tensor, args: Args) -> Tensor:
    """A reward that increases with D = P(expert), (B,). The paper's -log D would decrease."""
    chunks = zip(obs.split(128), actions.split(128), strict=True)  # each fits the CPU's cache
    logits = torch.cat([disc(*chunk) for chunk in chunks])
    if args.variant == "vail" and args.vail_original:
        return F.softplus(logits)  # -log(1 - D)
    return logits.sigmoid() if args.reward == "probability" else logits


def compute_gae(
    rewards: Tensor, values: Tensor, dones: Tensor, final_values: Tensor | float, args: Args
) -> Tensor:
    """Generalized advantage estimates, (T, N). `values` is (T + 1, N); the others are (T, N).

    Where `dones[t]` is set, values[t + 1] belongs to the next episode. `final_values[t]` replaces
    it: V(final observation) after a truncation, and 0 everywhere else.
    """
    nonterminal = 1 - dones.float()
    deltas = rewards + args.gamma * (nonterminal * values[1:] + final_values) - values[:-1]
    advantages = deltas.clone()
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += args.gamma * args.gae_lambda * nonterminal[t] * advantages[t + 1]
    return advantages


class PPOBatch(NamedTuple):
    """The values that stay fixed during PPO's epochs, one per step."""

    actions: Tensor
    log_probs: Tensor  # of those actions, under the policy that collected them
    values: Tensor
    advantages: Tensor

    def select_minibatch(self, indices: Tensor) -> PPOBatch:
        return PPOBatch(*(field.flatten()[indices] for field in self))


def compute_ppo_loss(
    log_probs: Tensor, values: Tensor, batch: PPOBatch, args: Args
) -> tuple[Tensor, Metrics]:
    """PPO's clipped loss, from the current log pi(. | s), (..., num_actions), and V(s), (...)."""
    returns = batch.advantages + batch.values
    advantages = standardize_values(batch.advantages) if args.norm_adv else batch.advantages
    log_ratio = gather_actions(log_probs, batch.actions) - batch.log_probs
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.minimum(ratio * advantages, clipped_ratio * advantages).mean()

    value_errors = (values - returns).square()
    if args.clip_vloss:
        clipped_values = values.clamp(batch.values - args.clip_coef, batch.values + args.clip_coef)
        value_errors = torch.maximum(value_errors, (clipped_values - returns).square())
    value_loss = 0.5 * value_errors.mean()

    entropy = -(log_probs.exp() * log_probs).sum(-1).mean()
    return policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy, {
        "losses/policy_loss": policy_loss,
        "losses/value_loss": value_loss,
        "losses/entropy": entropy,
        "losses/approx_kl": (ratio - 1 - log_ratio).mean(),
        "losses/clipfrac": (ratio != clipped_ratio).float().mean(),
    }


class Rollout(NamedTuple):
    obs: Tensor  # (T * N, 4, 84, 84)
    actions: Tensor  # (T * N,)
    log_probs: Tensor  # (T, N)
    values: Tensor  # (T + 1, N)
    dones: Tensor  # (T, N)
    final_values: Tensor  # (T, N)


@torch.no_grad()
def collect_rollout(
    agent: Agent, envs: AtariEnvs, buffer: RolloutRingBuffer, graphs: CudaGraphs, args: Args
) -> Rollout:
    """Run the policy for T steps in N environments. The true reward is not read."""
    obs, actions = buffer.get_next_slot()
    (T, N), device = actions.shape, actions.device
    log_probs, final_values = torch.zeros(2, T, N, device=device)
    values, dones = torch.zeros(T + 1, N, device=device), np.zeros((T, N), dtype=bool)
    for t in range(T):
        obs[t] = envs.obs.to(device)
        actions[t], log_probs[t], values[t] = graphs.call_function(
            agent.get_action_and_value, obs[t]
        )
        step = envs.step(actions[t])
        dones[t] = step.terminated | step.truncated | (step.lost_life & args.episodic_life)
        if step.truncated.any():
            final_obs = torch.from_numpy(step.final_obs[step.truncated]).to(device)
            final_values[t, step.truncated] = agent(final_obs)[1]
    values[T] = agent(envs.obs.to(device))[1]
    done_tensor = torch.from_numpy(dones).to(device)
    return Rollout(
        obs.flatten(0, 1), actions.flatten(), log_probs, values, done_tensor, final_values
    )


def pretrain_autoencoder(
    disc: Discriminator, optimizer: Adam, demos: DemoDataset, random_obs: Tensor, args: Args
) -> None:
    """One gradient step on expert states and random-policy states."""
    half_batch_size = args.disc_batch_size // 2
    indices = torch.randint(len(random_obs), (half_batch_size,), device=random_obs.device)
    expert_obs, _ = demos.sample(half_batch_size)
    loss = compute_pretraining_loss(disc, torch.cat([expert_obs, random_obs[indices]]), args)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def step_discriminator(
    disc: Discriminator, optimizer: Adam, obs: Tensor, actions: Tensor, args: Args
) -> Metrics:
    loss, metrics = compute_discriminator_loss(disc, obs, actions, args)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if disc.variant.variational:
        disc.beta.copy_(compute_next_beta(disc.beta, metrics["losses/kl"], args))
    return metrics


def update_discriminator(
    disc: Discriminator,
    optimizer: Adam,
    demos: DemoDataset,
    buffer: RolloutRingBuffer,
    graphs: CudaGraphs,
    args: Args,
) -> list[Metrics]:
    metrics = []
    disc.train()
    half_batch_size = args.disc_batch_size // 2
    for agent_obs, agent_actions in buffer.iterate_batches(args.disc_updates, half_batch_size):
        expert_obs, expert_actions = demos.sample(half_batch_size)
        batch = torch.cat([expert_obs, agent_obs]), torch.cat([expert_actions, agent_actions])
        metrics.append(graphs.call_function(step_discriminator, disc, optimizer, *batch, args))
    return metrics


def step_policy(
    agent: Agent,
    optimizer: Adam,
    obs: Tensor,
    batch: PPOBatch,
    expert_batch: tuple[Tensor, Tensor] | None,
    args: Args,
) -> Metrics:
    log_probs, values = agent(obs)
    loss, metrics = compute_ppo_loss(log_probs, values, batch, args)
    if expert_batch:  # behavioral cloning, which is not in the paper
        expert_obs, expert_actions = expert_batch
        bc_loss = F.nll_loss(agent(expert_obs, args.bc_shift)[0], expert_actions)
        loss, metrics["losses/bc"] = loss + args.bc_coef * bc_loss, bc_loss
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
    optimizer.step()
    return metrics


def update_policy(
    agent: Agent,
    optimizer: Adam,
    rollout: Rollout,
    rewards: Tensor,
    demos: DemoDataset,
    graphs: CudaGraphs,
    args: Args,
) -> list[Metrics]:
    obs, actions, log_probs, values, dones, final_values = rollout
    advantages = graphs.call_function(compute_gae, rewards, values, dones, final_values, args)
    batch, metrics = PPOBatch(actions, log_probs, values[:-1], advantages), []
    for _ in range(args.update_epochs):
        permutation = torch.randperm(len(obs), device=obs.device)
        for indices in permutation.tensor_split(args.num_minibatches):
            expert_batch = demos.sample(args.bc_batch_size) if args.bc_coef else None
            minibatch = gather_obs(obs, indices), batch.select_minibatch(indices), expert_batch
            metrics.append(graphs.call_function(step_policy, agent, optimizer, *minibatch, args))
    return metrics


@torch.no_grad()
def log_code_diagnostics(
    run: Run, disc: Discriminator, demos: DemoDataset, rollout: Rollout, rewards: Tensor, args: Args
) -> Metrics:
    """The rewards of the paper's Figure 4, and signs of a collapsed code. Uses no RNG."""
    indices = torch.linspace(0, len(demos) - 1, args.disc_batch_size // 2, device=run.device).long()
    states = disc.preprocessor(torch.cat([demos[indices][0], rollout.obs[: len(indices)]]))
    code = disc.encoder(states)
    if disc.decoder is not None and run.iteration % 100 == 0:
        run.logger.write_reconstructions(states[::16], disc.decoder(code[::16]), run.global_step)
    return {
        "reward/agent": rewards.mean(),
        "reward/expert": compute_reward(disc, *demos[indices], args).mean(),
        "discriminator/distinct_codes": len((code >= 0).unique(dim=0)),
    }


def train(args: Args) -> None:
    demos = load_demos(args.env_id, args.demos, args.num_demos)
    env_config = demos.get_env_config(args.noop_max, args.sticky_actions)
    variant = VARIANTS[args.variant]
    with Run(args, args.variant, demos=demos.summary, env=env_config._asdict()) as run:
        device, graphs = run.device, CudaGraphs(run.device, args.compile)
        demos.move_to(device)
        buffer = RolloutRingBuffer(args.buffer_rollouts, args.num_steps, args.num_envs, device)
        random_obs = collect_random_obs(env_config, args.seed).to(device)
        envs = AtariEnvs(env_config, args.num_envs, [args.seed, run.global_step])
        agent = make_agent(args, envs.num_actions, random_obs).to(device)
        optimizer = Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
        run.keep(agent=agent, optimizer=optimizer)
        if variant.has_discriminator:
            disc = make_discriminator(args, envs.num_actions, random_obs).to(device)
            disc_optimizer = Adam(disc.parameters(), args.disc_learning_rate, fused=True)
            run.keep(disc=disc, disc_optimizer=disc_optimizer)
        run.restore_checkpoint()

        # Algorithm 1, line 1: pretrain the autoencoder.
        for _ in run.iterate_pretraining(args.pretrain_steps if variant.reconstruction else 0):
            pretrain_autoencoder(disc, disc_optimizer, demos, random_obs, args)

        for remaining_fraction in run.iterate_training(args.num_steps * args.num_envs):
            lr_scale = remaining_fraction if args.anneal_lr else 1.0
            set_learning_rate(optimizer, lr_scale * args.learning_rate)

            # Line 3: sample trajectories from the policy.
            rollout = collect_rollout(agent, envs, buffer, graphs, args)
            episode_returns = envs.pop_episode_returns()
            metrics: list[Metrics] = [{"charts/episodic_return": x} for x in episode_returns]
            run.log_phase_time("collect")

            rewards = torch.ones(len(rollout.obs), device=device)  # the reward of `constant`
            if variant.has_discriminator:
                # Line 4: update the discriminator, and the encoder if the variant does.
                set_learning_rate(disc_optimizer, lr_scale * args.disc_learning_rate)
                if run.iteration % args.disc_interval == 0:
                    metrics += update_discriminator(
                        disc, disc_optimizer, demos, buffer, graphs, args
                    )

                # Line 5: compute the rollout's rewards with the updated discriminator.
                disc.eval()
                rewards = graphs.call_function(
                    compute_reward, disc, rollout.obs, rollout.actions, args
                )
                if run.iteration % 10 == 0:
                    metrics.append(log_code_diagnostics(run, disc, demos, rollout, rewards, args))
                if args.norm_reward:
                    rewards = standardize_values(rewards)
            rewards = args.reward_scale * (rewards.view_as(rollout.dones) + args.survival_bonus)
            run.log_phase_time("discriminator")

            # Line 6: update the policy by PPO.
            metrics += update_policy(agent, optimizer, rollout, rewards, demos, graphs, args)
            run.log_phase_time("policy")
            run.log(*metrics)

        gif_path = run.directory / "episode.gif"
        run.write_results(
            evaluate_policy(agent, env_config, args.eval_episodes, args.seed, gif_path)
        )


def main() -> None:
    with exit_on_error():
        train(parse_args(Args, __doc__))


if __name__ == "__main__":
    main()
