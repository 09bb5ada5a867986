"""Encoders of one BabyAI step: the paper's FiLM network, and our lighter alternative."""

from common.babyai_episodes import NUM_ACTION_HEADINGS
from common.babyai_observation import (
    BACKGROUND_CODES,
    EMPTY,
    MAX_WORDS,
    NUM_CELL_CODES,
    VALID_CELL_CODES,
    VOCABULARY,
    InstructionBatch,
    decode_cells,
)

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HIDDEN_SIZE = 128  # of every encoder's output and every LSTM
NUM_TOKENS = len(VOCABULARY) + 1


class AttributeQueryEncoder(nn.Module):
    """Scores every cell against queries computed from the instruction, then projects the scores.

    A query is a weighting of an object's attributes: type, color and state. So one can match the
    first object named, and what is learned about "red" transfers from balls to keys.
    """

    NUM_QUERIES = 16
    attributes: Tensor  # (C, 20) one-hot type, color and state of each valid cell code
    is_object: Tensor  # (C, 1)
    code_indices: Tensor  # cell code -> row of `attributes`

    def __init__(self) -> None:
        super().__init__()
        codes = torch.tensor(VALID_CELL_CODES)
        attributes = torch.cat(list(map(F.one_hot, decode_cells(codes), (11, 6, 3))), dim=1).float()
        code_indices = torch.searchsorted(codes, torch.arange(NUM_CELL_CODES))
        self.register_buffer("attributes", attributes, persistent=False)
        self.register_buffer("is_object", codes[:, None] > max(BACKGROUND_CODES), persistent=False)
        self.register_buffer("code_indices", code_indices, persistent=False)
        self.token_embeddings = nn.Parameter(0.3 * torch.randn(MAX_WORDS, NUM_TOKENS, 64))
        self.instruction_queries = nn.Linear(64, attributes.shape[1] * self.NUM_QUERIES)
        self.constant_queries = nn.Linear(attributes.shape[1], self.NUM_QUERIES)
        linear = nn.Linear(49 * self.NUM_QUERIES, HIDDEN_SIZE)
        self.projection = nn.Sequential(nn.Flatten(), linear, nn.LayerNorm(HIDDEN_SIZE), nn.ReLU())

    def forward(self, cells: Tensor, instructions: InstructionBatch) -> Tensor:
        """Views (B, 7, 7) and their instructions to features (B, HIDDEN_SIZE)."""
        # Each position has its own embedding table, so the sum distinguishes two named objects.
        tokens = instructions.tokens[..., None]  # (L, U, 1)
        embeddings = self.token_embeddings[: len(tokens)].take_along_dim(tokens, dim=1)
        sentences = (embeddings * (tokens > 0)).sum(0)  # (U, 64)
        queries = self.instruction_queries(sentences).view(len(sentences), -1, self.NUM_QUERIES)
        # A score depends only on the instruction and the cell code, so compute a (U, C) table.
        object_scores = (self.attributes * self.is_object) @ queries
        table = F.relu(object_scores + self.constant_queries(self.attributes))
        # Subtract the empty cell's scores, so that empty cells contribute 0 to the projection.
        table = table - table[:, VALID_CELL_CODES.index(EMPTY), None]
        offsets = instructions.instruction_indices[:, None, None] * len(VALID_CELL_CODES)
        rows = offsets + self.code_indices[cells.long()]
        query_scores = table.flatten(0, 1).index_select(0, rows.flatten())
        return self.projection(query_scores.view(len(cells), 49, -1))


class ActionTokenEmbedding(nn.Module):
    """The sum of one embedding per (instruction token, action and heading) pair.

    "On your left" refers to the initial pose. An LSTM that accumulates these embeddings can tell
    whether the actions so far lead there.
    """

    def __init__(self) -> None:
        super().__init__()
        row_count = NUM_TOKENS * NUM_ACTION_HEADINGS
        self.embedding = nn.EmbeddingBag(row_count, HIDDEN_SIZE, mode="sum", padding_idx=0)
        nn.init.zeros_(self.embedding.weight)

    def forward(self, action_headings: Tensor, instructions: InstructionBatch) -> Tensor:
        """Action headings (B,) and their instructions to features (B, HIDDEN_SIZE)."""
        tokens = instructions.tokens.T[instructions.instruction_indices]  # (B, L)
        rows = (tokens * NUM_ACTION_HEADINGS + action_headings[:, None]) * (tokens > 0)
        return 3 * self.embedding(rows)  # the factor raises the effective learning rate


