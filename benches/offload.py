"""Measure fine-tunes whose state is on the disk, beside the same runs in memory.

    python benches/offload.py [PART...]

It builds the release binaries first, and needs `dd` and util-linux's `fincore`. The Python that
runs it needs torch, transformers and deepspeed, which compiles against libaio at its first run. The
temporary folder must be on a disk, with 50 GB free. The workload is a full fp32 fine-tune with
`--recompute`, on `cpu:2` and 4 rows of 256 tokens.
"""

import argparse
import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from runs import HERE, Step, build, finetune, peer, run

ROWS, TOKENS = 4, 256
FLAGS = "--devices cpu:2 --recompute"
SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# The shape of SmolLM2-1.7B.
LARGE = {
    "vocab_size": 49152,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "tie_word_embeddings": True,
}


class SpillFile:
    """The largest size of a process's spill file, and the most of it in the page cache."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.size = self.cached = 0
        self.next_look = 0.0

    def look(self, pid: int) -> None:
        if time.monotonic() < self.next_look:
            return
        self.next_look = time.monotonic() + 2
        # The file has no name, and the process may close any handle or end meanwhile.
        with contextlib.suppress(FileNotFoundError, subprocess.CalledProcessError):
            for handle in Path(f"/proc/{pid}/fd").iterdir():
                if handle.readlink().parent == self.folder:
                    fincore = ["fincore", "-b", "--noheadings", "--output=SIZE,RES", str(handle)]
                    output = subprocess.run(fincore, check=True, capture_output=True).stdout
                    size, cached = map(int, output.split())
                    self.size, self.cached = max(self.size, size), max(self.cached, cached)
                    return

    def __str__(self) -> str:
        return f"a file of {self.size / 1e9:.1f} GB, with {self.cached / 2**20:.0f} MiB cached"


class Comparison:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.binary = build("build", "--release", "--workspace")["burn-shard"]

    def ours(self, model: object, steps: int, flags: str) -> Step:
        spill = SpillFile(self.folder)
        result = finetune(self.binary, model, ROWS, TOKENS, steps, f"{FLAGS} {flags}", spill.look)
        print(f"{flags or 'resident'}: {result}", *[spill] * bool(flags), sep="; ", flush=True)
        return result

    def disk(self) -> None:
        file, blocks = self.folder / "rate", 2048
        write = ["if=/dev/zero", f"of={file}", "oflag=direct", "conv=notrunc,fsync"]
        read = [f"if={file}", "of=/dev/null", "iflag=direct"]
        for name, operands in (("first write", write), ("overwrite", write), ("read", read)):
            seconds = run("dd", *operands, "bs=4M", f"count={blocks}").seconds
            print(f"{name}: {blocks * 4 * 2**20 / seconds / 1e9:.2f} GB/s", flush=True)
        file.unlink()

    def small(self) -> None:
        """A shared machine drifts, so the runs take turns."""
        for _ in range(2):
            resident = self.ours(SMALL, 3, "")
            offloaded = self.ours(SMALL, 3, f"--offload {self.folder} --memory-limit 768MiB")
            bits = "the same" if offloaded.bits == resident.bits else "OTHER"
            print(f"  beside resident: {offloaded.over(resident)}, {bits} bits", flush=True)
        flags = f"--engine deepspeed --ranks 2 --recompute --no-save --offload {self.folder}/peer"
        result = peer(SMALL, ROWS, TOKENS, 3, flags)
        shutil.rmtree(self.folder / "peer")
        deepspeed = Step(result["step_seconds"], result["train_peak_rss_mib"])
        print(f"DeepSpeed: {deepspeed}\n  ours beside it: {offloaded.over(deepspeed)}", flush=True)

    def large(self) -> None:
        model = self.folder / "llama"
        run(sys.executable, HERE / "llama_reference.py", "write", model, json.dumps(LARGE))
        self.ours(model, 2, f"--offload {self.folder} --memory-limit 2.5GiB")
        shutil.rmtree(model)


def main() -> None:
    parts = ["disk", "small", "large"]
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
