"""Build a wheel for each platform into dist/, with the kernel inside. Any one machine builds all.

pip install --upgrade build setuptools ziglang
python scripts/build_wheels.py [TAG...]
"""

import argparse
import os
import runpy
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PLATFORMS = runpy.run_path(str(ROOT / "boolang/backends/hf/native/builds.py"))["PLATFORMS"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("tags", nargs="*", metavar="TAG", help=f"of {', '.join(PLATFORMS)}")
    parser.add_argument("--outdir", default=ROOT / "dist")
    options = parser.parse_args()
    if unknown := set(options.tags) - set(PLATFORMS):
        parser.error(f"no platform has the tag {unknown.pop()}")
    build = [sys.executable, "-m", "build", "--no-isolation", "--quiet", "--outdir"]
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([*build, scratch, "--sdist", ROOT], check=True)
        (sdist,) = Path(scratch).iterdir()
        for tag in options.tags or PLATFORMS:
            # From a clean copy, so that no wheel gets another's libraries.
            with tarfile.open(sdist) as archive:
                archive.extractall(Path(scratch, tag))
            (source,) = Path(scratch, tag).iterdir()
            settings = os.environ | {"BOOLANG_PLATFORM": tag}
            subprocess.run([*build, options.outdir, "--wheel", source], check=True, env=settings)


if __name__ == "__main__":
    main()
