import os
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
from huggingface_hub import snapshot_download

from tests.support.adapters import save_adapter
from tests.support.stack import Shell
from tests.support.vllm import vllm_command

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
VARIANTS = os.environ.get("MODELYARD_TEST_CLIENTS", "").split(",")


class Served(NamedTuple):
    shell: Shell
    name: str
    key: str
    """An app's."""
    weights: Path
    adapter: Path | None

    @property
    def base_url(self):
        return f"{self.shell.client.url}/v1"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """SmolLM2's own template takes no tools, so this copy has one that does."""
    folder = tmp_path_factory.mktemp("clients")
    files = ["model.safetensors", "*config.json", "tokenizer.json", "special_*.json"]
    weights = shutil.copytree(snapshot_download(REPO, allow_patterns=files, ignore_patterns="*/*"), folder / "smol")
    shutil.copy(Path(__file__).with_name("tools.jinja"), weights / "chat_template.jinja")
    submission, adapter = {"model_repo": str(weights), "preset": "api", "quantization_mode": "none"}, None
    if "adapter" in VARIANTS:
        adapter = save_adapter(weights, folder / "lora", strength=0.02)
        submission |= {"model_repo": str(adapter), "adapter_mode": "attach"}
    engine = {"MODELYARD_VLLM_COMMAND": vllm_command()} if "vllm" in VARIANTS else {"MODELYARD_ENGINE": "builtin"}
    with Shell(folder / "home", CUDA_VISIBLE_DEVICES="", MODELYARD_STRESS_REQUESTS="1", **engine) as shell:
        shell.up()
        name = shell.client.submit(submission)
        assert shell.client.wait(name)["error"] is None
        record = shell.until(name, stage="serving")
        assert (record["engine"].startswith("vllm"), bool(record["served_as"])) == ("vllm" in VARIANTS, bool(adapter))
        yield Served(shell, name, shell.client.create_key("site", "app")["key"], weights, adapter)
