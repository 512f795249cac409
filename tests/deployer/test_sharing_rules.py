import pytest

from modelyard.domain.chat.template import ChatTemplate
from modelyard.domain.engines.engine import Engine, Setup, User
from modelyard.domain.engines.sizing import GIB, Device, Hardware, kv_cache_for
from modelyard.domain.submissions.events import Adapter, ArtifactRef
from modelyard.domain.submissions.submission import GenerationParams
from modelyard_deployer.sharing.rules import MOST_USERS, Newcomer, choose_engine, joined, may_join
from tests.support import samples

CPU = Device(id="cpu", name="main memory", memory=64 * GIB, total_memory=64 * GIB)
VLLM, BUILTIN = Hardware(engine="vllm", devices=[CPU]), Hardware(engine="builtin", devices=[CPU])
OTHER = ArtifactRef(address="cd" * 16, generation=1)


def adapter(rank, parameters=1_000_000):
    return Adapter(artifact=OTHER, uri="", rank=rank, parameters=parameters, parameters_per_rank=300_000)


def newcomer(name="new", owner="one", asked=None, model=None, **fields):
    setup = Setup.exactly(samples.submitted(**asked or {}), samples.uploaded(**model or {}))
    return Newcomer(User(submission_id=name, owner=owner), setup, **fields)


def engine(name="first", owner="one", model=None, **fields):
    setup = Setup.with_room(samples.submitted(), samples.uploaded(**{"context_limit": 8192} | (model or {})), VLLM)
    return Engine(engine_id=name, setup=setup, users=[User(submission_id=name, owner=owner)], since=0).with_(**fields)


def lengths(**params):
    return {"generation_params": GenerationParams(**params)}


def shared(context, best_of=1):
    return lengths(max_input_tokens=context, max_output_tokens=context, max_context_tokens=context, best_of=best_of)


@pytest.mark.parametrize(("best_of", "tokens"), [(1, 8192), (2, 1 + 2 * 8191)])
def test_an_engine_is_sized_for_a_shared_context_and_not_for_both_of_its_limits(best_of, tokens):
    setup = newcomer(model=shared(8192, best_of)).needs
    assert setup.context_length == 8192
    assert kv_cache_for(setup.size, setup.params, 1) == tokens * setup.size.kv_bytes_per_token


@pytest.mark.parametrize(
    ("new", "may"),
    [
        (newcomer(model=lengths(temperature=0.2, best_of=16, stopping_words=[])), True),
        (newcomer(model=lengths(max_input_tokens=4000, max_output_tokens=96)), True),
        (newcomer(model=lengths(max_input_tokens=4001, max_output_tokens=96)), False),
        (newcomer(model=lengths(best_of=64, max_output_tokens=2000)), False),
        (newcomer(model=shared(4096)), True),
        (newcomer(model=shared(4097)), False),
        (newcomer(model={"prompt_format": "chat_template", "chat_template": ChatTemplate(source="Other")}), True),
        (newcomer(model={"artifact": OTHER}), False),
        (newcomer(model={"artifact": samples.REF.model_copy(update={"generation": 2})}), False),
        (newcomer(asked={"engine_args": ["--enforce-eager"]}), False),
        (newcomer(asked={"engine_image": "other"}), False),
        (newcomer(asked={"hardware": "H100"}), False),
        (newcomer(is_dedicated=True), False),
        (newcomer(owner="another"), True),
    ],
)
def test_a_recipe_joins_an_engine_with_its_weights_its_settings_and_enough_context(new, may):
    assert may_join(engine(), new, {}, VLLM) is may


@pytest.mark.parametrize(
    ("asked", "model", "context"),
    [
        ({}, {"context_limit": 131_072}, 4096),
        ({}, {"context_limit": 2048}, 2048),
        ({}, {"context_limit": 131_072} | lengths(max_input_tokens=5000), 8192),
        ({}, {}, 1088),
        ({}, {"context_limit": 8192, "kind": "scorer"}, 1088),
        ({"dedicated": True}, {"context_limit": 8192}, 1088),
    ],
)
def test_room_for_longer_recipes_stays_within_the_model_and_costs_no_memory(asked, model, context):
    submitted, uploaded = samples.submitted(**asked), samples.uploaded(**model)
    roomy = Setup.with_room(submitted, uploaded, VLLM)
    assert (roomy.context_length, roomy.fit(VLLM)) == (context, Setup.exactly(submitted, uploaded).fit(VLLM))


def test_nobody_joins_an_engine_that_is_dedicated_condemned_or_full():
    full = [User(submission_id=str(number), owner="one") for number in range(MOST_USERS)]
    for fields in ({"is_dedicated": True}, {"phase": "condemned"}, {"users": full}):
        assert not may_join(engine(**fields), newcomer(), {}, VLLM)
    assert may_join(engine(phase="asleep"), newcomer(), {}, VLLM)


def test_only_the_heir_of_an_alias_joins_a_production_engine_and_it_prefers_that_one():
    for guarded, alias, may in (
        ([], None, False),
        ([], "prod", False),
        (["prod"], None, False),
        (["prod"], "prod", True),
    ):
        assert may_join(engine(), newcomer(alias=alias), {"first": guarded}, VLLM) is may
    both = joined(engine(), newcomer("second"))
    assert not may_join(both, newcomer(alias="prod"), {"first": ["prod"], "second": ["staging"]}, VLLM)
    engines = [engine("asleep", phase="asleep"), engine("awake", answered=["url"]), engine("live", since=1)]
    chosen = [choose_engine(engines, newcomer(alias=alias), {"live": ["prod"]}, VLLM) for alias in ("prod", None)]
    assert [one.engine_id for one in chosen] == ["live", "awake"]


def test_a_private_model_shares_only_with_its_owners_even_after_it_has_left():
    assert not may_join(engine(owner="another"), newcomer(is_private=True), {}, VLLM)
    assert may_join(engine(), newcomer(is_private=True), {}, VLLM)
    left = joined(engine(), newcomer(is_private=True)).with_(users=engine().users)
    assert [may_join(left, newcomer(owner=owner), {}, VLLM) for owner in ("one", "another")] == [True, False]


def test_an_adapter_needs_an_engine_with_slots_of_its_rank():
    with_slots = engine(model={"adapter": adapter(8)})
    assert with_slots.setup.fit(VLLM).need.memory - engine().setup.fit(VLLM).need.memory == 8 * 32 * 300_000 * 2
    ranks = [newcomer(), newcomer(model={"adapter": adapter(32)}), newcomer(model={"adapter": adapter(33)})]
    assert [may_join(with_slots, new, {}, VLLM) for new in ranks] == [True, True, False]
    small, large = newcomer(model={"adapter": adapter(8)}), newcomer(model={"adapter": adapter(8, 50_000_000)})
    cases = [
        (engine(), small, VLLM),
        (engine(), small, BUILTIN),
        (engine(), large, BUILTIN),
        (engine(is_adopted=True), small, BUILTIN),
    ]
    assert [may_join(one, new, {}, hardware) for one, new, hardware in cases] == [False, True, False, False]
