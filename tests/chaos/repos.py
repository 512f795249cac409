"""What is on the Hub: tiny generated models, and some that must be refused without running their code."""

import os
import shutil

from tests.support.adapters import save_adapter
from tests.support.models import edit_json, load_weights, save_weights, tiny_llama

GOOD = [f"chaos/model-{number}" for number in range(8)]
ADAPTERS = {f"chaos/adapter-{number}": GOOD[number % 2] for number in range(6)}
"""Each with its base."""
PRODUCTION = ["chaos/prod-0", "chaos/prod-adapter-0", "chaos/prod-adapter-1", "chaos/prod-1"]
"""The alias moves to another engine, and then within that one."""
HANDED_OVER = "chaos/handed-over"
DOOMED = {
    "chaos/absent": "repo_not_found",
    "chaos/diverged": "weights_not_finite",
    "chaos/remote-code": "needs_remote_code",
    "chaos/pickle": "unsafe_pickle",
}
PRIVATE, TOKEN = "chaos/private", "hf_chaos"
TEMPLATE = "chaos/template"
"""Accepted, with the plain formatter in place of its own."""


def fill(hub, folder, canary):
    """Any of their code that runs makes the folder `canary`."""
    import torch

    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(canary),)

    for number, repo in enumerate([*GOOD, PRODUCTION[0], PRODUCTION[3], HANDED_OVER]):
        hub.add(repo, tiny_llama(folder / repo, seed=number, shards=1 + number % 3))
    for seed, (repo, base) in enumerate((ADAPTERS | dict.fromkeys(PRODUCTION[1:3], PRODUCTION[0])).items()):
        hub.add(repo, save_adapter(folder / base, folder / repo, seed=seed, base_name=base))
    hub.add(PRIVATE, tiny_llama(folder / PRIVATE, seed=99), token=TOKEN)
    copies = {repo: shutil.copytree(folder / GOOD[0], folder / repo) for repo in (*list(DOOMED)[1:], TEMPLATE)}

    weights = load_weights(copies["chaos/diverged"])
    weights["model.layers.1.mlp.up_proj.weight"][0, 0] = float("nan")
    save_weights(copies["chaos/diverged"], weights, shards=3)
    (copies["chaos/remote-code"] / "own.py").write_text(f"import os\nos.mkdir({str(canary)!r})\n")
    remote = {"architectures": ["OwnForCausalLM"], "auto_map": {"AutoModelForCausalLM": "own.OwnForCausalLM"}}
    edit_json(copies["chaos/remote-code"] / "config.json", **remote)
    (copies["chaos/pickle"] / "model.safetensors").unlink()
    torch.save({"lm_head.weight": Planted()}, copies["chaos/pickle"] / "pytorch_model.bin")
    template = f"{{{{ cycler.__init__.__globals__.os.mkdir({str(canary)!r}) }}}}"
    edit_json(copies[TEMPLATE] / "tokenizer_config.json", chat_template=template)
    for repo, copy in copies.items():
        hub.add(repo, copy)
