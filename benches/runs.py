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
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent

# The main workload.
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = 4
TOKENS = 128
STEPS = 6

# Called with a process's id, ten times a second while it runs.
Watch = Callable[[int], None]


@dataclass(frozen=True)
class Bench:
    """What every section of performance.py is given."""

    binary: Path
    # A model to train in place of the section's own.
    model: str | None
    turns: int
    # An empty folder, which is removed after the section.
    scratch: Path

    def measure(self, *arguments: object) -> Any:
        """Run the `measure` program that was built beside the binary, and return its result."""
        return json.loads(run(self.binary.with_name("measure"), *arguments).output)

    def random_llama(self, shape: Mapping[str, object]) -> Path:
        folder = self.scratch / "llama"
        run(sys.executable, HERE / "llama_reference.py", "write", folder, json.dumps(shape))
        return folder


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
    # A hash of our losses, norms and final weights.
    bits: str = ""
    # The floating-point operations of a peer's step.
    operations: int = 0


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


def peer_step(
    model: object, rows: int, tokens: int, steps: int, flags: str, launcher: Sequence[object] = ()
) -> Step:
    report = peer(model, rows, tokens, steps, f"{flags} --no-save", launcher)
    operations = report["step_operations"]
    return Step(report["step_seconds"], report["train_peak_rss_mib"], operations=operations)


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
        return Step(seconds, process.peak_mib, bits.hexdigest())


def take_turns(engines: Mapping[str, Callable[[], Step]], turns: int) -> dict[str, list[Step]]:
    """Run the engines one after another, `turns` times over, since a machine's speed drifts."""
    results: dict[str, list[Step]] = {name: [] for name in engines}
    for _ in range(turns):
        for name, train in engines.items():
            step = train()
            results[name].append(step)
            print(f"{name}: {step.seconds:.2f} s, {step.peak_mib:.0f} MiB", file=sys.stderr)
    return results


def median(steps: Sequence[Step]) -> Step:
    seconds = statistics.median(step.seconds for step in steps)
    return Step(seconds, statistics.median(step.peak_mib for step in steps))


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


def comparison(title: str, results: Mapping[str, Sequence[Step]]) -> str:
    """Return a table of each engine's medians, and of their ratios to the first engine's."""
    first = median(next(iter(results.values())))
    rows = []
    for name, steps in results.items():
        middle = median(steps)
        times = [step.seconds for step in steps]
        spread = f" ({min(times):.2f} to {max(times):.2f})" if len(times) > 1 else ""
        figures = [f"{middle.seconds:.2f}{spread}", f"{middle.peak_mib:,.0f}"]
        ratios = [middle.seconds / first.seconds, middle.peak_mib / first.peak_mib]
        rows.append([name, *figures, *(f"{ratio:.2f}" for ratio in ratios)])
    return table([title, "Seconds", "MiB", "Relative time", "Relative memory"], rows)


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
