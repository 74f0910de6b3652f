"""Run burn-shard and its peers on the GPU's machine, within a deadline."""

import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
TEST_PROGRAMS = ("backends", "burn_shard_kernels")
FAST_KERNELS = {"attention": "flash", "matmul": "cublas"}
# The warnings of a fast path that has given way to a plain one.
SLOW_PATHS = ("failed its check", "not on the library path", "NCCL does not", "cannot be cached")
STEPS = 12
SHOWN_CHARACTERS = 2000

Result = dict[str, Any]


@dataclass(frozen=True)
class Llama:
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int
    num_hidden_layers: int
    tie_word_embeddings: bool = True
    max_position_embeddings: int = 16384


@dataclass(frozen=True)
class Workload:
    model: Llama
    rows: int
    tokens: int

    def sizes(self) -> str:
        """As `measure` takes them."""
        widths = list(asdict(self.model).values())[:5]
        return ",".join(map(str, [self.rows, self.tokens, *widths]))


def shortened(text: str) -> str:
    """Both ends of a failure's output. CubeCL follows a compiler's message with the source."""
    if len(text) <= 2 * SHOWN_CHARACTERS:
        return text
    return f"{text[:SHOWN_CHARACTERS]}\n[...]\n{text[-SHOWN_CHARACTERS:]}"


@dataclass
class Machine:
    # `None` if only the peers are to run.
    binary: Path | None
    work: Path
    # The variables that lead burn-shard to CUDA's libraries. PyTorch finds its own.
    cuda: dict[str, str]
    peer_device: str
    deadline: float = field(default=0.0, init=False)

    @contextlib.contextmanager
    def within(self, share: float) -> Iterator[None]:
        """Brings the deadline forward to this share of the time that is left."""
        whole, now = self.deadline, time.monotonic()
        self.deadline = now + share * (whole - now)
        try:
            yield
        finally:
            self.deadline = whole

    def lines(self, *command: object, variables: Mapping[str, str] = {}) -> Iterator[str]:
        """A command's output as it comes. It is killed, with its children, at the deadline."""
        words = list(map(str, command))
        seconds = round(self.deadline - time.monotonic())
        if seconds < 1:
            raise TimeoutError(f"no time was left for {' '.join(words)}")
        limited = ["timeout", "--signal=KILL", str(seconds), *words]
        environment = os.environ | dict(variables)
        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            with subprocess.Popen(
                limited, env=environment, stdout=subprocess.PIPE, stderr=errors, text=True
            ) as child:
                assert child.stdout
                yield from map(str.strip, child.stdout)
            errors.seek(0)
            said = errors.read()
        if child.returncode:
            is_late = time.monotonic() >= self.deadline - 1
            ending = "ran out of time" if is_late else f"ended with {child.returncode}"
            raise RuntimeError(f"{' '.join(words)} {ending}: {shortened(said)}")
        for line in said.splitlines():
            if line.startswith("warning: ") and any(text in line for text in SLOW_PATHS):
                raise RuntimeError(f"a fast path did not run: {line}")
            if line.startswith(("warning: ", "error: ")):
                print(line, file=sys.stderr)

    def ours(self, *command: object) -> Iterator[str]:
        return self.lines(*command, variables=self.cuda)

    def measure(self, *arguments: object) -> Iterator[Result]:
        return map(json.loads, self.ours(self.binary, *arguments))

    def python(self, script: str, *arguments: object) -> list[Result]:
        lines = self.lines(sys.executable, HERE / script, *arguments)
        return [json.loads(line) for line in lines if line.startswith("{")]

    def model(self, llama: Llama) -> Path:
        """With random weights, made when a stage first needs it."""
        folder = self.work / f"llama-{llama.hidden_size}"
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            self.python("llama_reference.py", "write", partial, json.dumps(asdict(llama)))
            partial.rename(folder)
        return folder

    def inputs(self, load: Workload) -> tuple[Path, Path]:
        """The model, and random rows for it."""
        data = self.work / "rows.jsonl"
        draws, ids = random.Random(0), range(load.model.vocab_size)
        rows = (draws.choices(ids, k=load.tokens + 1) for _ in range(load.rows * STEPS))
        data.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
        return self.model(load.model), data

    def finetune(self, model: Path, data: Path, flags: str) -> tuple[list[Result], Result]:
        """The metrics and the summary of bf16 steps on one GPU, trained as the peers train."""
        flags += " --devices cuda:0 --precision bf16 --export-dtype bf16"
        flags += " --lr 1e-4 --schedule constant --clip 0 --no-shuffle --save-minutes 0"
        with tempfile.TemporaryDirectory(dir=self.work) as out:
            paths = ["--model", model, "--data", data, "--out", out]
            list(self.ours(self.binary, "burn-shard", "finetune", *paths, *flags.split()))
            lines = Path(out, "metrics.jsonl").read_text().splitlines()
            summary = json.loads(Path(out, "summary.json").read_text())
        if summary["kernels"] != FAST_KERNELS:
            raise RuntimeError(f"a fast path did not run: the kernels were {summary['kernels']}")
        return list(map(json.loads, lines)), summary
