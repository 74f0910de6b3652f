"""Measure burn-shard on the CPU beside itself, and its checkpoints beside PyTorch's DCP.

    python benches/compare.py [PART...]

It builds the release binaries first. The Python that runs it needs torch and transformers, and
the checkpoint part needs 15 GB in the temporary folder. The workload is a full fp32 fine-tune on
4 rows of 128 tokens.
"""

import argparse
import functools
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from runs import Step, build, finetune, peer, run

ROWS, TOKENS = 4, 128


class Comparison:
    def __init__(self, model: str, steps: int) -> None:
        self.model, self.steps = model, steps
        self.binaries = build("build", "--release", "--workspace")

    def ours(self, flags: str, rows: int = ROWS, tokens: int = TOKENS) -> Step:
        steps = self.steps if rows * tokens == ROWS * TOKENS else 3
        result = finetune(self.binaries["burn-shard"], self.model, rows, tokens, steps, flags)
        print(f"{flags}, {rows} x {tokens} tokens: {result}", flush=True)
        return result

    @functools.cached_property
    def two_members(self) -> Step:
        return self.ours("--devices cpu:2")

    @functools.cached_property
    def fsdp2(self) -> dict[str, Any]:
        return peer(self.model, ROWS, TOKENS, self.steps, "--engine fsdp2 --ranks 2")

    def overhead(self) -> None:
        """The differences are smaller than a shared machine's drift, so the runs take turns."""
        runs: dict[str, list[Step]] = {"plain": [], "cpu:1": [], "cpu:2": []}
        for _ in range(3):
            for devices, results in runs.items():
                results.append(self.ours(f"--devices {devices}"))
        medians = {
            devices: sorted(results, key=lambda step: step.seconds)[1]
            for devices, results in runs.items()
        }
        plain = medians.pop("plain")
        for devices, median in medians.items():
            print(f"  {devices} beside plain: {median.over(plain)}")

    def lstm(self) -> None:
        step = json.loads(run(self.binaries["measure"], "small-ops").output)
        print(f"{step['ops']} ops a step: {1e6 * step['mesh'] / step['ops']:.1f} µs each on cpu:2")
        print(f"  beside plain: {step['mesh'] / step['plain']:.1f} of the time")

    def planning(self) -> None:
        for members in (2, 4, 8, 16, 32, 64):
            step = json.loads(run(self.binaries["measure"], "planning", members).output)
            first, later = 1e3 * step["first"], 1e3 * step["later"]
            print(f"{members} members: {first:.2f} ms for a first step, {later:.2f} for a later")

    def rows(self) -> None:
        def measure(rows: int, members: int) -> Any:
            process = run(self.binaries["measure"], "long-rows", self.model, rows, members)
            return json.loads(process.output)

        for rows, members in ((1, 4), (2, 4), (3, 2)):
            alone, shared = measure(rows, 1), measure(rows, members)
            busiest = max(shared["activations"]) * members / alone["activations"][0]
            print(
                f"{rows} on cpu:{members}: the busiest holds {busiest:.3f} of its share,"
                f" and the loss is {shared['loss']:.6f} for {alone['loss']:.6f}"
            )

    def collectives(self) -> None:
        binary = self.binaries["burn-shard"]
        summary = finetune(binary, self.model, 8, TOKENS, 3, "--devices cpu:8").summary
        print("{collectives_per_step} a step, of {bytes_moved_per_step} bytes".format(**summary))

    def scaling(self) -> None:
        base = self.two_members
        print(f"  beside 4 rows: {self.ours('--devices cpu:2', rows=10 * ROWS).over(base)}")
        print(f"  beside cpu:2: {self.ours('--devices cpu:8').over(base)}")
        print(f"  beside cpu:2 on 4 rows: {self.ours('--devices cpu:8', rows=4 * ROWS).over(base)}")

    def methods(self) -> None:
        base = self.two_members
        for flags in ("--perturb fgm", "--shard optimizer"):
            print(f"  beside a full step: {self.ours(f'--devices cpu:2 {flags}').over(base)}")

    def recompute(self) -> None:
        kept = self.ours("--devices cpu:2", rows=2, tokens=1024)
        recomputed = self.ours("--devices cpu:2 --recompute", rows=2, tokens=1024)
        print(f"  beside keeping activations: {recomputed.over(kept)}")

    def checkpoint(self) -> None:
        measure, command, dcp = self.binaries["measure"], self.binaries["burn-shard"], self.fsdp2
        with tempfile.TemporaryDirectory() as folder:
            small, large, out = (Path(folder, name) for name in ("small", "large", "out"))
            saves = json.loads(run(measure, "saves", self.model, small).output)
            theirs = dcp["save_synced_seconds"]
            for name in ("synced", "pause"):
                print(
                    f"{name}: {saves[name]:.3f} s, {saves[name] / theirs:.3f} of DCP's {theirs} s"
                )
            print(
                "a step beside a save: {step_beside:.2f} s, alone {step_alone:.2f} s".format(
                    **saves
                )
            )

            theirs, peak = dcp["consolidate_process_seconds"], dcp["consolidate_peak_rss_mib"]
            ours = run(command, "consolidate", small, out)
            print(f"consolidation by DCP: {Step(theirs, peak)}")
            print(f"consolidation: {Step(ours.seconds, ours.peak_mib)}")
            print(f"  beside DCP: {Step(ours.seconds, ours.peak_mib).over(Step(theirs, peak))}")
            shutil.rmtree(out)
            run(measure, "enlarge", small, large)
            ours = run(command, "consolidate", large, out)
            print(f"consolidation of ten times the weights: {Step(ours.seconds, ours.peak_mib)}")


def main() -> None:
    parts = ["overhead", "lstm", "planning", "rows", "collectives"]
    parts += ["scaling", "methods", "recompute", "checkpoint"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default, all: {parts}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=6)
    args = parser.parse_args()
    if not set(args.parts) <= set(parts):
        parser.error(f"choose among {', '.join(parts)}")
    comparison = Comparison(args.model, args.steps)
    for part in args.parts or parts:
        print(f"\n# {part}", flush=True)
        getattr(comparison, part)()


if __name__ == "__main__":
    main()
