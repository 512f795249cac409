"""How long the light commands take, each beside the least that Python needs for such a job.

python benchmarks/commands.py
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELYARD = str(Path(sys.executable).with_name("modelyard"))
UNMEASURED = ["env", "MODELYARD_PROFILE_SECONDS=0", "MODELYARD_SCORE_SECONDS=0"]


def seconds(command: list[str], home: Path) -> float:
    environment = os.environ | {"MODELYARD_HOME": str(home), "HF_HUB_DISABLE_TELEMETRY": "1"}
    started = time.perf_counter()
    subprocess.run(command, env=environment, check=True, capture_output=True)
    return time.perf_counter() - started


def report(name: str, ours: list[float], peer: str, theirs: list[float]) -> None:
    print(
        f"{name}: median {median(ours):.2f} s ({min(ours):.2f} to {max(ours):.2f}); "
        f"{peer} {median(theirs):.2f} s; ratio {median(ours) / median(theirs):.1f}",
        flush=True,
    )


def main(scratch: Path) -> None:
    home = scratch / "kept"
    try:
        seconds([*UNMEASURED, MODELYARD, "run", MODEL, "--keep"], home)
        listed = subprocess.check_output([MODELYARD, "list"], env=os.environ | {"MODELYARD_HOME": str(home)}, text=True)
        status = [MODELYARD, "status", listed.splitlines()[1].split()[0]]
        bare = [seconds([sys.executable, "-c", "import urllib.request"], home) for _ in range(11)]
        for name, command in (("--help", [MODELYARD, "--help"]), ("status", status)):
            report(name, [seconds(command, home) for _ in range(11)], "Python importing urllib", bare)
    finally:
        seconds([MODELYARD, "down"], home)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
