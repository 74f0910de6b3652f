"""Measure what rank 0 spends on leading a mesh of 2, 4 and 8 ranks.

    python benches/controller.py

It needs what hosts.py does. The model has the 80 layers of a Llama of 70B parameters, and so its
ops, but is so narrow that they take next to no arithmetic. Each rank has one member and one row.
A step's cost is the difference between a long run and a short one, in processor time, as the ranks
may share cores.
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

from runs import HERE, finetune, run, with_mpi

SHAPE = {
    "vocab_size": 256,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 80,
    "num_attention_heads": 2,
}
TOKENS, SHORT, LONG = 4, 4, 24


class Usage:
    """The last look at the ranks: each thread's seconds of processor time, and the bytes sent."""

    def __init__(self) -> None:
        self.threads: dict[tuple[int, str, str], float] = {}
        self.sent: dict[int, int] = {}

    def look(self, _launcher: int) -> None:
        for process in Path("/proc").glob("[0-9]*"):
            # Any process may end meanwhile, or be another user's.
            with contextlib.suppress(OSError, IndexError):
                self.look_at(process)

    def look_at(self, process: Path) -> None:
        variables = (process / "environ").read_bytes()
        rank = int(variables.split(b"OMPI_COMM_WORLD_RANK=")[1].split(b"\0")[0])
        interface = (process / "net/dev").read_text().split("eth0:")[1]
        self.sent[rank] = int(interface.split()[8])
        for thread in (process / "task").iterdir():
            name = (thread / "comm").read_text().strip()
            nanoseconds = int((thread / "schedstat").read_text().split()[0])
            self.threads[rank, thread.name, name] = nanoseconds / 1e9

    def of(self, rank: int) -> Counter[str]:
        """Microseconds by the name of the thread."""
        times: Counter[str] = Counter()
        for (own, _, name), seconds in self.threads.items():
            if own == rank:
                times[name] += round(seconds * 1e6)
        return times


def measure(binary: Path, model: str, ranks: int) -> None:
    network = [sys.executable, HERE.parent / "tests/hosts/network.py", ranks, "--"]
    launcher = [*network, "mpirun", "-n", ranks, "-x", "RAYON_NUM_THREADS=1"]
    short, long = Usage(), Usage()
    for steps, usage in ((SHORT, short), (LONG, long)):
        flags = "--mpi --devices cpu:1 --recompute"
        step = finetune(binary, model, ranks, TOKENS, steps, flags, usage.look, launcher)
    print(f"{ranks} ranks on {len(os.sched_getaffinity(0))} cores: {step.seconds:.2f} s a step")
    for rank in (0, 1):
        times = (long.of(rank) - short.of(rank)).most_common()
        each = ", ".join(f"{name} {time / 1e3 / (LONG - SHORT):.0f}" for name, time in times)
        sent = (long.sent[rank] - short.sent[rank]) / 1e6 / (LONG - SHORT)
        print(f"  rank {rank} sends {sent:.2f} MB, and its threads take, in ms: {each}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--binary", type=Path, help="in the place of a new build")
    binary = parser.parse_args().binary or with_mpi()
    with tempfile.TemporaryDirectory() as model:
        run(sys.executable, HERE / "llama_reference.py", "write", model, json.dumps(SHAPE))
        for ranks in (2, 4, 8):
            measure(binary, model, ranks)


if __name__ == "__main__":
    main()
