"""Compile kernels with NVIDIA's NVRTC, which needs no GPU: nvrtc.py SOURCE...

Each goes to machine code for sm_90 and, unless it needs that, for sm_80. Flash attention must keep
all its values in registers, and ptxas must not serialise its products.

It takes the compiler and its headers from NVIDIA's wheels: see requirements.txt.
"""

import ctypes
import os
import re
import sys
import sysconfig
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

WHEELS = Path(sysconfig.get_path("purelib"), "nvidia/cu13")
# As CubeCL names them.
ARCHITECTURES = ("sm_80", "sm_90a")
IN_REGISTERS = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"


def architectures(source: Path) -> tuple[str, ...]:
    return ARCHITECTURES[1:] if "wgmma." in source.read_text() else ARCHITECTURES


def compile_one(nvrtc: ctypes.CDLL, source: Path, architecture: str) -> tuple[bool, str]:
    """Whether it compiled, and what NVRTC and ptxas said."""
    # A kernel from the compiler's cache comes without a word from ptxas.
    flags = [f"--gpu-architecture={architecture}", "--ptxas-options=-v", "--no-cache"]
    flags += [f"--include-path={WHEELS / folder}" for folder in ("include", "include/cccl")]
    options = (ctypes.c_char_p * len(flags))(*map(str.encode, flags))
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), None, 0, None, None)
    failed = nvrtc.nvrtcCompileProgram(program, len(options), options)
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return not failed, log.value.decode()


def compile_all(sources: Iterable[Path]) -> bool:
    # NVRTC looks for this only on the library path, or among the libraries that are loaded.
    ctypes.CDLL(str(WHEELS / "lib/libnvrtc-builtins.so.13.0"))
    nvrtc = ctypes.CDLL(str(WHEELS / "lib/libnvrtc.so.13"))
    jobs = [(source, own) for source in sorted(sources) for own in architectures(source)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(lambda job: compile_one(nvrtc, *job), jobs))
    passed = 0
    for (source, architecture), (compiled, log) in zip(jobs, results, strict=True):
        is_flash = source.name.startswith("flash")
        is_slow = "Performance Loss" in log or not re.search(rf"\b{IN_REGISTERS}", log)
        if not compiled or (is_flash and is_slow):
            print(f"{source} for {architecture}:\n{log}")
            continue
        passed += 1
        if is_flash:
            print(source.stem, architecture, *re.findall(r"Used \d+ registers", log))
    print(f"NVRTC passed {passed} of {len(jobs)} compilations")
    return 0 < passed == len(jobs)


if __name__ == "__main__":
    sys.exit(not compile_all(map(Path, sys.argv[1:])))
