"""The tests that download the pinned release of vLLM. CONTRIBUTING.md says what to do when one fails."""

import pytest

from modelyard.runtimes.commands import VLLM_MODULE
from modelyard_uploader.planning.engine_support import ALWAYS_TIED, LORA_FAMILIES
from tests.support.vllm_facts import models
from tests.support.vllm_facts.files import generate
from tests.support.vllm_facts.source import pinned_source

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
