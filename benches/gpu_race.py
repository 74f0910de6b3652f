"""A step's time and memory on one GPU, beside the peers'."""

import contextlib
import importlib.util
import shutil
import signal
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from gpu_machine import STEPS, Machine, Result, Workload

LORA_RANK = 16
# The first steps compile kernels and reserve memory, and our last one takes reports.
TIMED = slice(2, -1)


@dataclass(frozen=True)
class Race:
    name: str
    load: Workload
    # With LoRA, how the frozen weights are held: "bf16" or "nf4".
    frozen: str | None = None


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


def burn_shard(machine: Machine, race: Race) -> Result:
    load = race.load
    flags = f"--batch-size {load.rows} --steps {STEPS}"
    if race.frozen:
        flags += f" --lora-rank {LORA_RANK}"
    if race.frozen == "nf4":
        flags += " --quantize nf4"
    metrics, summary = machine.finetune(*machine.inputs(load), flags)
    if any(step["tokens"] != load.rows * load.tokens for step in metrics):
        raise RuntimeError("a step had fewer tokens than the peers' steps")
    return {
        "seconds": statistics.median(step["seconds"] for step in metrics[TIMED]),
        "tensor_mib": summary["members"][0]["peak_bytes"] / 2**20,
        "kernels": summary["kernels"],
    }


def fsdp2(machine: Machine, race: Race, *more: str) -> Result:
    load = race.load
    flags = f"--engine fsdp2 --device {machine.peer_device} --bf16 --no-save --steps {STEPS}"
    flags += f" --batch-size {load.rows} --seq-len {load.tokens}"
    model = machine.model(load.model)
    [peer] = machine.python("peer_bench.py", "--model", model, *flags.split(), *more)
    return {"seconds": peer["step_seconds"], "tensor_mib": peer["peak_cuda_mib"]}


def peft(machine: Machine, race: Race) -> Result:
    needed = ["peft", "bitsandbytes"] if race.frozen == "nf4" else ["peft"]
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        return {"skipped": f"{' and '.join(missing)} must be installed"}
    load = race.load
    arguments = [machine.model(load.model), race.frozen, LORA_RANK, load.rows, load.tokens, STEPS]
    flags = ["--device", machine.peer_device, "--autocast"]
    [peer] = machine.python("peft_bench.py", *arguments, *flags)
    return {"seconds": peer["step_seconds"], "tensor_mib": peer["peak_cuda_mib"]}


def timed(machine: Machine, race: Race, engine: str, train: Callable[[], Result]) -> Result:
    """An engine that fails or hangs leaves the others a third of the time that was left."""
    result: Result = {"race": race.name, "engine": engine}
    try:
        with machine.within(2 / 3), gpu_memory(result):
            result |= train()
    except (RuntimeError, TimeoutError) as error:
        return result | {"error": str(error), "passed": False}
    if "seconds" in result:
        result["tokens_per_second"] = race.load.rows * race.load.tokens / result["seconds"]
    return result


def ratios(ours: Result, theirs: Result) -> Result:
    if "seconds" not in ours or "seconds" not in theirs:
        return {}
    found = {"our_throughput": theirs["seconds"] / ours["seconds"]}
    for key in ("tensor_mib", "gpu_mib"):
        if theirs.get(key):
            found[f"our_share_of_{key}"] = ours[key] / theirs[key]
    return found


def run(machine: Machine, race: Race) -> Iterator[Result]:
    # Making the model takes the GPU's memory too.
    machine.model(race.load.model)
    ours: Result = {}
    if machine.binary:
        ours = timed(machine, race, "burn-shard", partial(burn_shard, machine, race))
        yield ours
    peers: dict[str, Callable[[], Result]]
    if race.frozen:
        peers = {"PEFT": partial(peft, machine, race)}
    else:
        eager = partial(fsdp2, machine, race)
        peers = {"FSDP2": eager, "FSDP2, compiled": partial(eager, "--compile")}
    for engine, train in peers.items():
        theirs = timed(machine, race, engine, train)
        yield theirs | ratios(ours, theirs)
