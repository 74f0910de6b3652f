"""Run burn-shard and its peers as processes of their own, and measure them. Needs Linux."""

import hashlib
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent

# Called with a process's id, ten times a second while it runs.
Watch = Callable[[int], None]


@dataclass(frozen=True)
class Process:
    output: str
    seconds: float
    peak_mib: float


@dataclass(frozen=True)
class Step:
    """The median step after the first, and the peak resident memory of all processes."""

    seconds: float
    peak_mib: float
    # Our `summary.json`.
    summary: dict[str, Any] = field(default_factory=dict)
    # A hash of our losses, norms and final weights.
    bits: str = ""

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak_mib:.0f} MiB"

    def over(self, other: "Step") -> str:
        time_ratio, memory = self.seconds / other.seconds, self.peak_mib / other.peak_mib
        return f"{time_ratio:.2f} of the time, {memory:.2f} of the memory"


def run(*command: object, watch: Watch | None = None) -> Process:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        child = subprocess.Popen([str(part) for part in command], stdout=output, stderr=errors)
        while watch and not os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            watch(child.pid)
            time.sleep(0.1)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if child.returncode:
            raise RuntimeError(f"{child.args!r} failed:\n{output.read()}{errors.read()[-3000:]}")
        return Process(output.read(), seconds, usage.ru_maxrss / 1024)


def peer(
    model: object, rows: int, tokens: int, steps: int, flags: str, launcher: Sequence[object] = ()
) -> dict[str, Any]:
    sizes = ["--batch-size", rows, "--seq-len", tokens, "--steps", steps]
    script = [sys.executable, HERE / "peer_bench.py"]
    process = run(*launcher, *script, "--model", model, *sizes, *flags.split())
    return dict(json.loads(process.output))


def finetune(
    binary: Path,
    model: object,
    rows: int,
    tokens: int,
    steps: int,
    flags: str,
    watch: Watch | None = None,
    launcher: Sequence[object] = (),
    lengths: Sequence[int] = (),
) -> Step:
    """Train as the peers do: on random tokens, with as many inputs a row, and with no clip.

    `lengths` has each row's number of inputs, if they differ.
    """
    with tempfile.TemporaryDirectory() as folder:
        data, out, draws = Path(folder, "rows.jsonl"), Path(folder, "out"), random.Random(0)
        lengths = lengths or [tokens] * (rows * steps)
        ids = ([draws.randrange(256) for _ in range(length + 1)] for length in lengths)
        data.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in ids))
        paths = ["--model", model, "--data", data, "--out", out]
        sizes = ["--batch-size", rows, "--steps", steps, "--lr", "1e-4", "--clip", 0]
        flags += " --save-minutes 0"
        process = run(*launcher, binary, "finetune", *paths, *sizes, *flags.split(), watch=watch)
        lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        seconds = statistics.median(line["seconds"] for line in lines[1:])
        bits = hashlib.sha256(repr([(line["loss"], line["grad_norm"]) for line in lines]).encode())
        for path in sorted(out.glob("model/*.safetensors")):
            with path.open("rb") as file:
                bits.update(hashlib.file_digest(file, "sha256").digest())
        summary = json.loads((out / "summary.json").read_text())
        return Step(seconds, process.peak_mib, summary, bits.hexdigest())


def build(*arguments: str) -> dict[str, Path]:
    """Run a cargo command, and return the executables that it made by their target's name."""
    cargo = [
        shutil.which("cargo") or "cargo",
        *arguments,
        "--message-format=json-render-diagnostics",
    ]
    output = subprocess.run(cargo, cwd=HERE.parent, check=True, stdout=subprocess.PIPE).stdout
    messages = (json.loads(line) for line in output.splitlines())
    return {m["target"]["name"]: Path(m["executable"]) for m in messages if m.get("executable")}


def with_mpi() -> Path:
    """Build the command for several hosts."""
    return build("build", "--release", "--workspace", "--features=burn-shard-cli/mpi")["burn-shard"]
