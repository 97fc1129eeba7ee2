"""The networks of `unchanged` in PyTorch, under torch.compile.

They have the same layers and sizes but weights of their own, so their results are not compared.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.programs import inputs


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float, is_causal: bool) -> None:
        super().__init__()
        self.heads, self.dropout, self.is_causal = heads, dropout, is_causal
        self.mix = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.feed = nn.Sequential(
            *(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh")),
            *(nn.Linear(4 * width, width), nn.Dropout(dropout)),
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.mix(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, None, self.dropout, self.is_causal)
        x = x + self.project(mixed.transpose(1, 2).flatten(2))
        return x + self.feed(x)


def _training(model: nn.Module, x: Tensor, labels: Tensor, optimiser: Any) -> Callable[[], Any]:
    torch.compiler.reset()
    loss = torch.compile(lambda: F.cross_entropy(model(x).flatten(0, -2), labels.flatten()))
    updates = optimiser(model.parameters(), lr=1e-3, fused=True)

    def step() -> Any:
        updates.zero_grad()
        (value := loss()).backward()
        updates.step()
        return value.detach().numpy()

    return step


def _transformer(words: int, width: int, layers: int, *block: Any) -> nn.Sequential:
    blocks = (_Block(width, *block) for _ in range(layers))
    return nn.Sequential(
        nn.Embedding(words, width), *blocks, nn.LayerNorm(width), nn.Linear(width, words)
    )


def encoder(items: int, steps: int, dropout: float = 0) -> Callable[[], Any]:
    model = _transformer(
        inputs.VOCABULARY, inputs.WIDTH, inputs.LAYERS, inputs.HEADS, dropout, False
    )
    tokens, labels = torch.randint(inputs.VOCABULARY, (2, items, steps))
    return _training(model, tokens, labels, torch.optim.AdamW)


def encoder_with_dropout(items: int, steps: int) -> Callable[[], Any]:
    return encoder(items, steps, 0.1)


def gpt2(items: int, steps: int) -> Callable[[], Any]:
    model: Any = _transformer(50257, 768, 6, 12, 0.0, True)
    model[-1].weight = model[0].weight
    nn.init.normal_(model[0].weight, std=0.05)
    tokens, labels = torch.randint(50257, (2, items, steps))
    return _training(model, tokens, labels, torch.optim.SGD)


def perceptron(items: int, steps: int) -> Callable[[], Any]:
    model = nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    )
    return _training(model, torch.randn(items, 64), torch.randint(10, (items,)), torch.optim.AdamW)


def convolutional(items: int, steps: int) -> Callable[[], Any]:
    stages = [
        (nn.Conv2d(*pair, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2)) for pair in ((3, 16), (16, 32))
    ]
    model = nn.Sequential(*stages[0], *stages[1], nn.Flatten(), nn.Linear(2 * steps**2, 10))
    images = torch.randn(items, 3, steps, steps)
    return _training(model, images, torch.randint(10, (items,)), torch.optim.AdamW)


def attention(tokens: int, size: int, is_causal: bool = False) -> Callable[[], Any]:
    """PyTorch's own fused kernel, and its gradient. There is nothing to compile."""
    q, k, v = operands = [torch.randn(1, 4, tokens, size, requires_grad=True) for _ in range(3)]

    def step() -> Any:
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
        return torch.autograd.grad(((mixed - 1) ** 2).mean(), operands)[0].numpy()

    return step
