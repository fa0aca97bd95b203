"""What `make` does, on any system: set up a virtual environment, and run or test in it."""

import argparse
import contextlib
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TORCH = "torch==2.13.0"  # The one that the figures are from. A torch that is there already stays.
_HAS_TORCH = "import importlib.util as u; raise SystemExit(not u.find_spec('torch'))"
_PYTEST = "pytest -q -n auto --maxprocesses 4 --dist worksteal -m"
_QUICK = "not learning and not slurm"
TARGETS = {
    "run": ["python train.py"],
    "test": [
        "ruff check .",
        "ruff format --check .",
        "lint-imports",
        "mypy",
        f"{_PYTEST} '{_QUICK} and not processes and not extras'",
    ],
    "test-extras": [f"{_PYTEST} '{_QUICK} and not processes and extras'"],
    "test-processes": [f"{_PYTEST} '{_QUICK} and processes'"],
    "test-learning": ["pytest -m learning -n auto -rP"],
    "test-cuda": ["pytest -m cuda"],
    "test-slurm": ["pytest -m slurm"],
}


def call(*command: str | Path) -> None:
    print(*command, flush=True)
    process = subprocess.Popen(command, cwd=ROOT)
    while process.returncode is None:
        with contextlib.suppress(KeyboardInterrupt):  # It reaches the run too, which must save.
            process.wait()
    if process.returncode:
        sys.exit(process.returncode)


def set_up(venv: Path, extra: str) -> Path:
    """The folder of the environment's programs. It installs again when pyproject.toml changes."""
    programs = venv / ("Scripts" if sys.platform == "win32" else "bin")
    if not programs.exists():
        call(sys.executable, "-m", "venv", venv)
    stamp = venv / f"{extra or 'core'}.installed"
    if not stamp.exists() or stamp.stat().st_mtime < (ROOT / "pyproject.toml").stat().st_mtime:
        if subprocess.run([programs / "python", "-c", _HAS_TORCH]).returncode:
            call(programs / "python", "-m", "pip", "install", TORCH)
        call(programs / "python", "-m", "pip", "install", "-e", f".[{extra}]" if extra else ".")
        stamp.touch()
    return programs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--venv", type=Path, default=ROOT / ".venv")
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for train.py, or for pytest")
    args = parser.parse_args()
    programs = set_up(args.venv.absolute(), "" if args.target == "run" else "dev")
    commands = [shlex.split(line) for line in TARGETS[args.target]]
    commands[-1] += args.arguments
    for program, *arguments in commands:
        call(programs / program, *arguments)


if __name__ == "__main__":
    main()
