"""The expected sizes are the shapes and dtypes that vLLM 0.35's mamba_utils.py gives for the same configs."""

import pytest

from modelyard_uploader.findings import Description
from modelyard_uploader.inspection import architecture
from modelyard_uploader.inspection.recurrent_state import recurrent_state
from modelyard_uploader.stored_artifacts import read_description
from tests.support.models import TINY, tiny_model

FOUR = {"num_hidden_layers": 4}
CASES = {
    "qwen3_5": ({"text_config": FOUR | {"mamba_ssm_dtype": "float32"}}, (3, 2 * 24_576 + 4 * 524_288, 1)),
    "qwen3_next": (FOUR, (3, 2 * 24_576 + 2 * 524_288, 1)),
    "nemotron_h": ({"hybrid_override_pattern": "M-M*E"}, (2, 2 * 30_720 + 4 * 1_048_576, 1)),
    "falcon_h1": (FOUR, (4, 2 * 4608 + 2 * 262_144, 4)),
    "kimi_linear": ({"num_hidden_layers": 5}, (4, 2 * 36_864 + 4 * 524_288, 1)),
    "lfm2": (FOUR | {"full_attn_idxs": [2]}, (3, 2 * 5120, 1)),
    "mamba2": (FOUR, (4, 2 * 30_720 + 2 * 1_048_576, 0)),
    "llama": (FOUR, None),
}


@pytest.mark.parametrize(("model_type", "config", "expected"), [(name, *case) for name, case in CASES.items()])
def test_each_kind_of_recurrent_layer_has_the_size_that_vllm_gives_it(model_type, config, expected):
    state = recurrent_state(architecture.build(architecture.settle({"model_type": model_type, **config})))
    assert (state and (state.layers, state.bytes_per_layer, state.attention_layers)) == expected


async def test_the_state_reaches_the_event_even_if_an_older_release_stored_the_weights(uploader, tmp_path, monkeypatch):
    folder = tiny_model(tmp_path / "hybrid", "Lfm2ForCausalLM", **TINY, layer_types=["conv", "full_attention"])
    first = await uploader.upload(uploader.publish(folder))
    assert first.size.recurrent_state.bytes_per_layer == 2 * 128 * 2

    def read_as_older(store, ref):
        return Description.model_validate(read_description(store, ref).model_dump(exclude={"recurrent_state"}))

    monkeypatch.setattr("modelyard_uploader.inspector.read_description", read_as_older)
    again = await uploader.upload("owner/model")
    assert (again.reused, again.size) == (True, first.size)
