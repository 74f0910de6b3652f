"""Check and measure burn-shard on a GPU whose machine has no network and no cargo.

    python benches/gpu_check.py pack gpu-check.tar.xz    # on a machine with cargo
    tar xf gpu-check.tar.xz                              # on the GPU's
    python gpu-check/benches/gpu_check.py run results.jsonl [STAGE...]

Each stage ends within eight minutes, and appends its results to the file as they come. One that
fails or runs out of time is reported, and the rest go on. `reference`, `race` and `profile` need
torch and transformers.
"""

import argparse
import json
import lzma
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import cuda_libraries
from gpu_stages import HERE, LLAMA_1B, TEST_PROGRAMS, TINY, Result, Stages
from runs import build

ROOT = HERE.parent
STAGES = ("kernels", "reference", "race", "profile", "rates", "cases", "tests")
STAGE_SECONDS = 450
MAX_BUNDLE_MIB = 60


def pack(bundle: Path) -> bool:
    flags = ["--release", "--bin=measure", "--tests"]
    flags += [f"--package=burn-shard-{name}" for name in ("benches", "kernels", "tests")]
    flags += [f"--features=burn-shard-{name}/cuda" for name in ("benches", "tests")]
    flags += ["--config=profile.release.package.burn-shard-tests.opt-level=0"]
    has_llvm = Path("/usr/bin/llvm-config-22").exists()
    built = build("build", *flags, wrapper=ROOT / ".ci/debian-llvm" if has_llvm else None)
    # The programs have most of their code in common, so the window spans two of them.
    window = [{"id": lzma.FILTER_LZMA2, "preset": 6, "dict_size": 256 << 20}]
    with (
        tempfile.TemporaryDirectory() as folder,
        lzma.open(bundle, "wb", filters=window) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as archive,
    ):
        for name in ("measure", *TEST_PROGRAMS):
            stripped = Path(folder, name)
            subprocess.run(["strip", built[name], "-o", stripped], check=True)
            archive.add(stripped, f"gpu-check/{name}")
        for path in (*HERE.glob("*.py"), ROOT / "tests/reference/check.py", ROOT / "tests/cases"):
            archive.add(path, Path("gpu-check", path.relative_to(ROOT)))
    mib = bundle.stat().st_size / 2**20
    print(f"{bundle}: {mib:.1f} MiB, of at most {MAX_BUNDLE_MIB}")
    return mib < MAX_BUNDLE_MIB


def results(args: argparse.Namespace, folder: Path) -> Iterator[Result]:
    (folder / "cuda").mkdir()
    variables, found = cuda_libraries.gather(folder / "cuda")
    yield {"stage": "libraries", **found}
    workload, peer_device = (TINY, "cpu") if args.rehearse else (LLAMA_1B, "cuda")
    stages = Stages(args.binary.resolve(), workload, folder, variables, peer_device)
    for name in args.stages or STAGES:
        start = time.monotonic()
        stages.deadline = start + STAGE_SECONDS
        try:
            yield from ({"stage": name, **result} for result in getattr(stages, name)())
        except Exception as error:  # The loan is too short to lose the other stages.
            yield {"stage": name, "error": f"{type(error).__name__}: {error}", "passed": False}
        yield {"stage": name, "stage_seconds": time.monotonic() - start}


def run(args: argparse.Namespace) -> bool:
    failed = set()
    with tempfile.TemporaryDirectory() as folder, args.results.open("a") as file:
        for result in results(args, Path(folder)):
            print(json.dumps(result), file=file, flush=True)
            shown = (f"{k} {v:.4g}" if type(v) is float else f"{k} {v}" for k, v in result.items())
            print(*shown, sep=", ", flush=True)
            if result.get("passed") is False:
                failed.add(result["stage"])
    print(f"FAILED: {', '.join(sorted(failed))}" if failed else "every stage passed")
    return not failed


def main() -> int:
    listing = "\n".join(f"  {name:10} {getattr(Stages, name).__doc__}" for name in STAGES)
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"stages:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("pack").add_argument("bundle", type=Path)
    runner = actions.add_parser("run")
    runner.add_argument("results", type=Path)
    runner.add_argument("stages", nargs="*", metavar="STAGE", help="by default, all")
    runner.add_argument("--binary", type=Path, default=ROOT / "measure", help="a built `measure`")
    runner.add_argument(
        "--rehearse",
        action="store_true",
        help="for the simulator: a tiny model, PyTorch on the CPU",
    )
    args = parser.parse_args()
    if args.action == "pack":
        return not pack(args.bundle)
    if not set(args.stages) <= set(STAGES):
        parser.error(f"the stages are {', '.join(STAGES)}")
    if not os.access(args.binary, os.X_OK):
        parser.error(f"{args.binary} is no program: unpack a bundle, or give --binary")
    return not run(args)


if __name__ == "__main__":
    sys.exit(main())
