"""Fidelity as Modelyard measures it, beside the exact figures from transformers in float32.

python -m benchmarks.fidelity [REPO [SCHEME ...]]

The text is the bundled dataset. The first scheme needs the twin, and the others find its log-probabilities stored.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from modelyard_gateway.datasets.lookup import BUNDLED_FILE
from tests.support.fidelity import as_served, exact_fidelity
from tests.support.stack import Shell

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIGURES = ("kl_mean", "kl_p99", "same_top_token", "perplexity_ratio", "tokens")


def measured(home, repo, schemes):
    """For each scheme: its figures, the seconds that they took, and the folder that its engine had loaded."""
    found = {}
    with Shell(
        home, MODELYARD_PROFILE_SECONDS="0", MODELYARD_SCORE_SECONDS="0", MODELYARD_STRESS_REQUESTS="1"
    ) as shell:
        shell.up()
        for scheme in schemes:
            name = shell.client.submit(
                {"model_repo": repo, "quantization_mode": scheme, "generation_params": {"best_of": 1}}
            )
            address = shell.until(name, stage="serving")["artifact"]["uri"].split("/")[-3]
            started = time.monotonic()
            figures = shell.json("fidelity", name)
            [folder] = home.glob(f"cache/*/{address}-*/files")
            found[scheme] = figures | {"seconds": time.monotonic() - started, "folder": str(folder)}
    return found


def exact(repo, folders):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    source = AutoModelForCausalLM.from_pretrained(repo, dtype="float32").eval()
    conversations = [json.loads(line)["messages"] for line in BUNDLED_FILE.read_text().splitlines()]
    served = {scheme: as_served(folder) for scheme, folder in folders.items()}
    return exact_fidelity(source, served, AutoTokenizer.from_pretrained(repo), conversations)


def show(ours, theirs):
    for scheme, own in ours.items():
        print(f"{scheme}: measured in {own['seconds']:.0f} s, with a standard error of {own['kl_standard_error']:.2g}")
        for name in FIGURES:
            figure, truth = own[name], theirs[scheme][name]
            print(f"  {name:<18}{figure:<10.4g}exact {truth:<10.4g}{figure / truth - 1:+.1%}")


def main(repo=REPO, *schemes):
    with tempfile.TemporaryDirectory() as home:
        ours = measured(Path(home), repo, schemes or ("fp8", "w4a16"))
        show(ours, exact(repo, {scheme: own["folder"] for scheme, own in ours.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
