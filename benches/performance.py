"""Measure burn-shard on the CPU beside its peers, and print the tables of docs/performance.md.

    cargo build --release --bin burn-shard --bin measure
    python benches/performance.py target/release/burn-shard [SECTION...]

That page says what each section measures and needs. The tables go to standard output as each
section ends, and progress to standard error.
"""

import argparse
import os
import sys
import tempfile
import time
from importlib.metadata import distributions
from pathlib import Path

import cpu_hosts
import cpu_models
import cpu_state
import cpu_steps
from runs import Bench

DEFAULT_SECTIONS = {
    "step": cpu_steps.step,
    "bf16": cpu_steps.bf16,
    "lora": cpu_state.lora,
    "autocast": cpu_models.autocast,
    "attention": cpu_models.attention,
    "checkpoints": cpu_state.checkpoints,
    "overhead": cpu_steps.overhead,
    "offload": cpu_state.offload,
}
SECTIONS = DEFAULT_SECTIONS | {
    "variants": cpu_steps.variants,
    "long-rows": cpu_steps.long_rows,
    "large-lora": cpu_state.large_lora,
    "large-offload": cpu_state.large_offload,
    "hosts": cpu_hosts.hosts,
    "controller": cpu_hosts.controller,
}
PEERS = ("torch", "transformers", "deepspeed", "peft", "bitsandbytes")
INSTRUCTION_SETS = {
    "avx2": "AVX2",
    "avx512f": "AVX-512",
    "avx512_bf16": "AVX-512 BF16",
    "amx_bf16": "AMX",
}


def machine() -> str:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    info = {key.strip(): value.strip() for key, _, value in lines}
    processor = info.get("model name", "an unknown processor")
    if "cpu family" in info:
        processor += f" (family {info['cpu family']}, model {info['model']})"
    flags = info.get("flags", "").split()
    features = [name for flag, name in INSTRUCTION_SETS.items() if flag in flags]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    installed = {package.name: package.version for package in distributions()}
    peers = [f"{name} {installed[name]}" for name in PEERS if name in installed]
    return (
        f"The machine has {len(os.sched_getaffinity(0))} cores of {processor}, with"
        f" {', '.join([*features, f'and {memory:.0f} GiB of memory'])}."
        f" The peers are {', '.join(peers)}."
    )


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binary", type=Path, help="a built burn-shard, with `measure` beside it")
    optional = [name for name in SECTIONS if name not in DEFAULT_SECTIONS]
    parser.add_argument(
        "sections",
        nargs="*",
        metavar="SECTION",
        default=list(DEFAULT_SECTIONS),
        help=f"by default: {', '.join(DEFAULT_SECTIONS)}; the others: {', '.join(optional)}",
    )
    parser.add_argument("--model", help="a hub id or folder, in place of each section's model")
    parser.add_argument(
        "--turns", type=int, default=3, help="runs of each engine, where a section takes a median"
    )
    args = parser.parse_intermixed_args()
    if not set(args.sections) <= set(SECTIONS):
        parser.error(f"choose among {', '.join(SECTIONS)}")
    if args.turns < 1:
        parser.error("--turns must be at least 1")
    for program in (args.binary, args.binary.with_name("measure")):
        if not program.is_file():
            parser.error(f"build {program} first")
    return args


def main() -> None:
    args = parse_args()
    print(f"<!-- machine -->\n\n{machine()}\n\n<!-- end -->\n", flush=True)
    failed = []
    for name in args.sections:
        start = time.monotonic()
        paragraphs: list[str] = []
        with tempfile.TemporaryDirectory() as scratch:
            bench = Bench(args.binary.absolute(), args.model, args.turns, Path(scratch))
            try:
                for paragraph in SECTIONS[name](bench):
                    paragraphs.append(paragraph)
            except RuntimeError as error:
                print(error, file=sys.stderr)
                failed.append(name)
        text = "\n\n".join(paragraphs)
        print(f"<!-- {name} -->\n\n{text}\n\n<!-- end -->\n", flush=True)
        print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
