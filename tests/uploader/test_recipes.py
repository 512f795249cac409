"""How a model is prompted and sampled: by its own template, apart from its weights, and with defaults that suit it."""

import hashlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from modelyard.artifacts.manifest import Manifest
from modelyard.broker.buckets.rows import Presence
from modelyard.domain.chat.conversation import Conversation
from modelyard.domain.chat.formatter import PRESETS
from modelyard.domain.chat.template import MAX_SOURCE_BYTES
from modelyard.domain.engines.engine import Setup
from modelyard.domain.submissions import events as ev
from modelyard.domain.submissions.submission import GenerationParams, Submission
from modelyard.errors import SubmissionError
from modelyard_uploader.findings import OwnChat
from modelyard_uploader.inspection.chat_template import chat_of
from modelyard_uploader.planning.recipe import recipe_for
from modelyard_uploader.sources.template_files import TemplateSource
from tests.support import samples
from tests.support.buckets import Buckets
from tests.support.models import CHATML, edit_json, tiny_scorer
from tests.support.waiting import eventually
from tests.uploader.test_planning import LARGE
from tests.uploader.test_template_files import NAMES

THINKING = CHATML + "{% if add_generation_prompt %}<think>{{ '</think>' if enable_thinking is false }}{% endif %}"
GREETING = "{{ bos_token }}{{ greeting }}" + CHATML.replace("<|im_end|>", "<|endoftext|>")
CHAT = [{"role": role, "content": f"As the {role}."} for role in ("assistant", "user", "system", "user")]


def planned(source=CHATML, limit=32768, **fields):
    submission, notes = Submission(model_repo="a/b", **fields), []
    chat = (
        chat_of(TemplateSource(source), NAMES, submission.chat_template_kwargs or {}, "chat") if source else OwnChat()
    )
    return recipe_for(LARGE.model_copy(update={"context_limit": limit}), chat, submission, notes), " ".join(notes)


def lengths(recipe):
    params = recipe.generation_params
    return params.max_input_tokens, params.max_output_tokens, params.context_length


def test_only_a_model_that_reasons_through_its_template_gets_other_default_lengths():
    assert planned()[0].generation_params.model_dump() == GenerationParams(stopping_words=[]).model_dump()
    recipe, notes = planned(THINKING)
    assert (lengths(recipe), recipe.generation_params.stopping_words) == ((1024, 2048, 3072), [])
    assert ("reasoning" in recipe.supports, "reasons before it answers" in notes) == (True, True)
    assert lengths(planned(THINKING, limit=2048)[0]) == (1024, 1024, 2048)
    assert lengths(planned(THINKING, generation_params={"max_output_tokens": 9})[0]) == (1024, 9, 1033)
    for fields in ({"chat_template_kwargs": {"enable_thinking": False}}, {"formatter": "chatml"}):
        recipe, notes = planned(THINKING, **fields)
        assert (lengths(recipe), "defaults are not raised" in notes) == ((1024, 64, 1088), True)


def test_the_api_preset_shares_one_context_between_input_and_output():
    for source in (CHATML, THINKING, None):
        params = planned(source, preset="api")[0].generation_params
        assert (params.best_of, params.overflow, params.stopping_words) == (1, "refuse", [])
        assert (params.context_length, params.input_limit, params.output_limit(192)) == (8192, 8191, 8000)
    assert lengths(planned(preset="api", limit=2048)[0]) == (2048, 2048, 2048)
    assert lengths(planned(preset="api", generation_params={"max_context_tokens": 20000})[0]) == (20000,) * 3
    assert (
        planned(preset="api", generation_params={"max_input_tokens": 16000})[0].generation_params.input_limit == 16000
    )


CHOICES = {name: st.integers(2, 20000) for name in ("max_input_tokens", "max_output_tokens", "max_context_tokens")}
CHOICES |= {"best_of": st.just(4), "overflow": st.just("truncate"), "stopping_words": st.just(["\n"])}


