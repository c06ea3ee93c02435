"""Small networks, initialized from the run's generator so that torch's global one is never used."""

import itertools

import numpy as np
import torch
from torch import nn

TOWER_WIDTHS = (64, 32)
HEAD_WIDTH = 32
LATENT_DIMENSIONS = 10


def build_mlp(widths: list[int], rng: np.random.Generator) -> nn.Sequential:
    """Return linear layers with a ReLU between each two, drawn from the distribution that torch uses by default."""
    modules: list[nn.Module] = []
    for fan_in, fan_out in itertools.pairwise(widths):
        layer = nn.Linear(fan_in, fan_out, device="meta")
        for name, shape in (("weight", (fan_out, fan_in)), ("bias", (fan_out,))):
            values = rng.uniform(-1, 1, shape) / fan_in**0.5
            setattr(layer, name, nn.Parameter(torch.from_numpy(values).float()))
        modules += [layer, nn.ReLU()]
    return nn.Sequential(*modules[:-1])


class FeatureExtractor(nn.Module):
    """The deep kernel's network: a tower for each embedding, then a head. Maps [n, width] to [n, LATENT_DIMENSIONS]."""

    def __init__(self, width: int, blocks: int, rng: np.random.Generator) -> None:
        super().__init__()
        self.towers = nn.ModuleList(build_mlp([width // blocks, *TOWER_WIDTHS], rng) for _ in range(blocks))
        self.head = build_mlp([TOWER_WIDTHS[-1] * blocks, HEAD_WIDTH, LATENT_DIMENSIONS], rng)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        embeddings = x.float().chunk(len(self.towers), dim=-1)
        outputs = [tower(embedding) for tower, embedding in zip(self.towers, embeddings, strict=True)]
        return self.head(torch.cat(outputs, dim=-1).relu()).double()
