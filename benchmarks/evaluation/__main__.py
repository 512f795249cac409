"""From eight LoRA checkpoints to a verdict on the 128 bundled conversations, beside a PEFT and transformers script.

python -m benchmarks.evaluation [FOLDER]

The folder keeps the checkpoints between runs. Both sides start cold: Modelyard with an empty home and no stack, and the
script as a new process. The script finds its models in the Hub's cache, whereas Modelyard downloads them.
"""

import json
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.evaluation.checkpoints import BASE, trained
from modelyard_gateway.datasets.lookup import BUNDLED_FILE
from tests.support.stack import REPOSITORY, Shell

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SAMPLING = {"temperature": 1.0, "top_k": 40, "top_p": 1.0}
TOKENS = 16


def with_modelyard(shell, checkpoints):
    recipe = SAMPLING | {"best_of": 1, "max_output_tokens": TOKENS}
    sets = [f"--set={name}={value}" for name, value in recipe.items()]
    started = time.time()
    verdict = shell.json("evaluate", *checkpoints, "--judge", JUDGE, *sets)
    seconds = time.time() - started
    created, ended = (datetime.fromisoformat(verdict[key]).timestamp() - started for key in ("created", "ended"))
    print(f"Modelyard: {seconds:.1f} s; the evaluation lasted from {created:.1f} s to {ended:.1f} s")
    for figures in verdict["models"].values():
        print(f"  {Path(figures['source']).name}  win rate {figures['win_rate']:.3f} on {figures['examples']} chats")
    return seconds, verdict["winner"] and verdict["models"][verdict["winner"]]["source"]


def with_script(shell, checkpoints):
    for repo in (BASE, JUDGE):
        snapshot_download(repo, allow_patterns=["*.json", "*.safetensors", "*.txt"], ignore_patterns=["*/*"])
    arguments = [BASE, JUDGE, json.dumps(SAMPLING | {"max_new_tokens": TOKENS}), str(BUNDLED_FILE), *checkpoints]
    started = time.time()
    means = json.loads(shell.run(sys.executable, "-m", "benchmarks.evaluation.peer", *arguments, cwd=REPOSITORY).stdout)
    seconds, ranking = time.time() - started, sorted(means, key=means.get, reverse=True)
    print(f"PEFT and transformers: {seconds:.1f} s")
    for checkpoint in ranking:
        print(f"  {Path(checkpoint).name}  mean score {means[checkpoint]:.2f}")
    return seconds, ranking[0]


def main(folder="~/.cache/modelyard/benchmark-checkpoints"):
    checkpoints = list(map(str, trained(Path(folder).expanduser().resolve())))
    with tempfile.TemporaryDirectory() as home, Shell(Path(home)) as shell:
        ours, our_winner = with_modelyard(shell, checkpoints)
        theirs, their_winner = with_script(shell, checkpoints)
    if our_winner != their_winner:
        sys.exit(f"Modelyard names {our_winner}, but the script names {their_winner}.")
    print(f"Both name {Path(our_winner).name}. Ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
