"""Install numkern from a wheel, from an sdist and from git, and run an example with each.

Each goes into a new virtual environment outside the checkout. Git installs the last commit, and the other
two the working tree. This needs the package `build`.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
EXAMPLE, EXAMPLE_NEEDS = "factor_analysis.py", ["scikit-learn"]
# Nothing may lead an environment back to the checkout, or to code compiled from it.
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "NUMBA_CACHE_DIR")
}


def run(*command: str | Path, cwd: Path) -> str:
    """What the command printed. If it fails, so does this script."""
    finished = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{finished.stdout}{finished.stderr}")
    return finished.stdout.strip()


def git_files(command: str, *options: str) -> set[Path]:
    return {Path(name) for name in run("git", command, "-z", *options, cwd=CHECKOUT).split("\0") if name}


def build(files: set[Path], scratch: Path) -> tuple[Path, Path]:
    """The wheel and the sdist, from a copy, because what an earlier build left could hide a missing file."""
    source, built = scratch / "source", scratch / "dist"
    for file in files:
        (source / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / file, source / file)
    run(sys.executable, "-m", "build", "--sdist", "--wheel", "--outdir", built, cwd=source)
    return next(built.glob("*.whl")), next(built.glob("*.tar.gz"))


def check(requirement: str | Path, files: set[Path], home: Path) -> None:
    venv.create(home, with_pip=True)
    python = home / ("Scripts" if os.name == "nt" else "bin") / "python"
    install = python, "-m", "pip", "install", "--no-compile"
    run(*install, requirement, cwd=home)

    # Before the example's packages come, which could supply a dependency that setup.cfg forgot.
    probe = "import numkern; assert numkern.logsumexp([0.0]) == 0; print(numkern.__file__)"
    installed = Path(run(python, "-c", probe, cwd=home)).resolve().parents[1]
    if not installed.is_relative_to(home):
        sys.exit(f"numkern was imported from {installed}, which is outside {home}")
    wanted = {file for file in files if file.parts[0] == "numkern"} | {Path("numkern/py.typed")}
    if missing := sorted(str(file) for file in wanted if not (installed / file).is_file()):
        sys.exit(f"{requirement} lacks {', '.join(missing)}")
    print(f"all {len(wanted)} files of the package are there, py.typed among them", flush=True)

    run(*install, *EXAMPLE_NEEDS, cwd=home)
    print(run(python, shutil.copy(CHECKOUT / "examples" / EXAMPLE, home), cwd=home), flush=True)


def main() -> None:
    listed = git_files("ls-files", "--cached", "--others", "--exclude-standard")
    working = {file for file in listed if (CHECKOUT / file).is_file()}
    committed = git_files("ls-tree", "-r", "--name-only", "HEAD")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder).resolve()
        wheel, sdist = build(working, scratch)
        ways: list[tuple[str, str | Path, set[Path]]] = [
            ("wheel", wheel, working),
            ("sdist", sdist, working),
            ("git", f"git+{CHECKOUT.as_uri()}", committed),
        ]
        for name, requirement, files in ways:
            print(f"== {name}", flush=True)
            check(requirement, files, scratch / name)
    print("numkern installs and runs in all three ways")


if __name__ == "__main__":
    main()
