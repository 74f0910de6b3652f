"""Run a command on three simulated CUDA devices: run.py COMMAND...

It then prints what the devices did. README.md says what that can show.
"""

import hashlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", HERE.parent.parent / "target")).resolve()
COMPILER = ["g++", "-std=c++20", "-fPIC", "-fno-strict-aliasing"]
# A GPU faults on a misaligned vector.
KERNEL_FLAGS = ["-O1", "-w", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
LIBRARIES = ("cuda", "nvrtc", "nccl")


@dataclass
class Outcome:
    process: subprocess.CompletedProcess[str]
    counts: Counter[str] = field(default_factory=Counter)
    sources: set[Path] = field(default_factory=set)


def build() -> Path:
    """The folder with the libraries, which also caches the kernels of this version of them."""
    files = sorted([*HERE.glob("*.h"), *HERE.glob("*.cpp"), HERE / "run.py"])
    version = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
    folder = TARGET / "simulator" / version
    if not (folder / LIBRARIES[-1]).exists():
        (folder / "kernels").mkdir(parents=True, exist_ok=True)
        # The fortified `longjmp` refuses to change stacks.
        flags = [
            "-O2",
            "-Wall",
            "-U_FORTIFY_SOURCE",
            "-shared",
            "-Wl,-z,nodelete,-soname,libcuda.so",
        ]
        library = folder / "libcuda.so"
        subprocess.run([*COMPILER, *flags, HERE / "driver.cpp", "-o", library], check=True)
        for name in LIBRARIES:
            (folder / name).mkdir()
            (folder / name / f"lib{name}.so").symlink_to(library)
    return folder


def simulate(
    command: list[str], capture: bool = False, libraries: Collection[str] = LIBRARIES
) -> Outcome:
    folder = build()
    compile_kernel = [*COMPILER, *KERNEL_FLAGS, "-shared", "-include", str(HERE / "kernel.h")]
    compile_kernel += ["-Wl,--no-as-needed", str(folder / "libcuda.so"), "-x", "c++"]
    with tempfile.NamedTemporaryFile("r") as log:
        settings = {
            "LD_LIBRARY_PATH": os.pathsep.join(str(folder / name) for name in libraries),
            "CUDA_PATH": str(folder),
            "SIMULATOR_KERNELS": str(folder / "kernels"),
            "SIMULATOR_COMPILE": shlex.join(compile_kernel),
            "SIMULATOR_LOG": log.name,
        }
        environment = os.environ | settings
        outcome = Outcome(
            subprocess.run(command, env=environment, capture_output=capture, text=True)
        )
        for record in map(json.loads, log):
            if "kernel" in record:
                outcome.sources.add(Path(record["kernel"]))
            else:
                outcome.counts.update(record)
    return outcome


def main() -> int:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    outcome = simulate(sys.argv[1:])
    if outcome.sources:
        print(f"simulator: {len(outcome.sources)} kernels, {dict(outcome.counts)}")
    return outcome.process.returncode


if __name__ == "__main__":
    sys.exit(main())
