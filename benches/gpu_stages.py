"""The stages of gpu_check.py. Each yields its results as they come."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

import gpu_race
from gpu_machine import HERE, TEST_PROGRAMS, Llama, Machine, Result, Workload
from gpu_race import Race

TESTS = HERE.parent / "tests"
# A model and its rows that need no PyTorch.
RECORDED = (TESTS / "cases/llama", TESTS / "cases/tokens.jsonl")
# Relative. Both sides round to bf16, at other places.
TOLERANCES = {"loss": 0.005, "grad_norm": 0.03}

LLAMA_1B = Llama(2048, 8192, 32, 8, 128256, 16)
LLAMA_8B = Llama(4096, 14336, 32, 8, 128256, 32, tie_word_embeddings=False)
TINY = Llama(128, 192, 2, 1, 500, 2)


@dataclass
class Stages:
    machine: Machine
    is_rehearsal: bool

    def workload(self, model: Llama = LLAMA_1B, rows: int = 4, tokens: int = 1024) -> Workload:
        if self.is_rehearsal:
            return Workload(TINY, min(rows, 2), 6 + tokens // 32)
        return Workload(model, rows, tokens)

    def smoke(self) -> Iterator[Result]:
        """The programs load, a mesh is made, and a tiny step takes cuBLAS and flash attention."""
        listing = self.machine.lines("ldd", self.machine.binary)
        if missing := [line for line in listing if "not found" in line]:
            raise RuntimeError(f"`measure` lacks shared libraries: {missing}")
        [step], summary = self.machine.finetune(*RECORDED, "--steps 1")
        yield {"loss": step["loss"], "kernels": summary["kernels"], "passed": True}

    def nccl(self) -> Iterator[Result]:
        """NCCL's collectives against the CPU, on a group of all the GPUs, even if that is one."""
        return self.machine.measure("nccl")

    def kernels(self) -> Iterator[Result]:
        """Each kernel in bf16, on one row of the real size, against the CPU."""
        return self.machine.measure("errors", self.workload(rows=1).sizes())

    def reference(self) -> Iterator[Result]:
        """The loss and the gradient norm of three bf16 steps, against PyTorch's."""
        load = self.workload()
        inputs = self.machine.inputs(load)
        ours, _ = self.machine.finetune(*inputs, f"--batch-size {load.rows} --steps 3")
        theirs = self.machine.python("llama_reference.py", "steps", *inputs, load.rows, 3)
        for got, want in zip(ours, theirs, strict=True):
            for key, limit in TOLERANCES.items():
                passed = abs(got[key] / want[key] - 1) <= limit
                yield {"step": got["step"], key: got[key], "pytorch": want[key], "passed": passed}

    def race(self) -> Iterator[Result]:
        """At 1B: a full fine-tune beside FSDP2, and LoRA, NF4 and a long row beside PEFT."""
        short, long = self.workload(rows=1, tokens=512), self.workload(rows=1, tokens=8192)
        for race in (
            Race("1B, full", self.workload()),
            Race("1B, LoRA", short, "bf16"),
            Race("1B, NF4", short, "nf4"),
            Race("1B, LoRA, long row", long, "bf16"),
        ):
            yield from gpu_race.run(self.machine, race)

    def large(self) -> Iterator[Result]:
        """At 8B: LoRA and NF4 on a row of 4,096 tokens, beside PEFT."""
        load = self.workload(LLAMA_8B, rows=1, tokens=4096)
        for race in (Race("8B, LoRA", load, "bf16"), Race("8B, NF4", load, "nf4")):
            yield from gpu_race.run(self.machine, race)

    def offload(self) -> Iterator[Result]:
        """A tiny run with its state in the host's memory, against the same run on the GPU."""
        resident, _ = self.machine.finetune(*RECORDED, "--steps 3")
        offloaded, _ = self.machine.finetune(*RECORDED, "--steps 3 --offload host")
        for got, want in zip(offloaded, resident, strict=True):
            passed = all(got[key] == want[key] for key in TOLERANCES)
            yield {"step": got["step"], "loss": got["loss"], "passed": passed}

    def sanitizer(self) -> Iterator[Result]:
        """Each kernel at small, uneven sizes under NVIDIA's compute-sanitizer."""
        if not shutil.which("compute-sanitizer"):
            yield {"skipped": "compute-sanitizer must be installed"}
            return
        sizes = Workload(TINY, rows=2, tokens=197).sizes()
        for tool in ("memcheck", "racecheck"):
            sanitizer = ["compute-sanitizer", "--tool", tool, "--report-api-errors", "no"]
            lines = self.machine.ours(*sanitizer, self.machine.binary, "errors", sizes)
            said = [line for line in lines if line.startswith("=========")]
            passed = bool(said) and ": 0 " in said[-1]
            yield {"tool": tool, "said": said[:40] + said[40:][-1:], "passed": passed}

    def profile(self) -> Iterator[Result]:
        """A step's launches and their time, by kernel."""
        load = self.workload()
        with tempfile.TemporaryDirectory(dir=self.machine.work) as out:
            yield from self.machine.measure("profile", *self.machine.inputs(load), out, load.rows)

    def rates(self) -> Iterator[Result]:
        """Each kernel's share of the copy bandwidth, or its arithmetic a second."""
        return self.machine.measure("rates", self.workload().sizes())

    def cases(self) -> Iterator[Result]:
        """The recorded cases, on three members that share a GPU, and on two GPUs if there are."""
        cases = TESTS / "cases/cases.json"

        def check(devices: str, name: str) -> Result:
            command = [sys.executable, TESTS / "reference/check.py", cases, "--devices", devices]
            command += ["--only", name, "--", self.machine.binary, "burn-shard"]
            said = []
            try:
                for line in self.machine.ours(*command):
                    said.append(line)
            except (RuntimeError, TimeoutError) as error:
                return {"devices": devices, "case": (said or [str(error)])[0], "passed": False}
            return {"devices": devices, "case": said[0], "passed": True}

        meshes = ["cuda:0,0,0", *(["cuda:0,1"] if self.opens("cuda:1") else [])]
        names = [case["name"] for case in json.loads(cases.read_text())]
        # Their time goes into compiling kernels, which each does on one core.
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            checks = [pool.submit(check, devices, name) for devices in meshes for name in names]
            yield from (done.result() for done in as_completed(checks))

    def tests(self) -> Iterator[Result]:
        """The tests of the kernels and of a CUDA mesh, with the conformance of every op."""
        programs = [HERE.parent / name for name in TEST_PROGRAMS]
        if not all(program.exists() for program in programs):
            raise RuntimeError("unpack the bundle of `gpu_check.py pack --tests` here too")

        def check(program: Path, name: str) -> Result:
            try:
                list(
                    self.machine.ours(program, "--exact", name, "--include-ignored", "--nocapture")
                )
            except (RuntimeError, TimeoutError) as error:
                return {"test": name, "error": str(error), "passed": False}
            return {"test": name, "passed": True}

        def listed(program: Path, *flags: str) -> set[str]:
            lines = self.machine.ours(program, "--list", "--format=terse", *flags)
            return {line.removesuffix(": test") for line in lines}

        def names(program: Path) -> list[str]:
            too_slow = listed(program, "--ignored") if self.is_rehearsal else set()
            return sorted(listed(program) - too_slow)

        # A process compiles one kernel at a time, so each test gets its own.
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            checks = [
                pool.submit(check, program, name) for program in programs for name in names(program)
            ]
            yield from (done.result() for done in as_completed(checks))

    def opens(self, devices: str) -> bool:
        """A dry run opens the devices, and does little else."""
        model, data = RECORDED
        paths = ["--model", model, "--data", data, "--out", self.machine.work / "dry-run"]
        command = [self.machine.binary, "burn-shard", "finetune", *paths, "--dry-run"]
        try:
            list(self.machine.ours(*command, "--devices", devices))
        except RuntimeError:
            return False
        return True
