"""Run a command on three simulated CUDA devices, and print what they did.

README.md says what that can show. With CUDA_SOURCES set to a folder, the sources of the kernels
that ran are copied there.
"""

import argparse
import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", HERE.parent.parent / "target")).resolve()
COMPILER = ["g++", "-std=c++20", "-fPIC", "-fno-strict-aliasing"]
# A GPU faults on a misaligned vector.
KERNEL_FLAGS = ["-O1", "-w", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
# The simulator brings the standard libraries, and reading them would be half of a kernel's build.
KERNEL_FLAGS += ["-nodefaultlibs", "-fno-exceptions", "-pipe"]
# Under the names that NVIDIA's run-time packages give them.
LIBRARIES = {
    "cuda": "libcuda.so.1",
    "nvrtc": "libnvrtc.so.13",
    "cublas": "libcublas.so.13",
    "nccl": "libnccl.so.2",
}


@dataclass(frozen=True)
class Machine:
    architecture: int = 90
    missing: Collection[str] = ()
    # One of the faults in README.md.
    broken: str = ""
    memory: tuple[int, int, int] = (80 << 30,) * 3
    skip_large: bool = False
    # As the driver counts versions. It has 13000.
    nvrtc: int = 13000
    # For how long the host must launch nothing before the work that it waits for finishes.
    lateness_ms: int = 1
    variables: Mapping[str, str] = field(default_factory=dict)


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
    if not (folder / "nccl").exists():
        (folder / "kernels").mkdir(parents=True, exist_ok=True)
        # The fortified `longjmp` refuses to change stacks.
        flags = [
            "-O3",
            "-Wall",
            "-U_FORTIFY_SOURCE",
            "-shared",
            "-Wl,-z,nodelete,-soname,libsimulator.so",
        ]
        library = folder / "libsimulator.so"
        subprocess.run([*COMPILER, *flags, HERE / "driver.cpp", "-o", library], check=True)
        for name, file in LIBRARIES.items():
            (folder / name).mkdir()
            (folder / name / file).symlink_to(library)
    return folder


def simulate(command: list[str], capture: bool = False, machine: Machine | None = None) -> Outcome:
    machine = machine or Machine()
    libraries = [name for name in LIBRARIES if name not in machine.missing]
    folder = build()
    compile_kernel = [*COMPILER, *KERNEL_FLAGS, "-shared", "-include", str(HERE / "kernel.h")]
    compile_kernel += ["-Wl,--no-as-needed", str(folder / "libsimulator.so"), "-x", "c++"]
    with tempfile.NamedTemporaryFile("r") as log, tempfile.TemporaryDirectory() as messages:
        settings = {
            "LD_LIBRARY_PATH": os.pathsep.join(str(folder / name) for name in libraries),
            "CUDA_PATH": str(folder),
            "SIMULATOR_KERNELS": str(folder / "kernels"),
            "SIMULATOR_COMPILE": shlex.join(compile_kernel),
            "SIMULATOR_LOG": log.name,
            "SIMULATOR_MESSAGES": messages,
            "SIMULATOR_ARCHITECTURE": str(machine.architecture),
            "SIMULATOR_BROKEN": machine.broken,
            "SIMULATOR_SKIP_LARGE": str(int(machine.skip_large)),
            "SIMULATOR_NVRTC": str(machine.nvrtc),
            "SIMULATOR_LATENESS_MS": str(machine.lateness_ms),
            # What passes for PTX here must never reach a real driver.
            "XDG_CACHE_HOME": str(folder / "cache"),
            # A large kernel takes minutes here.
            "BURN_SHARD_GPU_PATIENCE": "3600",
        }
        if "HF_HOME" not in os.environ:
            cache = os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")
            settings["HF_HOME"] = str(Path(cache, "huggingface"))
        for index, size in enumerate(machine.memory):
            settings[f"SIMULATOR_MEMORY_{index}"] = str(size)
        environment = os.environ | settings | dict(machine.variables)
        outcome = Outcome(
            subprocess.run(command, env=environment, capture_output=capture, text=True)
        )
        for record in map(json.loads, log):
            if "kernel" in record:
                outcome.sources.add(Path(record["kernel"]))
            else:
                outcome.counts.update(record)
    if collection := os.environ.get("CUDA_SOURCES"):
        for source in outcome.sources:
            shutil.copy(source, collection)
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sm", type=int, choices=(80, 90), default=90, help="their architecture")
    parser.add_argument(
        "--skip-large", action="store_true", help="count large launches, but do not run them"
    )
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    machine = Machine(args.sm, skip_large=args.skip_large)
    outcome = simulate([args.program, *args.arguments], machine=machine)
    if outcome.sources:
        print(f"simulator: {len(outcome.sources)} kernels, {dict(outcome.counts)}")
    return outcome.process.returncode


if __name__ == "__main__":
    sys.exit(main())
