"""Check and measure burn-shard on a GPU whose machine has no network and no cargo.

    python benches/gpu_check.py pack gpu-check.tar.xz    # on a machine with cargo
    python -m tarfile -e gpu-check.tar.xz                # on the GPU's
    python gpu-check/benches/gpu_check.py run results.jsonl [STAGE...]

A run ends within nine minutes, and appends its results to the file as they come. A stage that
fails or runs out of time is reported, and the rest go on. A stage also fails if a fast path did
not run. `reference`, `race`, `large` and `profile` need torch and transformers.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import cuda_libraries
from gpu_machine import HERE, Machine, Result
from gpu_pack import pack
from gpu_stages import Stages

# In a default run each stage may take this share of the time, and what earlier ones have left.
DEFAULT_SHARES = {"smoke": 2, "nccl": 1, "kernels": 3, "reference": 3, "race": 9}
STAGES = (*DEFAULT_SHARES, "large", "offload", "sanitizer", "profile", "rates", "cases", "tests")
PEER_STAGES = ("race", "large")
# For killing the last stage, and for removing its files.
SPARE_SECONDS = 15


def shares(args: argparse.Namespace) -> dict[str, int]:
    if args.stages:
        return {name: 1 if name in ("smoke", "nccl") else 4 for name in args.stages}
    return {"race": 1} if args.peers_only else DEFAULT_SHARES


def results(args: argparse.Namespace, folder: Path) -> Iterator[Result]:
    deadline = time.monotonic()
    (folder / "cuda").mkdir()
    variables, found = cuda_libraries.gather(folder / "cuda")
    yield {"stage": "libraries", **found}
    binary = None if args.peers_only else args.binary.resolve()
    machine = Machine(binary, folder, variables, "cpu" if args.rehearse else "cuda")
    stages = Stages(machine, args.rehearse)
    plan = shares(args)
    for name, share in plan.items():
        start = time.monotonic()
        deadline += (60 * args.minutes - SPARE_SECONDS) * share / sum(plan.values())
        machine.deadline = deadline
        try:
            yield from ({"stage": name, **result} for result in getattr(stages, name)())
        except Exception as error:  # The loan is too short to lose the other stages.
            yield {"stage": name, "error": f"{type(error).__name__}: {error}", "passed": False}
        yield {"stage": name, "stage_seconds": time.monotonic() - start}


def give_up(*_: object) -> None:
    """A process that is stuck in the driver may outlive its kill."""
    print("FAILED: out of time, with a process that does not end", flush=True)
    os._exit(1)


def run(args: argparse.Namespace) -> bool:
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(60 * args.minutes - 1)
    failed, skipped = set(), set()
    with tempfile.TemporaryDirectory() as folder, args.results.open("a") as file:
        for result in results(args, Path(folder)):
            print(json.dumps(result), file=file, flush=True)
            shown = (f"{k} {v:.4g}" if type(v) is float else f"{k} {v}" for k, v in result.items())
            print(*shown, sep=", ", flush=True)
            if result.get("passed") is False:
                failed.add(result["stage"])
            if "skipped" in result:
                skipped.add(result["skipped"])
    for reason in sorted(skipped):
        print(f"SKIPPED: {reason}")
    print(f"FAILED: {', '.join(sorted(failed))}" if failed else "no stage failed")
    return not failed


def parse_args() -> argparse.Namespace:
    listing = "\n".join(f"  {name:10} {getattr(Stages, name).__doc__}" for name in STAGES)
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"stages:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    actions = parser.add_subparsers(dest="action", required=True)
    packer = actions.add_parser("pack")
    packer.add_argument("bundle", type=Path)
    packer.add_argument("--profile", default="gpu", help="cargo's: `release` for final figures")
    packer.add_argument("--tests", action="store_true", help="the programs of the stage `tests`")
    runner = actions.add_parser("run")
    runner.add_argument("results", type=Path)
    defaults = f"by default: {', '.join(DEFAULT_SHARES)}"
    runner.add_argument("stages", nargs="*", metavar="STAGE", help=defaults)
    runner.add_argument("--minutes", type=int, default=9, help="for the whole run")
    runner.add_argument("--binary", type=Path, default=HERE.parent / "measure")
    runner.add_argument("--peers-only", action="store_true", help="race them with no binary")
    runner.add_argument(
        "--rehearse",
        action="store_true",
        help="for the simulator: a tiny model, PyTorch on the CPU",
    )
    args = parser.parse_args()
    if args.action == "run":
        known = PEER_STAGES if args.peers_only else STAGES
        if not set(args.stages) <= set(known):
            parser.error(f"the stages are {', '.join(known)}")
        if args.minutes < 1:
            parser.error("--minutes must be at least 1")
        needs_binary = not args.peers_only and args.stages != ["tests"]
        if needs_binary and not os.access(args.binary, os.X_OK):
            parser.error(f"{args.binary} is no program: unpack a bundle, or give --peers-only")
    return args


def main() -> int:
    args = parse_args()
    return not (pack(args.bundle, args.profile, args.tests) if args.action == "pack" else run(args))


if __name__ == "__main__":
    sys.exit(main())