@given(st.fixed_dictionaries({}, optional=CHOICES), st.integers(2, 20000))
def test_a_choice_wins_over_the_preset_or_is_refused_if_the_model_cannot_hold_it(chosen, limit):
    if any(value > limit for name, value in chosen.items() if name.startswith("max_")):
        with pytest.raises(SubmissionError, match=f"holds {limit} tokens"):
            planned(None, limit, preset="api", generation_params=chosen)
    else:
        params = planned(None, limit, preset="api", generation_params=chosen)[0].generation_params
        assert params.model_dump(include=set(chosen)) == chosen
        assert params.input_limit < params.context_length <= limit


def test_no_template_and_no_variable_is_passed_over_in_silence():
    recipe, notes = planned("{#" + "x" * MAX_SOURCE_BYTES + "#}" + CHATML)
    assert (recipe.prompt_format, recipe.formatter) == ("formatter", PRESETS["chatml"])
    assert "only approximates the model's chat template: it has 131" in notes
    assert "has no effect" in planned(formatter="plain", chat_template_kwargs={"a": 1})[1]
    with pytest.raises(SubmissionError, match=r"cannot be applied.*Too hard"):
        planned("{{ raise_exception('Too hard') if effort }}" + CHATML, chat_template_kwargs={"effort": 11})


async def test_a_new_template_moves_no_weights_and_fits_the_same_engine(uploader, llama):
    first = await uploader.upload(uploader.publish(llama))
    assert (first.prompt_format, first.schema_version, first.formatter) == ("chat_template", 2, PRESETS["chatml"])
    uploader.hub.requests.clear()
    edit_json(llama / "tokenizer_config.json", chat_template=GREETING)
    edited = await uploader.upload(uploader.publish(llama), chat_template_kwargs={"greeting": "Ahoy"})
    name = uploader.last
    edit_json(llama / "tokenizer_config.json", chat_template=...)
    (llama / "chat_template.jinja").write_text("Moved. " + CHATML)
    moved = await uploader.upload(uploader.publish(llama), formatter="plain")
    assert (moved.prompt_format, moved.schema_version) == ("formatter", 1)
    replayed = await uploader.upload("owner/model", artifact_of=name)

    uploads = first, edited, moved, replayed
    assert [one.chat_template.source for one in uploads] == [CHATML, GREETING, "Moved. " + CHATML, GREETING]
    assert [one.chat_template.end_tokens for one in uploads] == [[2], [0], [2], [0]]
    assert edited.chat_template.variables == first.chat_template.variables | {"greeting": "Ahoy"}
    assert replayed.chat_template.variables == first.chat_template.variables
    setups = [Setup.exactly(samples.submitted(), one) for one in uploads]
    assert (setups, uploader.hub.weight_bytes) == ([setups[0]] * 4, 0)


async def test_a_preview_is_what_transformers_gives_whether_the_model_is_stored_or_not(uploader, llama):
    edit_json(llama / "tokenizer_config.json", chat_template=GREETING)
    repo, fields = uploader.publish(llama), {"preview": Conversation(CHAT), "chat_template_kwargs": {"greeting": "Hi"}}
    before = await uploader.verdict(repo, **fields)
    assert (uploader.hub.downloads, uploader.store.sizes()) == ([], {})
    tokenizer = AutoTokenizer.from_pretrained(llama)
    text = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False, greeting="Hi")
    assert (before.preview.model_input, before.preview.tokens) == (text, tokenizer.encode(text))
    assert (before.plan.prompt_format, "logprobs" in before.plan.supports) == ("chat_template", True)

    await uploader.upload(repo)
    assert (await uploader.verdict(repo, **fields)).preview == before.preview
    refused = await uploader.verdict(repo, preset="api", generation_params={"max_context_tokens": 16}, **fields)
    assert refused.error.code == "context_length_exceeded"


