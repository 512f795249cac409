"""How long `modelyard run` takes in a new home, beside one answer from transformers' `pipeline`. The two take turns.

python benchmarks/first_run.py [--rounds N] [--case NAME]...
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from statistics import median

from huggingface_hub import snapshot_download

from modelyard.settings import load_settings
from modelyard_cli.stack import programs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
ONE_ANSWER = f"""
from transformers import pipeline
pipeline("text-generation", "{MODEL}")([{{"role": "user", "content": "{QUESTION}"}}], max_new_tokens=64)
"""
PEER = "one answer from transformers' pipeline"
UNMEASURED = {"MODELYARD_PROFILE_SECONDS": "0", "MODELYARD_SCORE_SECONDS": "0"}
CASES = {
    "unmeasured": UNMEASURED,
    "short-check": UNMEASURED | {"MODELYARD_STRESS_REQUESTS": "1"},
    "default": {},
}
MILESTONES = {"Submitted ": "stack up", "✓ deploying": "engine up", "✓ checking": "checked", f"> {QUESTION}": "reply"}


def timed(arguments: list[str], variables: dict[str, str]) -> dict[str, float]:
    """Runs Python and passes its output on. Returns the seconds until each milestone, and until the exit."""
    found: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | {"MODELYARD_HOME": home, "HF_HUB_DISABLE_TELEMETRY": "1"} | variables
        started = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, *arguments], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            for line in process.stdout or ():
                print(line, end="", file=sys.stderr)
                found |= {name: time.perf_counter() - started for mark, name in MILESTONES.items() if mark in line}
        if process.returncode:
            sys.exit(process.returncode)
        return found | {"exit": time.perf_counter() - started}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--case", action="append", choices=CASES)
    options = parser.parse_args()
    # Untimed: the servers, and the peer's copy of the model. Modelyard downloads its own each time.
    for program in (programs.NATS, programs.MINIO):
        programs.obtain(program, load_settings())
    snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])

    times: dict[str, list[float]] = defaultdict(list)
    for _ in range(options.rounds):
        times[PEER].append(timed(["-c", ONE_ANSWER], {})["exit"])
        for case in options.case or CASES:
            for milestone, seconds in timed(
                ["-m", "modelyard_cli", "run", MODEL, "--ask", QUESTION], CASES[case]
            ).items():
                times[f"{case}, {milestone}"].append(seconds)
    for name, all_seconds in times.items():
        middle, spread = median(all_seconds), f"{min(all_seconds):.1f} to {max(all_seconds):.1f}"
        print(f"{name}: median {middle:.1f} s ({spread}); ratio {middle / median(times[PEER]):.2f}")


if __name__ == "__main__":
    main()
