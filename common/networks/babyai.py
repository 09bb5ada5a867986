"""The recurrent BabyAI networks: the policy, and the discriminators' trajectory encoder."""

import itertools
from typing import Literal

from common.babyai_episodes import DONE, NUM_ACTIONS, PackedEpisodes
from common.babyai_observation import InstructionBatch, ObsSequence
from common.networks.babyai_encoders import (
    HIDDEN_SIZE,
    ActionTokenEmbedding,
    AttributeQueryEncoder,
    FiLMEncoder,
    init_linear,
)

import torch
from torch import Tensor, nn

NetworkType = Literal["light", "paper"]


def make_mlp(*sizes: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers: list[nn.Module] = [nn.Linear(sizes[0], sizes[1])]
    for in_features, out_features in itertools.pairwise(sizes[1:]):
        layers += [activation(), nn.Linear(in_features, out_features)]
    return nn.Sequential(*layers)


def unroll_lstm(lstm: nn.LSTMCell, inputs: Tensor, batch: PackedEpisodes) -> tuple[Tensor, Tensor]:
    """The hidden and cell states after each step, (S, HIDDEN_SIZE) each, in packed order."""
    h = c = inputs.new_zeros(batch.batch_sizes[0], lstm.hidden_size)
    hidden_states, cell_states = [], []
    for x in inputs.index_select(0, batch.packed_indices).split(batch.batch_sizes):
        h, c = lstm(x, (h[: len(x)], c[: len(x)]))
        hidden_states.append(h)
        cell_states.append(c)
    return torch.cat(hidden_states), torch.cat(cell_states)


class Agent(nn.Module):
    """The recurrent actor-critic."""

    def __init__(self, network: NetworkType) -> None:
        super().__init__()
        self.encoder = AttributeQueryEncoder() if network == "light" else FiLMEncoder()
        self.action_embedding = ActionTokenEmbedding() if network == "light" else None
        self.skip = network == "light"  # a skip connection around the LSTM
        self.lstm = nn.LSTMCell(HIDDEN_SIZE, HIDDEN_SIZE)
        self.actor = make_mlp(HIDDEN_SIZE, 64, NUM_ACTIONS, activation=nn.Tanh)
        self.critic = make_mlp(HIDDEN_SIZE, 64, 1, activation=nn.Tanh)
        if network == "paper":
            self.apply(init_linear)

    def reset_actor(self) -> None:
        """Zero the actor's output layer, which makes the policy uniform."""
        for parameter in self.actor[-1].parameters():
            nn.init.zeros_(parameter)

    def get_initial_state(self, num_envs: int) -> Tensor:
        return self.lstm.weight_hh.new_zeros(num_envs, 2, self.lstm.hidden_size)

    def encode(self, cells: Tensor, headings: Tensor, instructions: InstructionBatch) -> Tensor:
        features = self.encoder(cells, instructions)
        if self.action_embedding:
            features = features + self.action_embedding(headings, instructions)
        return features

    def apply_heads(self, features: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden + features if self.skip else hidden
        return self.actor(x).log_softmax(-1), self.critic(x).squeeze(-1)

    def forward(self, obs: ObsSequence, lstm_state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """log pi (T, N, NUM_ACTIONS), V (T, N), and the final LSTM state (N, 2, HIDDEN_SIZE)."""
        cells, headings = obs.cells.flatten(0, 1), obs.action_headings.flatten()
        features = self.encode(cells, headings, obs.instructions).unflatten(0, obs.cells.shape[:2])
        (h, c), hidden_states = lstm_state.unbind(1), []
        for x, mask in zip(features, ~obs.episode_starts[:, :, None], strict=True):
            h, c = self.lstm(x, (h * mask, c * mask))
            hidden_states.append(h)
        return *self.apply_heads(features, torch.stack(hidden_states)), torch.stack([h, c], dim=1)

    def get_action_and_value(self, obs: ObsSequence, lstm_state: Tensor) -> tuple[Tensor, ...]:
        """For one time step: sampled actions, their log pi, V, and the next LSTM state."""
        (log_probs,), (values,), lstm_state = self(obs, lstm_state)
        gumbel_noise = -torch.empty_like(log_probs).exponential_().log()
        actions = (log_probs + gumbel_noise).argmax(1)  # samples without a device synchronization
        return actions, log_probs.gather(1, actions[:, None]).squeeze(1), values, lstm_state

    def compute_log_probs(self, batch: PackedEpisodes) -> Tensor:
        """log pi at every step of whole episodes, (S, NUM_ACTIONS)."""
        features = self.encode(batch.cells, batch.action_headings.roll(1), batch.instructions)
        hidden = unroll_lstm(self.lstm, features, batch)[0][batch.inverse_indices]
        return self.apply_heads(features, hidden)[0]


class TrajectoryEncoder(nn.Module):
    """A discriminator's trunk: the policy's architecture, with the action as an LSTM input."""

    def __init__(self, network: NetworkType) -> None:
        super().__init__()
        self.output_size = HIDDEN_SIZE
        self.encoder = AttributeQueryEncoder() if network == "light" else FiLMEncoder()
        self.action_embedding = ActionTokenEmbedding() if network == "light" else None
        self.lstm = nn.LSTMCell(HIDDEN_SIZE + NUM_ACTIONS, HIDDEN_SIZE)
        if self.action_embedding:  # a high forget-gate bias makes the LSTM start as an accumulator
            self.lstm.bias_ih.data[HIDDEN_SIZE : 2 * HIDDEN_SIZE] += 3

    def build_lstm_inputs(
        self, x: Tensor, headings: Tensor, instructions: InstructionBatch
    ) -> Tensor:
        if self.action_embedding:
            x = x + self.action_embedding(headings, instructions)
        one_hot_actions = torch.eye(NUM_ACTIONS, device=x.device)[headings % NUM_ACTIONS]
        return torch.cat([x, one_hot_actions], dim=1)

    def forward(self, batch: PackedEpisodes, forced_done_indices: Tensor | None = None) -> Tensor:
        """An encoding of (c, tau up to and including this step) for every step, (S, HIDDEN_SIZE).

        The steps in `forced_done_indices` are encoded as if their action had been Done. Later steps
        still see the real action, so one pass encodes an episode and all of its prefixes.
        """
        features = self.encoder(batch.cells, batch.instructions)
        inputs = self.build_lstm_inputs(features, batch.action_headings, batch.instructions)
        h, c = unroll_lstm(self.lstm, inputs, batch)
        encodings = h.index_select(0, batch.inverse_indices)
        if (steps := forced_done_indices) is None:
            return encodings
        previous = batch.inverse_indices[steps - 1]
        has_previous = batch.inverse_indices[steps, None] >= batch.batch_sizes[0]
        instruction_indices = batch.instructions.instruction_indices[steps]
        instructions = batch.instructions._replace(instruction_indices=instruction_indices)
        inputs = self.build_lstm_inputs(features[steps], torch.full_like(steps, DONE), instructions)
        done_encodings, _ = self.lstm(
            inputs, (h[previous] * has_previous, c[previous] * has_previous)
        )
        return encodings.index_copy(0, steps, done_encodings)
