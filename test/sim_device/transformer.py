"""The small model of the accelerator tests. It runs on any device."""

import torch
from torch import nn

VOCABULARY = 100


class Layer(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, x):
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        # Attention is written out, so that every device saves the same tensors.
        weights = (query @ key.mT * query.size(-1) ** -0.5).softmax(-1)
        x = x + self.projection((weights @ value).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    """A pre-norm transformer that returns its loss: `Transformer()(random_tokens()).backward()`."""

    def __init__(self, layers=6, width=128, heads=4, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.layers = nn.Sequential(*(Layer(width, heads, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, VOCABULARY)

    def forward(self, tokens):
        logits = self.output(self.norm(self.layers(self.embedding(tokens))))
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def random_tokens(batch=8, length=128, device=None):
    return torch.randint(VOCABULARY, (batch, length)).to(device)