@pytest.mark.slow
async def test_a_template_with_a_long_text_of_its_own_gets_room_for_it(uploader, llama):
    edit_json(llama / "config.json", max_position_embeddings=8192)
    edit_json(llama / "tokenizer_config.json", chat_template="{{ word * 1500 }}" + CHATML)
    repo, fields = uploader.publish(llama), {"chat_template_kwargs": {"word": "#"}}
    verdict = await uploader.verdict(repo, preview=Conversation(CHAT), **fields)
    assert (verdict.preview.dropped_input_tokens, verdict.preview.model_input.count("#")) == (0, 1500)
    assert 2524 < verdict.plan.generation_params.max_input_tokens < 2560
    refused = await uploader.verdict(repo, generation_params={"max_input_tokens": 1024}, **fields)
    assert refused.error.code == "context_too_short"
    edit_json(llama / "tokenizer_config.json", chat_template="{{ ' the' * 300 }}" + CHATML)
    assert (await uploader.plan(uploader.publish(llama))).generation_params.max_input_tokens == 1024


@pytest.mark.slow
async def test_a_scorer_reads_an_answered_chat_through_its_template(uploader, tmp_path):
    scorer, chat = tiny_scorer(tmp_path / "scorer"), [CHAT[1], CHAT[0]]
    verdict = await uploader.verdict(uploader.publish(scorer), preview=Conversation(chat))
    assert verdict.preview.model_input == AutoTokenizer.from_pretrained(scorer).apply_chat_template(
        chat, tokenize=False
    )
    assert (await uploader.upload("owner/model")).recipe.template_in_use.source == CHATML


@pytest.mark.slow
async def test_beside_an_older_worker_a_template_waits_and_a_formatter_does_not(uploader, llama):
    repo, workers = uploader.publish(llama), Buckets(uploader.broker).workers
    await workers.put("old", Presence(service="gateway", host="here", pid=1))
    waiting = await uploader.submit(repo)

    async def says_why():
        return "older release: gateway" in await uploader.log(waiting)

    await eventually(says_why)
    await workers.put("old", Presence(service="gateway", host="here", pid=1))
    assert (await uploader.upload(repo, formatter="chatml")).schema_version == 1
    await workers.delete("old")
    assert (await uploader.outcome(waiting)).prompt_format == "chat_template"


def legacy_address(folder):
    """As release 0.1 made it, for a model that is not quantized."""

    def digest(file):
        body = file.read_bytes()
        if file.suffix == ".safetensors":
            return f"sha256:{hashlib.sha256(body).hexdigest()}"
        return "git:" + hashlib.sha1(b"blob %d\0" % len(body) + body).hexdigest()

    fingerprint = hashlib.sha256(json.dumps(sorted((one.name, digest(one)) for one in folder.iterdir())).encode())
    return hashlib.sha256(f"1 none {fingerprint.hexdigest()}".encode()).hexdigest()[:40]


@pytest.mark.slow
async def test_what_an_earlier_release_stored_is_reused_and_its_rollback_keeps_its_prompts(uploader, llama):
    store, registry = uploader.store, Buckets(uploader.broker).artifacts
    new = await uploader.upload(uploader.publish(llama), quantization_mode="none")
    files = await uploader.fetch(new)
    style = {"formatter": PRESETS["chatml"].model_dump(), "preamble": "", "end_token": 2, "has_system_turn": True}
    edit_json(files / "modelyard-description.json", token_names=..., chat=style)
    ref = ev.ArtifactRef(address=legacy_address(llama), generation=1)
    await registry.join(ref.address, "old")
    store.put_manifest(ref, Manifest(files=[store.put(ref, one.name, one.read_bytes()) for one in files.iterdir()]))
    await registry.mark_ready(ref)
    old = new.model_copy(update={"artifact": ref, "chat_template": None, "prompt_format": "formatter"})
    await uploader.broker.events.append("old", old)
    await uploader.broker.events.append("old", samples.submitted(quantization_mode="none"))

    uploader.hub.requests.clear()
    again = await uploader.upload("owner/model", quantization_mode="none")
    assert (again.artifact, again.recipe, uploader.hub.weight_bytes) == (ref, new.recipe, 0)
    replayed = await uploader.upload("owner/model", quantization_mode="none", artifact_of="old")
    assert (replayed.recipe, "none was kept for old" in await uploader.log()) == (old.recipe, True)
    store.delete(ref)
    back = await uploader.upload("owner/model", quantization_mode="none", artifact_of="old", rollback=True)
    assert (back.artifact, back.recipe._replace(chat_template=None)) == (new.artifact, old.recipe)
