"""The stages of gpu_check.py. Each yields its results as they come."""

import contextlib
import json
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
TESTS = HERE.parent / "tests"
STEPS = 12
# The first steps compile kernels and reserve memory, and our last one takes reports.
TIMED = slice(2, -1)
FAST_KERNELS = {"attention": "flash", "matmul": "cublas"}
TEST_PROGRAMS = ("suite", "burn_shard_kernels")
# Relative. Both sides round to bf16, at other places.
TOLERANCES = {"loss": 0.005, "grad_norm": 0.03}

Result = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    rows: int
    tokens: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int
    num_hidden_layers: int

    def config(self) -> dict[str, int]:
        sizes = {k: v for k, v in vars(self).items() if k not in ("rows", "tokens")}
        return sizes | {"tie_word_embeddings": True}

    def sizes(self, rows: int) -> str:
        """As `measure` takes them."""
        return ",".join(map(str, [rows, *list(vars(self).values())[1:-1]]))


LLAMA_1B = Workload(4, 1024, 2048, 8192, 32, 8, 128256, 16)
TINY = Workload(2, 70, 128, 192, 2, 1, 500, 2)


@contextlib.contextmanager
def gpu_memory(result: Result) -> Iterator[None]:
    """Sets `gpu_mib` to the most that the driver saw in use, with allocators' reserves."""
    if not shutil.which("nvidia-smi"):
        yield
        return
    query = ["--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0", "--loop-ms=100"]
    with tempfile.TemporaryFile("w+") as samples:
        sampler = subprocess.Popen(["nvidia-smi", *query], stdout=samples)
        try:
            yield
        finally:
            sampler.send_signal(signal.SIGINT)
            sampler.wait()
        samples.seek(0)
        result["gpu_mib"] = max((int(s) for s in samples.read().split() if s.isdigit()), default=0)


