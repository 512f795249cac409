"""The tests that download the pinned release of vLLM. CONTRIBUTING.md says what to do when one fails."""

import operator
import os
import re
import shlex
import subprocess
import sys
import tomllib
from functools import reduce
from importlib.metadata import version

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from modelyard.runtimes.commands import VLLM_MODULE
from modelyard_uploader.planning.engine_support import ALWAYS_TIED, LORA_FAMILIES
from tests.support.vllm_facts import models
from tests.support.vllm_facts.files import generate
from tests.support.vllm_facts.source import REPOSITORY, pinned_source

pytestmark = pytest.mark.slow

# Rules that are code in vLLM and not tables, so that Modelyard repeats them by hand. Each is known by a line of it.
RULES = [
    (f"{models.QUANTIZATION}.utils.gptq_utils", "if dynamic_desc_act and dynamic_group_size != -1:"),
    (f"{models.QUANTIZATION}.compressed_tensors.compressed_tensors", "Sparsity support has been removed"),
    (f"{models.QUANTIZATION}.inc.inc", 'hf_quant_cfg.get("quant_method", None) == "auto-round"'),
    ("vllm.model_executor.models.transformers.base", "not support MXFP4 quantization"),
    (models.REGISTRY, "transformers_model_cls.is_backend_compatible()"),
    ("vllm.config.model", "if config_dtype == torch.float32:\n        config_dtype = preferred_dtype"),
    ("vllm.platforms.cuda", "if self.has_device_capability(80):\n            # Ampere"),
    ("vllm._custom_ops", "assert out_dtype is torch.bfloat16 or out_dtype is torch.float16"),
    ("vllm.lora.ops.triton_ops.lora_shrink_op", "assert inputs.dtype in [torch.float16, torch.bfloat16]"),
    (VLLM_MODULE, 'if __name__ == "__main__":'),
]
# A few quick tests for each package of the overlay: fastapi, transformers and llguidance.
WITH_OVERLAY = [
    "tests/gateway/test_contract.py::test_every_operation_is_described_with_its_body_its_answer_and_its_errors",
    "tests/gateway/test_bodies.py::test_the_key_and_its_role_are_checked_before_the_body",
    "tests/gateway/test_openai.py::test_one_candidate_streams_as_it_is_written_and_the_best_of_several_at_the_end",
    "tests/shared/inference/replies/test_reading.py::test_what_models_write_but_templates_do_not_is_read_too",
    "tests/uploader/test_checkpoints.py::test_the_kv_cache_is_sized_for_the_widest_layer_where_layers_differ",
    "tests/engine/test_grammars.py",
]


@pytest.fixture(scope="module")
def source():
    return pinned_source()


def test_the_generated_facts_are_those_of_the_source(source):
    for path, text in generate(source).items():
        assert path.read_text() == text, "run `make vllm-facts`"


def test_the_rules_that_are_repeated_by_hand_are_still_there(source):
    assert [(module, line) for module, line in RULES if line not in source.texts[module]] == []


def test_vllm_has_lora_for_each_family_that_takes_adapters(source):
    homes = models.architectures(source)
    for family in LORA_FAMILIES.split():
        assert "SupportsLoRA" in [node.name for _, node in source.lineage(*homes[f"{family}ForCausalLM"])], family


def test_vllm_makes_no_head_for_the_families_that_it_always_ties(source):
    homes = models.architectures(source)
    for family in ALWAYS_TIED.split():
        module, _ = homes.get(f"{family}ForCausalLM") or homes[f"{family}ForConditionalGeneration"]
        assert not module.endswith(".transformers"), family
        assert "ParallelLMHead(" not in source.texts[module], family


def overlay_for(source):
    """What `[gpu]` installs in place of the tests' versions. Only torch is left out, because of its size."""
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    extras = (lines for name, lines in project["optional-dependencies"].items() if name != "dev")
    ours = [Requirement(line) for lines in (project["dependencies"], *extras) for line in lines]
    theirs = map(Requirement, re.findall(r"(?m)^Requires-Dist: (.+)", source.metadata))
    overlay = {}
    for wanted in (one for one in theirs if one.marker is None or one.marker.evaluate({"extra": ""})):
        own = [one.specifier for one in ours if canonicalize_name(one.name) == canonicalize_name(wanted.name)]
        # No other package is as sensitive to a patch release as transformers.
        if (
            own
            and wanted.name != "torch"
            and (wanted.name == "transformers" or version(wanted.name) not in wanted.specifier)
        ):
            overlay[wanted.name] = reduce(operator.and_, own, wanted.specifier)
    return overlay


def test_the_services_work_with_the_packages_that_vllm_asks_for(source, tmp_path):
    overlay = overlay_for(source)
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-compile",
        "--no-deps",
        "--target",
        tmp_path / "site",
    ]
    subprocess.run([*pip, *(f"{name}{versions}" for name, versions in overlay.items())], check=True)
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    script = f"""
import importlib, sys, pytest
for name in {list(overlay)}:
    assert importlib.import_module(name).__file__.startswith({str(tmp_path)!r}), name
sys.exit(pytest.main(sys.argv[1:]))
"""
    tests = shlex.split(os.environ.get("MODELYARD_TEST_WITH_GPU_PACKAGES", "")) or WITH_OVERLAY
    command = [sys.executable, "-c", script, "-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "tests", *tests]
    done = subprocess.run(
        command, cwd=REPOSITORY, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, f"With {overlay}:\n{done.stdout}{done.stderr}"
