"""The sections of performance.py that measure Burn's own layers on a mesh."""

import json
import statistics
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from runs import HERE, Bench, run, table

MODELS = {"encoder": "`TransformerEncoder`", "resnet": "ResNet-18"}
DTYPES = ("f32", "bf16")

# The results of one seed's runs, by dtype.
Runs = dict[str, Any]


def loss_error(seeds: Sequence[Runs]) -> str:
    """Return the mean relative difference between a step's losses in bf16 and in fp32."""
    pairs = (zip(runs["bf16"]["losses"], runs["f32"]["losses"], strict=True) for runs in seeds)
    return f"{statistics.mean(abs(half / full - 1) for own in pairs for half, full in own):.3%}"


def seconds(seeds: Sequence[Runs]) -> str:
    medians = (statistics.median(runs[dtype]["seconds"] for runs in seeds) for dtype in DTYPES)
    return " / ".join(f"{median:.2f}" for median in medians)


def autocast(bench: Bench) -> Iterator[str]:
    weights = bench.scratch / "weights.safetensors"
    columns = []
    for model in MODELS:
        ours: list[Runs] = []
        peers: list[Runs] = []
        for seed in range(bench.turns):
            peer = [sys.executable, HERE / "autocast_peer.py", model]
            peers.append({d: json.loads(run(*peer, d, seed, weights).output) for d in DTYPES})
            ours.append({d: bench.measure("autocast", model, d, weights) for d in DTYPES})
            first = [runs[-1]["f32"]["losses"][0] for runs in (ours, peers)]
            if abs(first[0] / first[1] - 1) > 1e-4:
                raise RuntimeError(f"the {model} is not PyTorch's: the first losses are {first}")
        full, half = (ours[0][dtype]["bytes"] for dtype in DTYPES)
        ratios = [f"{half[key] / full[key]:.2f}" for key in ("saved", "peak", "moved")]
        columns.append([*ratios, *map(loss_error, (ours, peers)), *map(seconds, (ours, peers))])
    names = (
        "Activations kept for the backward pass, of fp32's",
        "Activations at a member's peak, of fp32's",
        "Traffic, of fp32's",
        "A loss's mean distance from fp32's",
        "The same under PyTorch's autocast",
        "Seconds a step, fp32 / bf16",
        "The same in PyTorch, unsharded",
    )
    yield table(["bf16 on `cpu:3`", *MODELS.values()], zip(names, *columns, strict=True))


def attention(bench: Bench) -> Iterator[str]:
    ops = {"burn": "Burn's `attention`", "fused": "`ops::attention`"}
    turns = [{op: bench.measure("attention", op) for op in ops} for _ in range(bench.turns)]
    times = {op: statistics.median(turn[op]["seconds"] for turn in turns) for op in ops}
    peaks = {op: turns[0][op]["peak"] / 2**20 for op in ops}
    rows = []
    for op, name in ops.items():
        ratios = (f"{figures[op] / figures['burn']:.2f}" for figures in (times, peaks))
        rows.append([name, f"{times[op]:.3f}", f"{peaks[op]:.1f}", *ratios])
    yield table(["On `cpu:3`", "Seconds", "MiB a member", "Relative time", "Relative memory"], rows)
