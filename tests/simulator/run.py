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
# The simulated machine. A test of a faulty one sets these anew with `env`.
MACHINE = {
    "SIMULATOR_BROKEN": "",
    # As the driver counts versions. It has 13000.
    "SIMULATOR_NVRTC": "13000",
    # For how long the host must launch nothing before the work that it waits for finishes.
    "SIMULATOR_LATENESS_MS": "1",
    **{f"SIMULATOR_MEMORY_{device}": str(80 << 30) for device in range(3)},
}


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


def environment(args: argparse.Namespace) -> dict[str, str]:
    folder = build()
    libraries = [str(folder / name) for name in LIBRARIES if name not in args.without]
    compile_kernel = [*COMPILER, *KERNEL_FLAGS, "-shared", "-include", str(HERE / "kernel.h")]
    compile_kernel += ["-Wl,--no-as-needed", str(folder / "libsimulator.so"), "-x", "c++"]
    cache = os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")
    return {
        "HF_HOME": str(Path(cache, "huggingface")),
        **os.environ,
        **MACHINE,
        "LD_LIBRARY_PATH": os.pathsep.join(libraries),
        "CUDA_PATH": str(folder),
        "SIMULATOR_KERNELS": str(folder / "kernels"),
        "SIMULATOR_COMPILE": shlex.join(compile_kernel),
        "SIMULATOR_ARCHITECTURE": str(args.sm),
        "SIMULATOR_SKIP_LARGE": str(int(args.skip_large)),
        # What passes for PTX here must never reach a real driver.
        "XDG_CACHE_HOME": str(folder / "cache"),
        # A large kernel takes minutes here.
        "BURN_SHARD_GPU_PATIENCE": "3600",
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sm", type=int, choices=(80, 90), default=90, help="their architecture")
    parser.add_argument(
        "--skip-large", action="store_true", help="count large launches, but do not run them"
    )
    parser.add_argument(
        "--without", action="append", choices=LIBRARIES, default=[], help="leave a library out"
    )
    parser.add_argument("--report", type=Path, help="write what they did there, as JSON")
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()

    counts: Counter[str] = Counter()
    sources = set()
    with tempfile.NamedTemporaryFile("r") as log, tempfile.TemporaryDirectory() as messages:
        files = {"SIMULATOR_LOG": log.name, "SIMULATOR_MESSAGES": messages}
        status = subprocess.call([args.program, *args.arguments], env=environment(args) | files)
        for record in map(json.loads, log):
            if "kernel" in record:
                sources.add(record["kernel"])
            else:
                counts.update(record)
    if collection := os.environ.get("CUDA_SOURCES"):
        for source in sources:
            shutil.copy(source, collection)
    if args.report:
        args.report.write_text(json.dumps({"counts": counts, "sources": sorted(sources)}))
    elif sources:
        print(f"simulator: {len(sources)} kernels, {dict(counts)}")
    return status


if __name__ == "__main__":
    sys.exit(main())
