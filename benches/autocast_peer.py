"""Train the models of measure/autocast.rs in PyTorch, on the same data, and print the losses.

    python benches/autocast_peer.py encoder|resnet f32|bf16 SEED WEIGHTS

It first writes the seed's initial weights to the file, under the names that Burn gives them.
"""

import json
import math
import statistics
import sys
import time
from itertools import pairwise

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

STEPS = 20
CLASSES = 1000
WIDTH = 256
HEADS = 4


def numbers(shape: tuple[int, ...], step: int) -> Tensor:
    count = math.prod(shape)
    indices = torch.arange(count * step, count * (step + 1)) + 12_345
    return (indices * indices % 1_000_003 % CLASSES).reshape(shape)


def group(**modules: nn.Module) -> nn.ModuleDict:
    return nn.ModuleDict(modules)


def encoder() -> nn.ModuleDict:
    def layer() -> nn.ModuleDict:
        projections = ("query", "key", "value", "output")
        return group(
            mha=group(**{name: nn.Linear(WIDTH, WIDTH) for name in projections}),
            pwff=group(linear_inner=nn.Linear(WIDTH, 1024), linear_outer=nn.Linear(1024, WIDTH)),
            norm_1=nn.LayerNorm(WIDTH),
            norm_2=nn.LayerNorm(WIDTH),
        )

    return group(
        embedding=nn.Embedding(CLASSES, WIDTH),
        encoder=group(layers=nn.ModuleList(layer() for _ in range(6))),
        head=nn.Linear(WIDTH, CLASSES),
    )


def encoder_loss(model: nn.ModuleDict, step: int) -> Tensor:
    ids = numbers((6, 128), step)
    x = model.embedding(ids)
    for layer in model.encoder.layers:
        projections = (layer.mha.query, layer.mha.key, layer.mha.value)
        q, k, v = (own(x).unflatten(2, (HEADS, -1)).transpose(1, 2) for own in projections)
        context = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = layer.norm_1(x + layer.mha.output(context))
        inner = functional.gelu(layer.pwff.linear_inner(x))
        x = layer.norm_2(x + layer.pwff.linear_outer(inner))
    return functional.cross_entropy(model.head(x.flatten(0, 1)), ids.flatten() // 8)


def resnet() -> nn.ModuleDict:
    def normed(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Sequential:
        layers = nn.Sequential()
        layers.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        layers.norm = nn.BatchNorm2d(outputs)
        return layers

    def block(inputs: int, outputs: int) -> nn.ModuleDict:
        return group(
            first=normed(inputs, outputs, 3, outputs // inputs),
            second=normed(outputs, outputs, 3, 1),
            shortcut=nn.Identity() if inputs == outputs else normed(inputs, outputs, 1, 2),
        )

    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    return group(
        stem=normed(3, 64, 7, 2),
        blocks=nn.ModuleList(block(*pair) for pair in pairwise(widths)),
        head=nn.Linear(512, CLASSES),
    )


def resnet_loss(model: nn.ModuleDict, step: int) -> Tensor:
    images = numbers((12, 3, 96, 96), step) / 500 - 1
    x = functional.max_pool2d(model.stem(images).relu(), 3, 2, 1)
    for block in model.blocks:
        x = (block.shortcut(x) + block.second(block.first(x).relu())).relu()
    return functional.cross_entropy(model.head(x.mean((2, 3))), numbers((12,), step) // 100)


def main() -> None:
    name, dtype, seed, path = sys.argv[1:]
    torch.manual_seed(int(seed))
    make, loss_of = {"encoder": (encoder, encoder_loss), "resnet": (resnet, resnet_loss)}[name]
    model = make()
    weights = model.state_dict().items()
    save_file({key: value for key, value in weights if value.is_floating_point()}, path)

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0, fused=True)
    losses, seconds = [], []
    for step in range(STEPS):
        start = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bf16"):
            loss = loss_of(model, step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
    print(json.dumps({"losses": losses, "seconds": statistics.median(seconds)}))


if __name__ == "__main__":
    main()
