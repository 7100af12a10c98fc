"""The kernel with no Python: under the sanitisers, and built for other systems under emulators."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from boolang.backends.hf import native
from boolang.backends.hf.native.builds import BUILDS, PLATFORMS, SOURCE, compile_c

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("gcc"), reason="needs GCC on Linux"
)

HARNESS = Path(__file__).with_name("harness.c")
ARM_LIBRARIES = Path("/usr/aarch64-linux-gnu")  # from Debian's libc6-arm64-cross
SANITISED = ["-O0", "-Wno-psabi", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def compiled(folder, build, *flags, target=None):
    path = folder / "harness.exe"
    compile_c(HARNESS, path, build, target, "-w", f"-I{SOURCE.parent}", *flags)
    return path


def run(*command, **settings):
    """The builds that the program found to run, and its logits for each type of weight."""
    settings = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"} | settings
    flags, *lines = subprocess.check_output(command, env=settings, text=True).splitlines()
    builds = [build for build, flag in zip(BUILDS, flags.split(), strict=True) if flag == "1"]
    return builds, torch.tensor([list(map(float, line.split())) for line in lines])


def installed(program):
    return shutil.which(program) or pytest.skip(f"needs {program}")


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    """Against the generic build, which test_kernel.py checks against torch."""
    _, (expected, *_, int4) = run(
        compiled(tmp_path_factory.mktemp("generic"), "generic", *SANITISED)
    )
    assert expected.std() > 0.3
    assert (int4 - expected).std() < 0.25 * expected.std()

    def check(logits):
        assert_close(logits[:3], expected.expand(3, -1), atol=1e-4, rtol=0)
        assert_close(logits[3], expected, atol=0.03, rtol=0)  # int8
        assert_close(logits[4], int4, atol=0.05, rtol=0)

    return check


@pytest.fixture
def usable():
    return native.usable_builds() if native.kernel() else pytest.skip(native.describe())


def test_the_quickest_build_under_the_sanitisers(tmp_path, check, usable):
    builds, logits = run(compiled(tmp_path, usable[-1], *SANITISED))
    assert usable == builds, "a build that this processor runs is missing"
    check(logits)


def test_a_tuning_of_gccs_that_avoids_fused_sums_changes_no_rows_bits(tmp_path, check, usable):
    if "avx2" not in usable:
        pytest.skip("needs AVX2")
    check(run(compiled(tmp_path, "avx2", "-mtune=znver2"))[1])


@pytest.mark.parametrize(
    ("build", "processor", "found"),
    [("generic", "cortex-a72", ["generic"]), ("neon", "neoverse-n1", ["generic", "neon"])],
)
def test_arm_under_qemu(tmp_path, check, build, processor, found):
    pytest.importorskip("ziglang")
    qemu = installed("qemu-aarch64")
    if not ARM_LIBRARIES.exists():
        pytest.skip("needs ARM's C library")
    program = compiled(tmp_path, build, target=PLATFORMS["manylinux_2_28_aarch64"].target)
    builds, logits = run(qemu, "-L", ARM_LIBRARIES, "-cpu", processor, program)
    assert builds == found
    check(logits)


def test_windows_under_wine(tmp_path, check, usable):
    pytest.importorskip("ziglang")
    wine, target = installed("wine"), PLATFORMS["win_amd64"].target
    build = "avx2" if "avx2" in usable else "generic"
    compile_c(SOURCE, tmp_path / "kernel.dll", build, target, is_library=True)
    program = compiled(tmp_path, build, "-O1", target=target)
    builds, logits = run(wine, program, WINEPREFIX=str(tmp_path / "wine"), WINEDEBUG="-all")
    assert set(usable) - {"amx"} <= set(builds)
    check(logits)
