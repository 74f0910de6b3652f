"""The sections of performance.py that run on the hosts of tests/hosts/network.py."""

import contextlib
import os
import sys
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from runs import (
    HERE,
    MODEL,
    ROWS,
    STEPS,
    TOKENS,
    Bench,
    Step,
    comparison,
    finetune,
    peer_step,
    table,
    take_turns,
)

HOSTS = 2
LINKS = {"An unshaped link": [], "A link of 1 Gbit/s": ["--rate", "1gbit"]}
# The 80 layers of a Llama of 70B parameters, and so its ops, but next to no arithmetic.
NARROW_SHAPE = {
    "vocab_size": 256,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 80,
    "num_attention_heads": 2,
}
SHORT_RUN = 4
LONG_RUN = 24


def network(*arguments: object) -> list[object]:
    return [sys.executable, HERE.parent / "tests/hosts/network.py", *arguments, "--"]


def hosts(bench: Bench) -> Iterator[str]:
    workload = (bench.model or MODEL, ROWS, TOKENS, STEPS)
    alone = finetune(bench.binary, *workload, f"--devices cpu:{HOSTS}")
    # The ranks share the cores as FSDP2's do, and GNU time writes each one's peak memory to a file.
    threads = max(1, len(os.sched_getaffinity(0)) // HOSTS)
    timed = f'exec env time -f %M -o {bench.scratch}/$OMPI_COMM_WORLD_RANK "$@"'
    mpirun = ["mpirun", "-n", HOSTS, "-x", f"RAYON_NUM_THREADS={threads}", "sh", "-c", timed, "sh"]

    def ours(link: list[object], flags: str) -> Step:
        flags += " --mpi --devices cpu:1"
        step = finetune(bench.binary, *workload, flags, launcher=[*link, *mpirun])
        if step.bits != alone.bits:
            raise RuntimeError("two hosts gave other losses or final weights than one process")
        peak_kib = sum(int((bench.scratch / str(rank)).read_text()) for rank in range(HOSTS))
        return Step(step.seconds, peak_kib / 1024)

    fsdp2 = f"--engine fsdp2 --ranks {HOSTS} --hosts"
    for title, shaping in LINKS.items():
        link = network(*shaping, HOSTS)
        engines = {
            "burn-shard": partial(ours, link, ""),
            "With `--hybrid`": partial(ours, link, "--hybrid"),
            "FSDP2": partial(peer_step, *workload, fsdp2, link),
        }
        yield comparison(title, take_turns(engines, bench.turns) | {"One process": [alone]})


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


def controller(bench: Bench) -> Iterator[str]:
    """Ranks may share cores, so a step's cost is processor time: a long run's less a short's."""
    model = bench.model or bench.random_llama(NARROW_SHAPE)
    flags = "--mpi --devices cpu:1 --recompute"
    extra_steps = LONG_RUN - SHORT_RUN
    rows = []
    for ranks in (2, 4, 8):
        launcher = [*network(ranks), "mpirun", "-n", ranks, "-x", "RAYON_NUM_THREADS=1"]
        short = Usage()
        finetune(bench.binary, model, ranks, 4, SHORT_RUN, flags, short.look, launcher)
        long = Usage()
        finetune(bench.binary, model, ranks, 4, LONG_RUN, flags, long.look, launcher)
        for rank in (0, 1):
            times = (long.of(rank) - short.of(rank)).most_common()
            threads = ", ".join(f"{name} {time / 1e3 / extra_steps:.0f}" for name, time in times)
            sent = (long.sent[rank] - short.sent[rank]) / 1e6 / extra_steps
            rows.append([ranks, rank, f"{sent:.2f}", threads])
    yield table(["Ranks", "Rank", "MB sent a step", "Each thread's ms a step"], rows)
