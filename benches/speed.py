"""Print a step's time and memory on the CPU beside FSDP2, DeepSpeed and plain PyTorch.

    python benches/speed.py

It builds the release binaries first. The Python that runs it needs torch, transformers and
deepspeed, and a C++ compiler for torch.compile. The workload is a full fine-tune on 4 rows of 128
tokens. The engines take turns, since a shared machine's speed drifts.
"""

import argparse
import json
import random
import statistics
import sys
from importlib.metadata import version
from pathlib import Path

from runs import Step, build, finetune, peer, run

ROWS, TOKENS = 4, 128
SHORTEST, LONGEST = 20, 250

FP32, BF16 = "burn-shard, `cpu:2`", "with `--precision bf16`"
PADDED, PACKED = f"on rows of {SHORTEST} to {LONGEST} tokens", "on those, with `--pack`"
EAGER, AUTOCAST, FSDP2 = "PyTorch, unsharded", "with autocast to bf16", "FSDP2, two ranks"
COMPILED = "with `torch.compile`"
OURS = {FP32: "", BF16: "--precision bf16", PADDED: "", PACKED: "--pack"}
PEERS = {
    EAGER: "--engine single",
    COMPILED: "--engine single --compile",
    AUTOCAST: "--engine single --bf16",
    FSDP2: "--engine fsdp2 --ranks 2",
    "DeepSpeed ZeRO-3, two ranks": "--engine deepspeed --ranks 2",
}


def uneven_lengths(steps: int) -> list[int]:
    """Rows of any length, of which each step has as many tokens as in even rows."""
    draws = random.Random(0)
    lengths: list[int] = []
    while len(lengths) < ROWS * steps:
        batch = [draws.randint(SHORTEST, LONGEST) for _ in range(ROWS)]
        if sum(batch) == ROWS * TOKENS:
            lengths += batch
    return lengths


def processor() -> tuple[str, list[str]]:
    """Its name, and those of its instruction sets that matter to a product."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    info = {key.strip(): value.strip() for key, _, value in lines}
    flags = info.get("flags", "").split()
    wanted = ("avx2", "avx512f", "avx512_bf16", "amx_bf16")
    return info.get("model name", "unknown"), [flag for flag in wanted if flag in flags]


class Race:
    def __init__(self, model: str, steps: int) -> None:
        self.model, self.steps = model, steps
        self.binaries = build("build", "--release", "--workspace")
        self.turns: dict[str, list[Step]] = {name: [] for name in OURS | PEERS}
        self.peak, self.operations = 0.0, 0

    def take_turn(self) -> None:
        peak = json.loads(run(self.binaries["measure"], "peak").output)
        self.peak = max(self.peak, peak["flops"])
        for name, steps in list(self.turns.items()):
            try:
                steps.append(self.ours(name) if name in OURS else self.theirs(name))
                print(f"{name}: {steps[-1]}", file=sys.stderr)
            except RuntimeError as error:
                if name != COMPILED:
                    raise
                print(f"The model does not compile: {error}")
                del self.turns[name]

    def ours(self, name: str) -> Step:
        lengths = uneven_lengths(self.steps) if name in (PADDED, PACKED) else []
        binary, flags = self.binaries["burn-shard"], f"--devices cpu:2 --no-shuffle {OURS[name]}"
        return finetune(binary, self.model, ROWS, TOKENS, self.steps, flags, lengths=lengths)

    def theirs(self, name: str) -> Step:
        result = peer(self.model, ROWS, TOKENS, self.steps, f"{PEERS[name]} --no-save")
        self.operations = result["step_operations"]
        return Step(result["step_seconds"], result["train_peak_rss_mib"])

    def seconds(self, name: str) -> float:
        return statistics.median(step.seconds for step in self.turns[name])

    def memory(self, name: str) -> float:
        return statistics.median(step.peak_mib for step in self.turns[name])

    def print_engines(self) -> None:
        print("\n| Engine | Seconds | Range | MiB | Share of the peak rate |")
        print("|---|---|---|---|---|")
        for name, steps in self.turns.items():
            times, seconds = [step.seconds for step in steps], self.seconds(name)
            print(
                f"| {name} | {seconds:.2f} | {min(times):.2f} to {max(times):.2f}"
                f" | {self.memory(name):,.0f} | {self.operations / seconds / self.peak:.0%} |"
            )

    def print_aims(self, has_bf16: bool) -> None:
        def time(name: str, other: str) -> float:
            return self.seconds(name) / self.seconds(other)

        speed = time(FSDP2, FP32)
        limits = [
            ("Step time, of unsharded PyTorch's", time(FP32, EAGER), 0.85),
            ("Peak memory, of FSDP2's", self.memory(FP32) / self.memory(FSDP2), 0.38),
            ("bf16 step time, of our fp32's", time(BF16, FP32), 0.65 if has_bf16 else 1),
            ("bf16 step time, of autocast's", time(BF16, AUTOCAST), 1),
            ("Packed rows' step time, of even rows'", time(PACKED, FP32), 1.15),
        ]
        aims = [("Speed, of FSDP2's", speed, "At least 2.2", speed >= 2.2)]
        aims += [(what, ratio, f"At most {most}", ratio <= most) for what, ratio, most in limits]
        print("\n| | Measured | Aim | Met |\n|---|---|---|---|")
        for what, ratio, aim, is_met in aims:
            print(f"| {what} | {ratio:.3g} | {aim} | {'Yes' if is_met else '**No**'} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    if args.steps < 2 or args.turns < 1:
        parser.error("it takes at least two steps and one turn")
    peers = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "deepspeed"))
    race = Race(args.model, args.steps)
    for _ in range(args.turns):
        race.take_turn()
    name, flags = processor()
    print(f"{name}, with {', '.join(flags)}; {peers}")
    print(
        f"A step is {race.operations / 1e9:.0f} GFLOP, and the peak {race.peak / 1e9:.0f} GFLOP/s."
    )
    race.print_engines()
    race.print_aims(has_bf16=any("bf16" in flag for flag in flags))


if __name__ == "__main__":
    main()
