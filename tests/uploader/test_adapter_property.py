"""Whatever PEFT writes is served with the logits of the model that was trained, or is refused with its true cause.

To try many adapters, the uploader's steps run in this process and write to a folder.
"""

import json
import os
from collections import Counter
from random import Random

import pytest
import torch

from modelyard.errors import SubmissionError
from modelyard_engine.adapters.slots import Slots
from modelyard_engine.decoding.decoders import Size
from modelyard_engine.startup import load_decoder
from modelyard_uploader.building import adapter_file, pieces, shard
from modelyard_uploader.building.shard_task import AdapterTask, Method, ShardTask
from modelyard_uploader.building.writers import FileWriter
from modelyard_uploader.inspection import attachable
from modelyard_uploader.inspection.examine import examine
from modelyard_uploader.planning import attachment, layout
from modelyard_uploader.sources.access import Access
from modelyard_uploader.sources.checkpoint import locate
from tests.uploader.trainings import Training, draw

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
EXAMPLES = int(os.environ.get("MODELYARD_TEST_ADAPTERS", "100"))


@pytest.fixture(autouse=True)
def _in_small_pieces_to_a_folder(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", 4096)
    monkeypatch.setattr(adapter_file, "PartWriter", lambda path, _size: FileWriter(path))


@pytest.fixture(scope="module")
def base_for(tmp_path_factory):
    made = {}

    def base_for(training):
        if (key := (training.family, training.tied, training.stores_head)) not in made:
            made[key] = training.save_base(tmp_path_factory.mktemp("base"))
        return made[key]

    return base_for


@pytest.fixture(scope="module")
def outcomes():
    counts = Counter()
    yield counts
    print(f"\n{dict(counts)}")


def merged(checkpoint, folder):
    (scratch := folder / "scratch").mkdir(parents=True)
    description, contents = examine(checkpoint, scratch)
    shards, weights, digests = layout.lay_out(contents.shards, None), checkpoint.adapter.weights, set()
    (scratch / "adapter").write_bytes(b"".join(weights.chunks()))
    for one in shards:
        method, to, is_adapter = Method(True, (), 1), folder / one.name, one.shard.file == weights
        task = ShardTask(one, None, method, to, scratch, scratch / "adapter", is_adapter)
        digests.update(shard.convert(task, lambda _: None).tied_digests)
    for name, body in layout.documents(description, contents, shards, None, untie=len(digests) > 1).items():
        (folder / name).write_bytes(body)
    return description


def attached(checkpoint, folder):
    """False if it cannot be."""
    if isinstance(pairs := attachable.pairs_of(checkpoint.adapter), str):
        return False
    try:
        plan = attachment.lay_out(
            checkpoint.adapter.weights, pairs, attachable.layers_of(checkpoint.documents["config.json"])
        )
    except SubmissionError as error:
        assert error.code == "adapter_not_attachable"
        return False
    folder.mkdir()
    adapter_file.convert(AdapterTask(plan, folder / plan.file.name, folder), lambda _: None)
    (folder / "adapter_config.json").write_bytes(plan.config)
    return True


@torch.no_grad()
def assert_engine_attaches(base, adapter, trained):
    model, decoder = load_decoder(base, torch.device("cpu"), 100)
    slots, prompt = Slots(model, decoder, 1, 8), [5, 300, 17, 399, 41]
    opened = slots.open(adapter)
    slots.bring(opened, [opened])
    with slots.applying([opened]):
        logits = decoder.prefill(prompt, Size(len(prompt), 1, 1))[1]
    wanted = trained(torch.tensor([prompt])).logits[0, -1]
    torch.testing.assert_close(logits.flatten()[: len(wanted)], wanted, atol=2e-4, rtol=0)


def train(seed, base_for, folder):
    random = Random(seed)
    for attempt in range(50):
        training, adapter = draw(random), folder / f"adapter-{attempt}"
        base = base_for(training)
        try:
            trained = training.run(base, adapter)
            return training, base, adapter, trained, training.logits(trained)
        except (ValueError, TypeError, RuntimeError, AttributeError, KeyError):
            continue
    raise AssertionError("PEFT rejects every combination of options")


def true_cause(training: Training, message, reloaded_is_same):
    options = training.options
    named = options["target_modules"]
    causes = {
        "init_lora_weights": lambda: options.get("init_lora_weights") in ("pissa", "olora"),
        "lora_bias": lambda: options.get("lora_bias"),
        "kasa_config": lambda: "kasa_config" in options,
        "DoRA": lambda: options.get("use_dora") and (training.family == "gpt2" or "embed_tokens" in named),
        "does not hold the new rows": lambda: not reloaded_is_same(),
    }
    return next((cause for cause, is_true in causes.items() if cause in message and is_true()), None)


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_an_adapter_is_served_as_it_was_trained_or_refused_with_its_true_cause(seed, base_for, outcomes, tmp_path):
    training, base, adapter, trained, wanted = train(seed, base_for, tmp_path)
    print(training)
    checkpoint = locate(Access("admin", None, {}, [], True, None), str(adapter))
    try:
        description = merged(checkpoint, tmp_path / "merged")
    except SubmissionError as error:

        def reloaded_is_same():
            return torch.allclose(training.logits(training.reload(base, adapter)), wanted, atol=1e-4)

        cause = true_cause(training, error.message, reloaded_is_same)
        assert cause, error.message
        outcomes[cause] += 1
        return
    torch.testing.assert_close(training.served_logits(tmp_path / "merged"), wanted, atol=2e-4, rtol=0)
    if training.tied and not training.scores:
        config = json.loads((tmp_path / "merged" / "config.json").read_text())
        assert description.adapter_unties is (config.get("tie_word_embeddings") is False)
    outcomes["merged"] += 1
    if attached(checkpoint, tmp_path / "attached"):
        assert_engine_attaches(base, tmp_path / "attached", trained)
        outcomes["also attached"] += 1
