"""The sections of performance.py on how a model's state is held: LoRA, checkpoints, offloading."""

import contextlib
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from runs import (
    HERE,
    MODEL,
    ROWS,
    TOKENS,
    Bench,
    Step,
    comparison,
    finetune,
    peer,
    peer_step,
    run,
    table,
    take_turns,
)

SMOLLM2_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOLLM2_1_7B_SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "tie_word_embeddings": True,
}
LLAMA_3B_SHAPE = {
    "vocab_size": 128256,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
FLAGS = "--devices cpu:2 --recompute"
LORA_RANK = 8
LORA_FLAGS = f"{FLAGS} --lora-rank {LORA_RANK}"
OFFLOAD_TOKENS = 256


def peft(model: object, steps: int, weights: str) -> Step:
    sizes = [LORA_RANK, ROWS, TOKENS, steps]
    process = run(sys.executable, HERE / "peft_bench.py", model, weights, *sizes, "--recompute")
    report = json.loads(process.output.splitlines()[-1])
    return Step(report["step_seconds"], process.peak_mib)


def nf4(bench: Bench, model: object, steps: int) -> str:
    flags = f"{LORA_FLAGS} --quantize nf4"
    engines = {
        "burn-shard": partial(finetune, bench.binary, model, ROWS, TOKENS, steps, flags),
        "PEFT with bitsandbytes": partial(peft, model, steps, "nf4"),
    }
    return comparison("NF4", take_turns(engines, 1))


def disk_bytes(*folders: Path) -> int:
    """Count a file with several links once."""
    files = (path.stat() for folder in folders for path in folder.iterdir())
    return sum({file.st_ino: file.st_size for file in files}.values())


def lora(bench: Bench) -> Iterator[str]:
    model = bench.model or SMOLLM2_360M
    steps = 4
    ours = partial(finetune, bench.binary, model, ROWS, TOKENS, steps)
    engines = {
        "burn-shard": partial(ours, LORA_FLAGS),
        "PEFT, fp32": partial(peft, model, steps, "f32"),
        "burn-shard, `--precision bf16`": partial(ours, f"{LORA_FLAGS} --precision bf16"),
        "PEFT, bf16 weights and products": partial(peft, model, steps, "bf16"),
    }
    yield comparison("LoRA", take_turns(engines, 1))
    yield nf4(bench, model, steps)

    out = bench.scratch / "out"
    paths = ["--model", model, "--data", HERE.parent / "examples/data/train.jsonl", "--out", out]
    flags = f"{LORA_FLAGS} --steps 2 --batch-size 2 --save-every 1"
    run(bench.binary, "finetune", *paths, *flags.split())
    first = disk_bytes(out / "checkpoints/step-1")
    added = disk_bytes(out / "checkpoints/step-1", out / "checkpoints/step-2") - first
    adapter = (out / "adapter/adapter_model.safetensors").stat().st_size
    yield (
        f"The first checkpoint takes {first / 1e6:.0f} MB. The second adds {added / 1e6:.1f} MB,"
        f" which is {added / adapter:.2f} times the adapter's {adapter / 1e6:.1f} MB."
    )


def large_lora(bench: Bench) -> Iterator[str]:
    yield nf4(bench, bench.model or bench.random_llama(LLAMA_3B_SHAPE), steps=2)


def checkpoints(bench: Bench) -> Iterator[str]:
    model = bench.model or MODEL
    saved, enlarged, out = (bench.scratch / name for name in ("saved", "enlarged", "out"))
    dcp = peer(model, ROWS, TOKENS, 2, "--engine fsdp2 --ranks 2")
    saves = bench.measure("saves", model, saved)
    joined = run(bench.binary, "consolidate", saved, out)
    shutil.rmtree(out)
    bench.measure("enlarge", saved, enlarged)
    joined_large = run(bench.binary, "consolidate", enlarged, out)

    def row(name: str, ours: float, theirs: float, digits: int) -> list[str]:
        return [name, f"{ours:,.{digits}f}", f"{theirs:,.{digits}f}", f"{ours / theirs:.2f}"]

    rows = [
        row("A synced save, seconds", saves["synced"], dcp["save_synced_seconds"], 2),
        row("Consolidation, seconds", joined.seconds, dcp["consolidate_process_seconds"], 2),
        row("Consolidation, MiB", joined.peak_mib, dcp["consolidate_peak_rss_mib"], 0),
    ]
    yield table(["", "burn-shard", "DCP", "Ratio"], rows)
    yield (
        f"Consolidating ten times the weights takes {joined_large.peak_mib:.0f} MiB. A background"
        f" save pauses training for {1e3 * saves['pause']:.0f} ms, and the step beside it takes"
        f" {saves['step_beside'] / saves['step_alone']:.1f} times as long as usual."
    )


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
        return (
            f"The spill file grew to {self.size / 1e9:.1f} GB, of which at most"
            f" {self.cached / 2**20:.0f} MiB was in the page cache."
        )


def disk_rates(file: Path) -> str:
    blocks = 2048

    def rate(*operands: str) -> str:
        seconds = run("dd", *operands, "bs=4M", f"count={blocks}").seconds
        return f"{blocks * 4 * 2**20 / seconds / 1e9:.2f} GB/s"

    write = ["if=/dev/zero", f"of={file}", "oflag=direct", "conv=notrunc,fsync"]
    first = rate(*write)
    again = rate(*write)
    read = rate(f"if={file}", "of=/dev/null", "iflag=direct")
    file.unlink()
    return f"On this disk, `dd` writes {first}, overwrites {again} and reads {read}."


def offload(bench: Bench) -> Iterator[str]:
    workload = (bench.model or SMOLLM2_360M, ROWS, OFFLOAD_TOKENS, 3)
    spill = SpillFile(bench.scratch)
    flags = f"{FLAGS} --offload {bench.scratch} --memory-limit 768MiB"
    ours = partial(finetune, bench.binary, *workload)
    engines = {
        "burn-shard, `--offload DIR --memory-limit 768MiB`": partial(ours, flags, spill.look),
        "burn-shard, resident": partial(ours, FLAGS),
    }
    results = take_turns(engines, 2)
    bits = {step.bits for steps in results.values() for step in steps}
    if len(bits) > 1:
        raise RuntimeError("offloading changed the losses or the final weights")
    flags = f"--engine deepspeed --ranks 2 --recompute --offload {bench.scratch}/peer"
    deepspeed = {"DeepSpeed ZeRO-3, offloaded to NVMe": partial(peer_step, *workload, flags)}
    yield comparison("Engine", results | take_turns(deepspeed, 1))
    shutil.rmtree(bench.scratch / "peer")
    yield f"{spill} {disk_rates(bench.scratch / 'rate')}"


def large_offload(bench: Bench) -> Iterator[str]:
    model = bench.model or bench.random_llama(SMOLLM2_1_7B_SHAPE)
    spill = SpillFile(bench.scratch)
    flags = f"{FLAGS} --offload {bench.scratch} --memory-limit 2.5GiB"
    step = finetune(bench.binary, model, ROWS, OFFLOAD_TOKENS, 2, flags, spill.look)
    yield f"A step takes {step.seconds:.1f} s, and the run {step.peak_mib:,.0f} MiB. {spill}"
