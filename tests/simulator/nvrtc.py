"""Compile kernels with NVIDIA's NVRTC, which needs no GPU: nvrtc.py SOURCE...

It takes the compiler and its headers from NVIDIA's wheels: see requirements.txt.
"""

import ctypes
import os
import sys
import sysconfig
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

WHEELS = Path(sysconfig.get_path("purelib"), "nvidia")
# That of the simulated devices. A real architecture makes NVRTC go on to machine code.
ARCHITECTURE = "sm_80"


def complaint(nvrtc: ctypes.CDLL, source: Path) -> str | None:
    flags = [f"--gpu-architecture={ARCHITECTURE}"]
    flags += [f"--include-path={folder}" for folder in WHEELS.glob("*/include")]
    options = (ctypes.c_char_p * len(flags))(*map(str.encode, flags))
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), None, 0, None, None)
    failed = nvrtc.nvrtcCompileProgram(program, len(options), options)
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return f"{source}:\n{log.value.decode()}" if failed else None


def compile_all(sources: Iterable[Path]) -> bool:
    nvrtc = ctypes.CDLL(str(WHEELS / "cuda_nvrtc/lib/libnvrtc.so.12"))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(lambda source: complaint(nvrtc, source), sources))
    complaints = [result for result in results if result]
    print(*complaints, f"NVRTC took {results.count(None)} of {len(results)} kernels", sep="\n")
    return bool(results) and not complaints


if __name__ == "__main__":
    sys.exit(not compile_all(map(Path, sys.argv[1:])))