@dataclass
class Stages:
    binary: Path
    workload: Workload
    work: Path
    # The variables that lead burn-shard to CUDA's libraries. PyTorch finds its own.
    cuda: dict[str, str]
    peer_device: str
    deadline: float = field(default=0.0, init=False)

    def lines(self, *command: object, is_ours: bool = True) -> Iterator[str]:
        """A command's output as it comes. It is killed, with its children, at the deadline."""
        seconds = max(1, round(self.deadline - time.monotonic()))
        limited = ["timeout", "--signal=KILL", str(seconds), *map(str, command)]
        environment = os.environ | (self.cuda if is_ours else {})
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
            raise RuntimeError(f"{' '.join(limited[3:])} {ending}: {said[-3000:]}")
        for line in said.splitlines():
            if is_ours and line.startswith(("warning", "error")):
                print(line, file=sys.stderr)

    def measure(self, *arguments: object) -> Iterator[Result]:
        return map(json.loads, self.lines(self.binary, *arguments))

    def python(self, script: str, *arguments: object) -> list[Result]:
        lines = self.lines(sys.executable, HERE / script, *arguments, is_ours=False)
        return [json.loads(line) for line in lines]

    def inputs(self) -> tuple[Path, Path]:
        """The random model and its rows, made when a stage first needs them."""
        model, data, load = self.work / "model", self.work / "rows.jsonl", self.workload
        if not data.exists():
            self.python("llama_reference.py", "write", model, json.dumps(load.config()))
            draws, ids = random.Random(0), range(load.vocab_size)
            rows = (draws.choices(ids, k=load.tokens + 1) for _ in range(load.rows * STEPS))
            data.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
        return model, data

    def finetune(self, steps: int) -> tuple[list[Result], Result]:
        """The metrics and the summary of bf16 steps on one GPU, trained as the peers train."""
        model, data = self.inputs()
        flags = f"--devices cuda:0 --precision bf16 --batch-size {self.workload.rows}"
        flags += f" --steps {steps} --lr 1e-4 --schedule constant --clip 0 --no-shuffle"
        with tempfile.TemporaryDirectory(dir=self.work) as out:
            paths = ["--model", model, "--data", data, "--out", out]
            list(self.lines(self.binary, "burn-shard", "finetune", *paths, *flags.split()))
            lines = Path(out, "metrics.jsonl").read_text().splitlines()
            return list(map(json.loads, lines)), json.loads(Path(out, "summary.json").read_text())

    def kernels(self) -> Iterator[Result]:
        """Each kernel in bf16, on one row of the real size, against the CPU."""
        return self.measure("errors", self.workload.sizes(rows=1))

    def reference(self) -> Iterator[Result]:
        """The loss and the gradient norm of three bf16 steps, against PyTorch's."""
        ours, summary = self.finetune(steps=3)
        yield {"kernels": summary["kernels"], "passed": summary["kernels"] == FAST_KERNELS}
        theirs = self.python("llama_reference.py", "steps", *self.inputs(), self.workload.rows, 3)
        for got, want in zip(ours, theirs, strict=True):
            for key, limit in TOLERANCES.items():
                passed = abs(got[key] / want[key] - 1) <= limit
                yield {"step": got["step"], key: got[key], "pytorch": want[key], "passed": passed}

    def race(self) -> Iterator[Result]:
        """The step's time and memory beside FSDP2's, eager and compiled."""
        load, (model, _) = self.workload, self.inputs()
        ours: Result = {"engine": "burn-shard"}
        with gpu_memory(ours):
            metrics, summary = self.finetune(STEPS)
        ours["seconds"] = statistics.median(step["seconds"] for step in metrics[TIMED])
        ours["tensor_mib"] = summary["members"][0]["peak_bytes"] / 2**20
        yield ours | {"kernels": summary["kernels"]}

        flags = f"--engine fsdp2 --device {self.peer_device} --bf16 --no-save --steps {STEPS}"
        flags += f" --batch-size {load.rows} --seq-len {load.tokens}"
        for engine, more in (("FSDP2", []), ("FSDP2, compiled", ["--compile"])):
            theirs: Result = {"engine": engine}
            with gpu_memory(theirs):
                [peer] = self.python("peer_bench.py", "--model", model, *flags.split(), *more)
            theirs |= {"seconds": peer["step_seconds"], "tensor_mib": peer["peak_cuda_mib"]}
            ratios = {"our_throughput": theirs["seconds"] / ours["seconds"]}
            for key in ("tensor_mib", "gpu_mib"):
                if theirs.get(key):
                    ratios[f"our_share_of_{key}"] = ours[key] / theirs[key]
            yield theirs | ratios

    def profile(self) -> Iterator[Result]:
        """A step's launches and their time, by kernel."""
        with tempfile.TemporaryDirectory(dir=self.work) as out:
            yield from self.measure("profile", *self.inputs(), out, self.workload.rows)

    def rates(self) -> Iterator[Result]:
        """Each kernel's share of the copy bandwidth, or its arithmetic a second."""
        return self.measure("rates", self.workload.sizes(self.workload.rows))

    def cases(self) -> Iterator[Result]:
        """The recorded cases, on three members that share a GPU, and on two GPUs if there are."""
        cases = TESTS / "cases/cases.json"

        def check(devices: str, name: str) -> Result:
            command = [sys.executable, TESTS / "reference/check.py", cases, "--devices", devices]
            said = []
            try:
                for line in self.lines(*command, "--only", name, "--", self.binary, "burn-shard"):
                    said.append(line)
            except RuntimeError as error:
                return {"devices": devices, "case": (said or [str(error)])[0], "passed": False}
            return {"devices": devices, "case": said[0], "passed": True}

        meshes = ["cuda:0,0,0", *(["cuda:0,1"] if self.opens("cuda:1") else [])]
        names = [case["name"] for case in json.loads(cases.read_text())]
        # Their time goes into compiling kernels, which each does on one core.
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            checks = [pool.submit(check, devices, name) for devices in meshes for name in names]
            yield from (done.result() for done in as_completed(checks))

    def tests(self) -> Iterator[Result]:
        """The Rust tests that take a CUDA device, with the conformance of every op."""

        def check(program: Path, name: str) -> Result:
            try:
                list(self.lines(program, "--exact", name, "--nocapture"))
            except RuntimeError as error:
                return {"test": name, "error": str(error), "passed": False}
            return {"test": name, "passed": True}

        listing = ["cuda::", "--list", "--format=terse"]
        if self.workload is TINY:
            listing += ["--skip", "conformance"]  # Far too slow on the simulator.
        # A process compiles one kernel at a time, so each test gets its own.
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            checks = [
                pool.submit(check, program, line.removesuffix(": test"))
                for program in map(self.binary.with_name, TEST_PROGRAMS)
                for line in self.lines(program, *listing)
            ]
            yield from (done.result() for done in as_completed(checks))

    def opens(self, devices: str) -> bool:
        """A dry run opens the devices, and does little else."""
        paths = ["--model", TESTS / "cases/llama", "--data", TESTS / "cases/tokens.jsonl"]
        flags = ["--out", self.work / "dry-run", "--devices", devices, "--dry-run"]
        try:
            list(self.lines(self.binary, "burn-shard", "finetune", *paths, *flags))
        except RuntimeError:
            return False
        return True
