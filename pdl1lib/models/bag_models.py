"""Networks that turn a bag of tile features (n, feature_dim) into two logits."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


class BagOutput(NamedTuple):
    logits: Tensor  # (2,)
    embedding: Tensor
    attention: Tensor | None = None  # (n,), summing to one
    tiles: Tensor | None = None  # each tile's hidden features, for CLAM's instance loss


class BagNetwork(nn.Module):
    embedding_dim: int

    def loss(self, output: BagOutput, label: int) -> Tensor:
        return -output.logits.log_softmax(0)[label]


class TransMil(BagNetwork):
    """TransMIL (Shao et al. 2021). Time and memory are linear in the number of tiles."""

    embedding_dim = 512

    def __init__(self, feature_dim: int) -> None:
        super().__init__()
        hidden = self.embedding_dim
        self.project = nn.Sequential(nn.Linear(feature_dim, hidden), nn.ReLU())
        self.class_token = nn.Parameter(torch.randn(1, hidden))
        self.first, self.second = NystromLayer(hidden), NystromLayer(hidden)
        self.positions = nn.ModuleList(nn.Conv2d(hidden, hidden, size, groups=hidden) for size in (7, 5, 3))
        self.norm = nn.LayerNorm(hidden)
        self.classify = nn.Linear(hidden, 2)

    def forward(self, features: Tensor) -> BagOutput:
        tile_count = len(features)
        grid_size = math.isqrt(tile_count - 1) + 1
        tiles = self.project(features)
        tokens = self.first(torch.cat([self.class_token, tiles, tiles[: grid_size**2 - tile_count]]))
        tokens = torch.cat([tokens[:1], self._add_positions(tokens[1:], grid_size)])
        embedding = self.norm(self.second(tokens, first_only=True)[0])
        attention = None if self.training else self.second.compute_class_attention(tokens)[1 : tile_count + 1]
        return BagOutput(
            self.classify(embedding), embedding, None if attention is None else attention / attention.sum()
        )

    def _add_positions(self, tiles: Tensor, grid_size: int) -> Tensor:
        """The 7, 5 and 3 wide depthwise convolutions, summed into one kernel."""
        layers = list(self.positions.children())
        kernel = sum(functional.pad(layer.get_parameter("weight"), [pad] * 4) for pad, layer in enumerate(layers))
        bias = sum(layer.get_parameter("bias") for layer in layers)
        token_grid = tiles.view(1, grid_size, grid_size, -1).permute(0, 3, 1, 2)
        position_encoding = functional.conv2d(token_grid, kernel, bias, padding=3, groups=token_grid.shape[1])  # type: ignore[arg-type]
        return tiles + position_encoding.permute(0, 2, 3, 1).flatten(0, 2)


class NystromLayer(nn.Module):
    """Pre-norm Nyström self-attention (Xiong et al. 2021) with its skip connection."""

    HEADS, LANDMARKS, SMOOTHING = 8, 256, 33

    def __init__(self, feature_dim: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(feature_dim)
        self.qkv = nn.Linear(feature_dim, 3 * feature_dim, bias=False)
        self.smooth = nn.Conv2d(
            self.HEADS, self.HEADS, (self.SMOOTHING, 1), padding="same", groups=self.HEADS, bias=False
        )
        self.out = nn.Sequential(nn.Linear(feature_dim, feature_dim), nn.Dropout(0.1))

    def forward(self, tokens: Tensor, first_only: bool = False) -> Tensor:
        queries, keys, values = self._project_qkv(tokens)
        query_count = 1 if first_only else len(tokens)
        smoothed = self.smooth(values[:, :, : query_count + self.SMOOTHING // 2])[:, :, :query_count]
        if len(tokens) > self.LANDMARKS:  # with fewer, every token is a landmark and attention is exact
            query_landmarks, key_landmarks = (
                functional.adaptive_avg_pool2d(part, (self.LANDMARKS, part.shape[-1])) for part in (queries, keys)
            )
            landmark_attention = (query_landmarks @ key_landmarks.mT / math.sqrt(keys.shape[-1])).softmax(-1)
            values = _approximate_pseudo_inverse(landmark_attention) @ functional.scaled_dot_product_attention(
                query_landmarks, keys, values
            )
            keys = key_landmarks
        attended = functional.scaled_dot_product_attention(queries[:, :, :query_count], keys, values) + smoothed
        return tokens[:query_count] + self.out(attended[0].transpose(0, 1).flatten(1))

    def compute_class_attention(self, tokens: Tensor) -> Tensor:
        """The class token's exact attention to each token, averaged over heads."""
        queries, keys, _ = self._project_qkv(tokens)
        return (queries[0, :, :1] @ keys[0].mT / math.sqrt(keys.shape[-1])).softmax(-1).mean(dim=(0, 1))

    def _project_qkv(self, tokens: Tensor) -> Tensor:
        """Queries, keys and values, each (1, heads, n, feature_dim / heads)."""
        return self.qkv(self.norm(tokens)).view(1, len(tokens), 3, self.HEADS, -1).permute(2, 0, 3, 1, 4)


class VectorClassifier(BagNetwork):
    """Standardises the bag's mean, then applies an MLP, or a linear layer if `hidden` is 0."""

    def __init__(self, feature_dim: int, hidden: int = 0) -> None:
        super().__init__()
        self.embedding_dim = feature_dim
        self.centre: Tensor
        self.scale: Tensor
        self.register_buffer("centre", torch.zeros(feature_dim))
        self.register_buffer("scale", torch.ones(feature_dim))
        self.hidden = nn.Sequential(nn.Linear(feature_dim, hidden), nn.ReLU()) if hidden else nn.Identity()
        self.classify = nn.Linear(hidden or feature_dim, 2)

    def fit_standardization(self, vectors: Tensor) -> Tensor:
        std = vectors.std(0)
        self.centre, self.scale = vectors.mean(0), torch.where(std > 1e-6, std, 1)
        return (vectors - self.centre) / self.scale

    def logits(self, vectors: Tensor) -> Tensor:
        return self.classify(self.hidden((vectors - self.centre) / self.scale))

    def forward(self, features: Tensor) -> BagOutput:
        embedding = features.mean(0)
        return BagOutput(self.logits(embedding), embedding)


def _approximate_pseudo_inverse(matrix: Tensor, iterations: int = 6) -> Tensor:
    """Razavi's iteration, for matrices whose rows sum to one."""
    identity = torch.eye(matrix.shape[-1], device=matrix.device)
    inverse = matrix.mT / matrix.sum(-2, keepdim=True).amax(-1, keepdim=True)
    for _ in range(iterations):
        product = matrix @ inverse
        inverse = inverse @ (13 * identity - product @ (15 * identity - product @ (7 * identity - product))) / 4
    return inverse
