"""Pack the bundles of gpu_check.py."""

import lzma
import re
import subprocess
import tarfile
import tempfile
from pathlib import Path

from gpu_machine import TEST_PROGRAMS
from runs import HERE, build

ROOT = HERE.parent
MAX_MIB = 35
MAX_TESTS_MIB = 60
# Those that any Linux with glibc has.
COMMON_LIBRARIES = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s)\.so|ld-linux")
COMPRESSION = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 6}]


def unusual_libraries(program: Path) -> list[str]:
    listing = subprocess.check_output(["readelf", "--dynamic", program], text=True)
    needed = re.findall(r"\(NEEDED\).*\[(.+)\]", listing)
    return [name for name in needed if not COMMON_LIBRARIES.match(name)]


def pack(bundle: Path, profile: str, tests: bool) -> bool:
    """With `tests`, it holds the test programs in place of `measure`."""
    flags = [f"--profile={profile}"]
    flags += [f"--package=burn-shard-{name}" for name in ("benches", "kernels", "tests")]
    flags += [f"--features=burn-shard-{name}/cuda" for name in ("benches", "tests")]
    flags += ["--lib", "--test=backends"] if tests else ["--bin=measure"]
    built = build(*(["test", "--no-run"] if tests else ["build"]), *flags)
    programs = {name: built[name] for name in (TEST_PROGRAMS if tests else ["measure"])}
    for name, program in programs.items():
        if libraries := unusual_libraries(program):
            print(f"{name} needs {', '.join(libraries)}, which the GPU's machine may lack")
            return False

    with (
        tempfile.TemporaryDirectory() as folder,
        lzma.open(bundle, "wb", filters=COMPRESSION) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as archive,
    ):
        for name, program in programs.items():
            stripped = Path(folder, name)
            subprocess.run(["strip", program, "-o", stripped], check=True)
            archive.add(stripped, f"gpu-check/{name}")
        for path in (*HERE.glob("*.py"), ROOT / "tests/reference/check.py", ROOT / "tests/cases"):
            archive.add(path, Path("gpu-check", path.relative_to(ROOT)))
    mib = bundle.stat().st_size / 2**20
    limit = MAX_TESTS_MIB if tests else MAX_MIB
    print(f"{bundle}: {mib:.1f} MiB, of at most {limit}")
    return mib <= limit
