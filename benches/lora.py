"""Measure LoRA fine-tunes, beside transformers with PEFT.

    python benches/lora.py [PART...]

It builds the release binaries first. The Python that runs it needs torch, transformers, peft and
bitsandbytes, and the temporary folder 25 GB of room. The workload is LoRA of rank 8 on every linear
layer in the blocks, with recomputation, on 4 rows of 128 tokens.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from runs import HERE, Step, build, finetune, run

ROWS, TOKENS, RANK = 4, 128, 8
FLAGS = f"--devices cpu:2 --recompute --lora-rank {RANK}"
SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# The shape of Llama 3.2 3B.
LARGE = {
    "vocab_size": 128256,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}


def disk_bytes(*folders: Path) -> int:
    """Count a file with several links once."""
    files = (path.stat() for folder in folders for path in folder.iterdir())
    return sum({file.st_ino: file.st_size for file in files}.values())


class Comparison:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.binary = build("build", "--release", "--package", "burn-shard-cli")["burn-shard"]

    def compare(self, model: object, steps: int, flags: str, peers: list[str]) -> None:
        ours = finetune(self.binary, model, ROWS, TOKENS, steps, f"{FLAGS} {flags}")
        print(f"burn-shard {flags}: {ours}", flush=True)
        for weights in peers:
            sizes = [RANK, ROWS, TOKENS, steps, "--recompute"]
            process = run(sys.executable, HERE / "peft_bench.py", model, weights, *sizes)
            report = json.loads(process.output.splitlines()[-1])
            peer = Step(report["step_seconds"], process.peak_mib)
            print(f"  PEFT, {weights}: {peer}; ours is {ours.over(peer)}", flush=True)

    def small(self) -> None:
        self.compare(SMALL, 4, "", ["f32", "bf16"])
        self.compare(SMALL, 4, "--quantize nf4", ["nf4"])

    def large(self) -> None:
        model = self.folder / "llama"
        run(sys.executable, HERE / "llama_reference.py", "write", model, json.dumps(LARGE))
        self.compare(model, 2, "--quantize nf4", ["nf4"])

    def checkpoints(self) -> None:
        data, out = HERE.parent / "examples/data/train.jsonl", self.folder / "out"
        flags = f"{FLAGS} --steps 2 --batch-size 2 --save-every 1"
        run(self.binary, "finetune", "--model", SMALL, "--data", data, "--out", out, *flags.split())
        first, second = (out / f"checkpoints/step-{step}" for step in (1, 2))
        added = disk_bytes(first, second) - disk_bytes(first)
        adapter = (out / "adapter/adapter_model.safetensors").stat().st_size
        print(f"the first takes {disk_bytes(first) / 1e6:.1f} MB, the second {added / 1e6:.1f} MB,")
        print(f"which is {added / adapter:.2f} times the adapter's {adapter / 1e6:.1f} MB")


def main() -> None:
    parts = ["small", "large", "checkpoints"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default, all: {parts}")
    args = parser.parse_args()
    if not set(args.parts) <= set(parts):
        parser.error(f"choose among {', '.join(parts)}")
    with tempfile.TemporaryDirectory() as folder:
        comparison = Comparison(Path(folder))
        for part in args.parts or parts:
            print(f"\n# {part}", flush=True)
            getattr(comparison, part)()


if __name__ == "__main__":
    main()
