"""Find NVRTC, cuBLAS, NCCL and CUDA's headers, in a toolkit or inside PyTorch's wheels."""

import os
import sys
from pathlib import Path

LIBRARIES = ("nvrtc", "cublas", "nccl")
# CubeCL's kernels include these. The second is not in the wheel of the first.
HEADERS = ("cuda_bf16.h", "crt/mma.h")


def toolkits() -> list[Path]:
    named = [os.environ.get(name) for name in ("CUDA_PATH", "CUDA_HOME")]
    return [Path(folder) for folder in (*named, "/usr/local/cuda") if folder]


def wheels() -> list[Path]:
    """NVIDIA's have a folder each up to CUDA 12, and share one after. Triton's has the headers."""
    patterns = ("nvidia/*", "triton/backends/nvidia")
    return [found for p in patterns for entry in sys.path for found in sorted(Path(entry).glob(p))]


def find_library(name: str) -> Path | None:
    folders = [
        Path(folder) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder
    ]
    folders += [root / lib for root in toolkits() + wheels() for lib in ("lib64", "lib")]
    found = (file for folder in folders for file in sorted(folder.glob(f"lib{name}.so.*")))
    return next(found, None)


def link_headers(target: Path) -> list[Path]:
    """Fill `target` from a toolkit, or else from all the wheels. Returns the folders used."""
    complete = [r for r in toolkits() if all((r / "include" / name).exists() for name in HEADERS)]
    sources = [root / "include" for root in complete[:1] or wheels()]
    sources = [source for source in sources if source.is_dir()]
    target.mkdir()
    for entry in (entry for source in sources for entry in source.iterdir()):
        if not (target / entry.name).exists():
            (target / entry.name).symlink_to(entry.resolve())
    return sources


def gather(folder: Path) -> tuple[dict[str, str], dict[str, object]]:
    """Link all of it into an empty folder. Returns the variables that lead there, and the finds."""
    found: dict[str, object] = {}
    path = [str(folder)]
    for name in LIBRARIES:
        library = find_library(name)
        found[name] = library and str(library)
        if library:
            # A binary looks for this name whichever CUDA it was built for.
            (folder / f"lib{name}.so").symlink_to(library.resolve())
            # For those beside it, which it loads.
            path.append(str(library.parent))
    found["headers"] = [str(source) for source in link_headers(folder / "include")]
    path += filter(None, [os.environ.get("LD_LIBRARY_PATH")])
    return {"LD_LIBRARY_PATH": ":".join(path), "CUDA_PATH": str(folder)}, found
