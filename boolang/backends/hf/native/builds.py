"""How the kernel is compiled. setup.py runs this file alone, so it imports nothing of boolang's."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zlib
from pathlib import Path
from typing import NamedTuple

SOURCE = Path(__file__).with_name("kernel.c")
_SUFFIXES = {"darwin": ".dylib", "win32": ".dll"}  # by sys.platform. Elsewhere it is .so.

_AVX2 = ["avx2", "fma", "f16c"]
_AVX512 = [*_AVX2, "avx512f", "avx512dq", "avx512bw", "avx512vl", "avx512vnni"]
# Each build's processor features, from the slowest up, in the order of processor.h.
BUILDS = {
    "generic": [],
    "neon": ["dotprod"],
    "avx2": _AVX2,
    "avxvnni": [*_AVX2, "avxvnni"],
    "avx512": _AVX512,
    "amx": [*_AVX512, "amx-tile", "amx-int8", "amx-bf16"],
}


class Platform(NamedTuple):
    system: str
    machine: str
    target: str | None  # zig's name for it, or None to use the system's own compiler


# By wheel tag. torch's own wheels need at least these versions of the systems.
PLATFORMS = {
    "manylinux_2_28_x86_64": Platform("linux", "x86_64", "x86_64-linux-gnu.2.28"),
    "manylinux_2_28_aarch64": Platform("linux", "aarch64", "aarch64-linux-gnu.2.28"),
    "macosx_11_0_arm64": Platform("darwin", "arm64", "aarch64-macos.11.0"),
    "macosx_11_0_x86_64": Platform("darwin", "x86_64", "x86_64-macos.11.0"),
    "win_amd64": Platform("win32", "amd64", "x86_64-windows-gnu"),
}


def this_platform() -> Platform:
    if sysconfig.get_platform() == "win-amd64":
        return PLATFORMS["win_amd64"]
    return Platform(sys.platform, platform.machine().lower(), None)


def file_name(build: str, system: str) -> str:
    return f"kernel-{build}{_SUFFIXES.get(system, '.so')}"


def builds_for(system: str, machine: str) -> list[str]:
    if machine in ("aarch64", "arm64"):
        return ["generic", "neon"]
    if machine not in ("x86_64", "amd64"):
        return ["generic"]
    if system == "darwin":
        return ["generic", "avx2"]
    return ["generic", "avx2", "avxvnni", "avx512"] + (["amx"] if system == "linux" else [])


def compile_c(
    source: Path,
    output: Path,
    build: str,
    target: str | None,
    *flags: str,
    is_library: bool = False,
) -> None:
    """Compile and link one file: by zig for a target, or else by $CC. `flags` go to both."""
    linking = ["-lm"]
    if target:
        compiler = [sys.executable, "-m", "ziglang", "cc", "-target", target, "-O3", "-s"]
        # Told to Clang directly, or zig would build its own runtime again for each set of them.
        features = [f"-Xclang -target-feature -Xclang +{each}" for each in BUILDS[build]]
        if "windows" in target:  # MinGW's runtime takes minutes to build, and Windows has its own
            linking = ["-nostdlib", "-rtlib=compiler-rt", "-lucrtbase", "-lkernel32"]
    else:
        compiler = [*shlex.split(os.environ.get("CC", "cc")), "-O3"]
        features = [f"-m{each}" for each in BUILDS[build]]
        if build == "neon":
            features = ["-march=armv8.2-a+dotprod"]
        if sys.platform == "darwin":  # Python may run under Rosetta
            compiler += ["-arch", platform.machine()]
        else:  # or GCC may leave a lone row's products unfused, and so round them differently
            features.append("--param=avoid-fma-max-bits=0")
    if is_library:
        linking.append("-shared")
    settings = ["-fPIC", "-ffp-contract=fast", f"-DSOURCE_CRC={source_crc()}u"]
    settings += " ".join(features).split()
    with tempfile.TemporaryDirectory() as scratch:
        compiled, linked = Path(scratch, "compiled.o"), Path(scratch, output.name)
        subprocess.check_call(
            [*compiler, *settings, *flags, "-c", str(source), "-o", str(compiled)]
        )
        subprocess.check_call([*compiler, *flags, str(compiled), "-o", str(linked), *linking])
        shutil.copy(linked, output)  # alone: Windows' linker writes more beside it


def source_crc() -> int:
    """The same whichever line ends a checkout has."""
    sources = [SOURCE, *sorted(SOURCE.parent.glob("*.h"))]
    return zlib.crc32("".join(path.read_text(encoding="utf-8") for path in sources).encode())
