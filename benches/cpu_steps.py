"""The sections of performance.py that time the main workload and the engine."""

import random
from collections.abc import Callable, Iterator
from functools import partial

from runs import (
    MODEL,
    ROWS,
    STEPS,
    TOKENS,
    Bench,
    Step,
    comparison,
    finetune,
    median,
    peer_step,
    table,
    take_turns,
)

SHORTEST = 20
LONGEST = 250
TWO_MEMBERS = "burn-shard, `cpu:2`"


def uneven_lengths(steps: int) -> list[int]:
    """Return random row lengths that add up, in each step, to the main workload's tokens."""
    draws = random.Random(0)
    lengths: list[int] = []
    while len(lengths) < ROWS * steps:
        batch = [draws.randint(SHORTEST, LONGEST) for _ in range(ROWS)]
        if sum(batch) == ROWS * TOKENS:
            lengths += batch
    return lengths


def ours(
    bench: Bench, flags: str, rows: int = ROWS, tokens: int = TOKENS, uneven: bool = False
) -> Callable[[], Step]:
    steps = STEPS if rows * tokens == ROWS * TOKENS else 3
    lengths = uneven_lengths(steps) if uneven else []
    workload = (bench.model or MODEL, rows, tokens, steps)
    return partial(finetune, bench.binary, *workload, f"--no-shuffle {flags}", lengths=lengths)


def theirs(bench: Bench, flags: str) -> Callable[[], Step]:
    return partial(peer_step, bench.model or MODEL, ROWS, TOKENS, STEPS, flags)


def step(bench: Bench) -> Iterator[str]:
    engines = {
        TWO_MEMBERS: ours(bench, "--devices cpu:2"),
        "FSDP2, two ranks": theirs(bench, "--engine fsdp2 --ranks 2"),
        "DeepSpeed ZeRO-3, two ranks": theirs(bench, "--engine deepspeed --ranks 2"),
        "PyTorch, unsharded": theirs(bench, "--engine single"),
    }
    results = take_turns(engines, bench.turns)
    yield comparison(f"fp32, median of {bench.turns}", results)
    operations = results["PyTorch, unsharded"][0].operations
    peak = max(bench.measure("peak")["flops"] for _ in range(bench.turns))
    share = operations / median(results[TWO_MEMBERS]).seconds / peak
    yield (
        f"A step is {operations / 1e9:.0f} GFLOP, so burn-shard reaches {share:.0%} of the"
        f" processor's peak fp32 rate of {peak / 1e9:.0f} GFLOP/s."
    )


def bf16(bench: Bench) -> Iterator[str]:
    engines = {
        f"{TWO_MEMBERS}, `--precision bf16`": ours(bench, "--devices cpu:2 --precision bf16"),
        "PyTorch, unsharded, with autocast": theirs(bench, "--engine single --bf16"),
    }
    yield comparison(f"bf16, median of {bench.turns}", take_turns(engines, bench.turns))


def variants(bench: Bench) -> Iterator[str]:
    engines = {
        TWO_MEMBERS: ours(bench, "--devices cpu:2"),
        "`plain`, with no mesh": ours(bench, "--devices plain"),
        "`cpu:1`": ours(bench, "--devices cpu:1"),
        "`cpu:8`": ours(bench, "--devices cpu:8"),
        "`cpu:8`, four times the rows": ours(bench, "--devices cpu:8", rows=4 * ROWS),
        "Ten times the rows": ours(bench, "--devices cpu:2", rows=10 * ROWS),
        f"Rows of {SHORTEST} to {LONGEST} tokens": ours(bench, "--devices cpu:2", uneven=True),
        "The same rows, with `--pack`": ours(bench, "--devices cpu:2 --pack", uneven=True),
        "`--shard optimizer`": ours(bench, "--devices cpu:2 --shard optimizer"),
        "`--perturb fgm`": ours(bench, "--devices cpu:2 --perturb fgm"),
    }
    yield comparison(f"fp32, median of {bench.turns}", take_turns(engines, bench.turns))
    # This needs a C++ compiler, and its failure must not take the first table with it.
    engines = {
        TWO_MEMBERS: ours(bench, "--devices cpu:2"),
        "PyTorch, unsharded, with `torch.compile`": theirs(bench, "--engine single --compile"),
    }
    yield comparison(f"fp32, median of {bench.turns}", take_turns(engines, bench.turns))


def long_rows(bench: Bench) -> Iterator[str]:
    engines = {
        TWO_MEMBERS: ours(bench, "--devices cpu:2", rows=2, tokens=1024),
        "With `--recompute`": ours(bench, "--devices cpu:2 --recompute", rows=2, tokens=1024),
    }
    yield comparison("2 rows of 1,024 tokens", take_turns(engines, 1))
    shares = []
    for rows, members in ((1, 4), (2, 4), (3, 2)):
        alone = bench.measure("long-rows", bench.model or MODEL, rows, 1)
        shared = bench.measure("long-rows", bench.model or MODEL, rows, members)
        busiest = max(shared["activations"]) * members / alone["activations"][0]
        losses = [f"{result['loss']:.6f}" for result in (shared, alone)]
        shares.append([rows, members, f"{busiest:.3f}", *losses])
    busiest_title = "The busiest member's activations, relative to an even share"
    yield table(["Rows", "Members", busiest_title, "Loss", "Loss on one member"], shares)


def overhead(bench: Bench) -> Iterator[str]:
    lstm = bench.measure("small-ops")
    yield (
        f"The LSTM runs {lstm['ops']:,} ops a step. On `cpu:2` each takes"
        f" {1e6 * lstm['mesh'] / lstm['ops']:.1f} µs, and a step takes"
        f" {lstm['mesh'] / lstm['plain']:.1f} times as long as on a plain device."
    )
    members = (2, 4, 8, 16, 32, 64)
    plans = [bench.measure("planning", count) for count in members]
    steps = {"first": "Planning the first step, ms", "later": "A later step, from the cache, ms"}
    rows = ([name, *(f"{1e3 * plan[key]:.2f}" for plan in plans)] for key, name in steps.items())
    yield table(["Members", *members], rows)
