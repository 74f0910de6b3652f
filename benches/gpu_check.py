"""Check and measure burn-shard on a GPU, from prebuilt binaries and without a network.

    python benches/gpu_check.py build BINARIES    # on any machine with cargo
    python benches/gpu_check.py run BINARIES      # on the GPU's, in a copy of the repository

It runs the kernel and conformance tests, the recorded cases on one member, on two that share a
GPU and on two GPUs if there are, each kernel's share of the copy bandwidth, and bf16 steps of a
random Llama of 1B parameters beside FSDP2. Only that last part needs torch and transformers.
A part that fails or runs out of its time is reported, and the rest goes on.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from runs import HERE, build, finetune, peer, run

BINARIES = ("burn-shard", "measure", "suite", "burn_shard_kernels")
TESTS = HERE.parent / "tests"
ROWS, TOKENS, STEPS = 4, 1024, 6
# The shape of Llama 3.2 1B.
LLAMA = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
WRITE_LLAMA = """
import json, sys, torch, transformers
with torch.device("cuda"):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**json.loads(sys.argv[1])))
model.bfloat16().save_pretrained(sys.argv[2])
"""


def copy_binaries(folder: Path, backend: str, profile: str) -> None:
    flags = ["--workspace", "--features", backend, "--profile", profile]
    built = build("test", "--no-run", *flags) | build("build", *flags)
    folder.mkdir(parents=True, exist_ok=True)
    for name in BINARIES:
        shutil.copy(built[name], folder / name)


def side_by_side(commands: dict[str, list[object]], seconds: float) -> bool:
    """Most of these tests' time goes into compiling kernels, which other cores can do meanwhile."""
    deadline, passed = time.monotonic() + seconds, True
    with tempfile.TemporaryDirectory() as folder:
        logs = {name: Path(folder, str(index)) for index, name in enumerate(commands)}
        children = {}
        for name, command in commands.items():
            with logs[name].open("w") as log:
                children[name] = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        for name, child in children.items():
            try:
                code = child.wait(max(0.0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                child.kill()
                code = child.wait()
            output = logs[name].read_text().strip()
            good = code == 0 and " 0 passed" not in output
            passed &= good
            print(f"{name}: {output.splitlines()[-1] if good else 'FAILED' + output[-4000:]}")
    return passed


def correctness(binaries: Path, backend: str, gpus: int, seconds: float) -> bool:
    commands: dict[str, list[object]] = {
        "kernels": [binaries / "burn_shard_kernels", f"tests::{backend}::"],
        "conformance": [binaries / "suite", f"conformance::{backend}::", "optimizer::"],
    }
    for devices in [f"{backend}:{indices}" for indices in ("0", "0,0", "0,1")[: 1 + min(gpus, 2)]]:
        check = [sys.executable, TESTS / "reference/check.py", TESTS / "cases/cases.json"]
        commands[devices] = [*check, "--devices", devices, "--", binaries / "burn-shard"]
    return side_by_side(commands, seconds)


def bandwidth(binaries: Path, backend: str, rows: int) -> bool:
    result = json.loads(run(binaries / "measure", "bandwidth", f"{backend}:0", rows).output)
    print(f"copy: {result['copy_bytes_per_second'] / 1e9:.1f} GB/s; layers in {result['dtype']}")
    for kernel, share in result["shares"].items():
        print(f"{kernel}: {share:.0%} of that")
    return True


def throughput(binaries: Path, gpus: int) -> bool:
    ranks = min(gpus, 2)
    with tempfile.TemporaryDirectory() as model:
        run(sys.executable, "-c", WRITE_LLAMA, json.dumps(LLAMA), model)
        flags = f"--devices cuda:{','.join(map(str, range(ranks)))} --precision bf16"
        ours = finetune(binaries / "burn-shard", model, ROWS, TOKENS, STEPS, flags)
        print(f"burn-shard: {ROWS * TOKENS / ours.seconds:.0f} tokens/s", flush=True)
        flags = f"--engine fsdp2 --ranks {ranks} --device cuda --bf16 --no-save --timeout 90"
        theirs = peer(model, ROWS, TOKENS, STEPS, flags)
    print(f"FSDP2: {theirs['tokens_per_second']:.0f} tokens/s")
    print(f"ratio: {theirs['step_seconds'] / ours.seconds:.2f}")
    return True


def count_gpus(binaries: Path, backend: str) -> int:
    """0, 1 or 2. A dry run opens the devices, and does little else."""
    paths = ["--model", TESTS / "cases/llama", "--data", TESTS / "cases/tokens.jsonl"]
    with tempfile.TemporaryDirectory() as out:
        dry_run = [binaries / "burn-shard", "finetune", *paths, "--out", out, "--dry-run"]
        for index in range(2):
            try:
                run(*dry_run, "--devices", f"{backend}:{index}")
            except RuntimeError as error:
                print(str(error).splitlines()[-1])
                return index
    return 2


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=("build", "run"))
    parser.add_argument("binaries", type=Path)
    parser.add_argument("--backend", choices=("cuda", "wgpu"), default="cuda")
    parser.add_argument("--profile", default="release", help="cargo's, for build")
    parser.add_argument("--test-seconds", type=float, default=300, help="the tests' time limit")
    parser.add_argument("--rows", type=int, default=256, help="of 128 tokens, for the bandwidth")
    args = parser.parse_args()
    binaries, backend = args.binaries.resolve(), args.backend
    if args.action == "build":
        copy_binaries(binaries, backend, args.profile)
        return 0
    gpus = count_gpus(binaries, backend)
    if not gpus:
        return 1
    parts: dict[str, Callable[[], bool]] = {
        "correctness": lambda: correctness(binaries, backend, gpus, args.test_seconds),
        "bandwidth": lambda: bandwidth(binaries, backend, args.rows),
    }
    if backend == "cuda":
        parts["throughput"] = lambda: throughput(binaries, gpus)
    passed = True
    for name, part in parts.items():
        print(f"\n# {name}", flush=True)
        try:
            passed &= part()
        except RuntimeError as error:
            print(f"FAILED: {error}")
            passed = False
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
