"""Measure a fine-tune on two hosts over TCP, beside FSDP2 on the same two and beside one process.

    python benches/hosts.py [--turns N]

It builds the release binary with the `mpi` feature first, and needs GNU time and what
tests/hosts/network.py does. The Python that runs it needs torch and transformers. The workload is
that of compare.py.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from runs import HERE, Step, finetune, peer, with_mpi

MODEL, ROWS, TOKENS, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 4, 128, 6
HOSTS = 2
LINKS = {"unshaped": [], "1 Gbit/s": ["--rate", "1gbit"]}


def ours(binary: Path, network: list[object], flags: str) -> tuple[Step, list[float]]:
    """The step, and each rank's peak memory in MiB. The ranks share the cores as FSDP2's do."""
    threads = max(1, len(os.sched_getaffinity(0)) // HOSTS)
    with tempfile.TemporaryDirectory() as folder:
        timed = f'exec env time -f %M -o {folder}/$OMPI_COMM_WORLD_RANK "$@"'
        mpirun = ["mpirun", "-n", HOSTS, "-x", f"RAYON_NUM_THREADS={threads}"]
        launcher = [*network, *mpirun, "sh", "-c", timed, "sh"]
        flags += " --mpi --devices cpu:1"
        step = finetune(binary, MODEL, ROWS, TOKENS, STEPS, flags, launcher=launcher)
        peaks = [int(Path(folder, str(rank)).read_text()) / 1024 for rank in range(HOSTS)]
    return Step(step.seconds, sum(peaks), bits=step.bits), peaks


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--turns", type=int, default=2, help="a shared machine drifts")
    parser.add_argument("--binary", type=Path, help="in the place of a new build")
    args = parser.parse_args()
    binary = args.binary or with_mpi()

    alone = finetune(binary, MODEL, ROWS, TOKENS, STEPS, f"--devices cpu:{HOSTS}")
    print(f"one process: {alone}", flush=True)
    for link, shaping in [*LINKS.items()] * args.turns:
        network = [sys.executable, HERE.parent / "tests/hosts/network.py", *shaping, HOSTS, "--"]
        engine = f"--engine fsdp2 --ranks {HOSTS} --hosts --no-save"
        result = peer(MODEL, ROWS, TOKENS, STEPS, engine, network)
        fsdp2 = Step(result["step_seconds"], result["train_peak_rss_mib"])
        print(f"{link}, FSDP2: {fsdp2}", flush=True)
        for flags in ("", "--hybrid"):
            step, peaks = ours(binary, network, flags)
            bits = "the same" if step.bits == alone.bits else "OTHER"
            ranks = " and ".join(f"{peak:.0f}" for peak in peaks)
            print(f"  {flags or 'ours'}: {step} ({ranks}), {step.over(fsdp2)}", end=", ")
            print(f"{bits} bits as one process", flush=True)


if __name__ == "__main__":
    main()