class Conv3x3On2x2(nn.Conv2d):
    """A padded 3x3 convolution of a 2x2 map, as one matrix product that skips the padding."""

    def __init__(self) -> None:
        super().__init__(HIDDEN_SIZE, HIDDEN_SIZE, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        kernel, bias = (
            self.weight.permute(0, 2, 3, 1),
            self.get_parameter("bias"),
        )  # (out, 3, 3, in)
        matrix = torch.cat([kernel[:, i : i + 2, j : j + 2] for i in (1, 0) for j in (1, 0)])
        cells = F.linear(x.permute(0, 2, 3, 1).flatten(1), matrix.flatten(1), bias.repeat(4))
        return cells.view(-1, 2, 2, HIDDEN_SIZE).permute(0, 3, 1, 2)


class Conv3x3On4x4(nn.Conv2d):
    """A padded 3x3 convolution of a 4x4 map, with 36 channel products in place of 144.

    Toom-Cook (Winograd): a row and a kernel row are polynomials. Evaluate both at six points,
    multiply, and interpolate. The middle four coefficients are the output row.
    """

    def __init__(self) -> None:
        super().__init__(HIDDEN_SIZE, HIDDEN_SIZE, 3, padding=1)
        points = torch.tensor([0, 1, -1, 2, -0.5], dtype=torch.float64)
        image, kernel, product = (  # the sixth point is infinity: the leading coefficient
            torch.cat([torch.linalg.vander(points, N=n), torch.eye(n)[-1:]]) for n in (4, 3, 6)
        )
        matrices = {"image": image, "kernel": kernel.flip(1), "output": product.inverse()[1:5]}
        for name, matrix in matrices.items():  # the Kronecker product covers both axes
            matrix = matrix.contiguous()
            self.register_buffer(f"{name}_transform", matrix.kron(matrix).float(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        cells = x.permute(2, 3, 0, 1).reshape(16, -1)
        taps = self.weight.permute(2, 3, 1, 0).reshape(9, -1)
        images = self.get_buffer("image_transform") @ cells
        kernels = self.get_buffer("kernel_transform") @ taps
        products = images.view(36, -1, HIDDEN_SIZE) @ kernels.view(36, HIDDEN_SIZE, HIDDEN_SIZE)
        cells = self.get_buffer("output_transform") @ products.flatten(1)
        cells = cells.view(4, 4, -1, HIDDEN_SIZE) + self.get_parameter("bias")
        return cells.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


class FiLMBlock(nn.Module):
    """Feature-wise linear modulation: the instruction scales and shifts each channel."""

    def __init__(self) -> None:
        super().__init__()
        size = HIDDEN_SIZE
        self.convs = nn.Sequential(Conv3x3On2x2(), nn.BatchNorm2d(size), nn.ReLU(), Conv3x3On2x2())
        self.scale, self.shift = nn.Linear(size, size), nn.Linear(size, size)
        self.norm = nn.BatchNorm2d(size)

    def forward(self, x: Tensor, sentences: Tensor, instruction_indices: Tensor) -> Tensor:
        scale = self.scale(sentences)[instruction_indices, :, None, None]
        shift = self.shift(sentences)[instruction_indices, :, None, None]
        return F.relu(self.norm(self.convs(x) * scale + shift))


class FiLMEncoder(nn.Module):
    """BabyAI 1.0's encoder: convolutions, then two batch-normalized FiLM blocks."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(NUM_TOKENS, HIDDEN_SIZE)
        self.gru = nn.GRU(HIDDEN_SIZE, HIDDEN_SIZE)
        self.image = nn.Sequential(
            nn.Conv2d(3, HIDDEN_SIZE, 2, padding=1),
            nn.BatchNorm2d(HIDDEN_SIZE),
            nn.MaxPool2d(2),  # commutes with the ReLU, which then has a quarter of the inputs
            nn.ReLU(),
            Conv3x3On4x4(),
            nn.BatchNorm2d(HIDDEN_SIZE),
            nn.MaxPool2d(2),
            nn.ReLU(),
        )
        self.blocks = nn.ModuleList([FiLMBlock(), FiLMBlock()]).apply(init_linear)

    def forward(self, cells: Tensor, instructions: InstructionBatch) -> Tensor:
        states, _ = self.gru(self.embedding(instructions.tokens))
        last_token_indices = instructions.last_token_indices[None, :, None]
        sentences = states.take_along_dim(last_token_indices, dim=0)[0]  # (U, HIDDEN_SIZE)
        x = self.image(torch.stack(decode_cells(cells), dim=-1).float().permute(0, 3, 1, 2))
        for block in self.blocks:
            x = block(x, sentences, instructions.instruction_indices)  # (B, HIDDEN_SIZE, 2, 2)
        return x.amax((2, 3))


def init_linear(module: nn.Module) -> None:
    """BabyAI's initialization of a linear layer: random rows of unit norm, and zero bias."""
    if isinstance(module, nn.Linear):
        module.weight.data = F.normalize(torch.randn_like(module.weight), dim=1)
        nn.init.zeros_(module.bias)
