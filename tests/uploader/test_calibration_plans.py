"""What is decided about a calibration before it runs."""

import json
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from modelyard.domain.chat.formatter import PRESETS
from modelyard.domain.chat.template import ChatTemplate
from modelyard.domain.engines.ledger import Ledger, Reservation, upload_entry
from modelyard.domain.engines.sizing import GIB, Device, Hardware, Need
from modelyard.domain.submissions.events import Submitted
from modelyard.domain.submissions.recipe import Recipe
from modelyard.domain.submissions.submission import GenerationParams
from modelyard_gateway.datasets.lookup import BUNDLED_FILE
from modelyard_uploader.calibration.conversations import bundled
from modelyard_uploader.findings import Shard, Step, Tensor
from modelyard_uploader.machine import Machine
from modelyard_uploader.planning import calibration
from modelyard_uploader.planning.plan import address_of
from modelyard_uploader.planning.schemes import Scheme
from modelyard_uploader.reservations import room_now

A, B = (Device(id=f"GPU-{name}", name="Card", memory=20 * GIB, total_memory=24 * GIB) for name in "ab")
CPU = Device(id="cpu", name="main memory", memory=6 * GIB, total_memory=8 * GIB)


def phrases(chats):
    """Each whole message, and each six words in a row."""
    for message in (message for chat in chats for message in chat):
        words = re.findall(r"\w+", message["content"].lower())
        yield from (" ".join(words[start : start + 6]) for start in range(max(len(words) - 5, 1)))


def test_the_bundled_conversations_share_no_text_with_the_dataset_that_fidelity_is_measured_on():
    measured = [json.loads(line)["messages"] for line in BUNDLED_FILE.read_bytes().splitlines()]
    ours, theirs = set(phrases(chat.messages for chat in bundled().chats)), set(phrases(measured))
    assert (len(ours) > 5000, len(theirs) > 1000, ours & theirs) == (True, True, set())


def test_the_addresses_of_the_other_schemes_stay():
    found = [address_of("files", scheme)[:12] for scheme in (None, Scheme("fp8"), Scheme("w4a16", 64))]
    assert found == ["facda3c04df3", "b36c6960a8bc", "7d2ab1f50235"]
    calibrated = [Scheme("w4a16_gptq", 64, "a"), Scheme("w4a16_gptq", 64, "b"), Scheme("w4a16_autoround", 64, "a")]
    assert len({*found, *(address_of("files", scheme)[:12] for scheme in calibrated)}) == 6


def identity(scheme="w4a16_gptq", versions="1", data="d", source="{{ bos_token }}", params=None, **variables):
    template = ChatTemplate(source=source, variables={"bos_token": "<s>"} | variables)
    recipe = Recipe("chat", "chat_template", PRESETS["plain"], None, template, params or GenerationParams())
    return calibration.identity_of(scheme, versions, data, recipe)


def test_method_data_seed_library_and_template_enter_the_address_and_sampling_does_not(monkeypatch):
    usual = identity()
    assert identity(params=GenerationParams(temperature=0, max_input_tokens=7), pad_token="<pad>") == usual
    changes = [{"scheme": "w4a16_autoround"}, {"versions": "2"}, {"data": "e"}, {"source": "x"}, {"bos_token": "<b>"}]
    others = {identity(**change) for change in changes}
    monkeypatch.setattr(calibration, "SEED", 1)
    assert len({usual, identity(), *others}) == 7


def test_an_older_worker_leaves_a_calibrated_submission_alone():
    fields = [{"quantization_mode": "w4a16"}, {"quantization_mode": "w4a16_gptq"}, {"calibration": "chats"}]
    assert [json.loads(Submitted(model_repo="a/b", **one).encode()).get("schema_version", 1) for one in fields] == [
        1,
        2,
        2,
    ]


@given(st.lists(st.integers(1, 400), min_size=1, max_size=12), st.sampled_from([None, 400]))
def test_autorounds_rows_have_one_length_start_with_a_conversation_and_hold_each_one_whole(lengths, limit):
    chats = [[1000 * number + place for place in range(length)] for number, length in enumerate(lengths)]
    rows = calibration.rows_for("w4a16_autoround", chats, limit)
    assert {len(row) for row in rows} == {max(256, *lengths)}
    assert all(row[0] % 1000 == 0 for row in rows)
    assert all(any(set(chat) <= set(row) for row in rows) for chat in chats)


def llama_8b(layers):
    shapes = [(4096, 4096)] * 2 + [(1024, 4096)] * 2 + [(14336, 4096)] * 2 + [(4096, 14336)]
    names = [(f"model.layers.{layer}.m{n}.weight", shape) for layer in range(layers) for n, shape in enumerate(shapes)]
    return [Shard(None, tuple(Step(Tensor(name, "BF16", shape), name, True) for name, shape in names), None)]


@pytest.mark.parametrize("scheme", calibration.TUNINGS)
def test_a_gpu_needs_room_for_one_layer_and_main_memory_for_all(scheme):
    rows = [[0] * 256] * 100
    shallow, deep = (calibration.demand_of(scheme, llama_8b(layers), 0, rows) for layers in (1, 32))
    assert 4 * 14336**2 < shallow.gpu_memory == deep.gpu_memory < 20 * GIB
    assert deep.memory(on_gpu=True) - shallow.memory(on_gpu=True) == 31 * 2 * 218_103_808
    assert deep.memory(on_gpu=False) == deep.memory(on_gpu=True) + deep.layer
    on_cpu, on_gpu = (calibration.seconds_for(scheme, llama_8b(32), rows, cores) for cores in (8, None))
    assert on_cpu > 5 * on_gpu


@pytest.mark.parametrize(
    ("gpus", "hardware", "devices", "is_shared"),
    [
        ([], None, ["cpu"], False),
        ([], Hardware(engine="builtin", devices=[CPU], host="here"), ["cpu"], True),
        ([], Hardware(engine="builtin", devices=[CPU], host="there"), ["cpu"], False),
        ([], Hardware(engine="vllm", devices=[A], host="here"), ["cpu"], False),
        ([A, B], Hardware(engine="vllm", devices=[A, B]), [A.id, B.id], True),
        ([A, B], Hardware(engine="vllm", devices=[A]), [B.id], False),
        ([A], Hardware(engine="vllm", devices=[], nodes=[Hardware(engine="vllm", devices=[A])]), [A.id], False),
    ],
)
def test_only_what_engines_use_too_is_reserved(gpus, hardware, devices, is_shared):
    site = Machine("here", 8 * GIB, gpus).site(hardware)
    assert ([device.id for device in site.devices], site.shared is not None) == (devices, is_shared)


def test_an_uploader_takes_room_by_itself_only_while_nobody_waits():
    site = Machine("here", 8 * GIB, [A, B]).site(Hardware(engine="vllm", devices=[A, B]))

    def room(gibibytes, *entries, needs_idle=False):
        held = [
            Reservation(engine_id=name, need=Need(1, size * GIB, 0), replicas=1, since=0, devices=on and [[on.id]])
            for name, size, on in entries
        ]
        return room_now(Ledger(reservations=held), site, gibibytes * GIB, needs_idle=needs_idle)

    busy = ("engine", 5, A), (upload_entry("other"), 12, B)
    assert [room(8, *busy), room(16, *busy), room(8, *busy, needs_idle=True)] == [A.id, None, B.id]
    assert room(1, ("waiting", 30, None)) is None


@pytest.mark.slow
def test_a_matrix_that_calibration_did_not_reach_is_never_stored_with_its_uninitialized_scales():
    from modelyard_uploader.calibration.oneshot import packed

    layer = torch.nn.Linear(64, 4)
    for scale in (0.0, 1e-30, 0.02, 1e30, float("nan")):
        layer.weight_scale = torch.full((4, 2), scale)
        assert packed(layer, 32) is None
    layer.weight_scale = torch.tensor([[0.02, -0.5]] * 4)
    layer.weight.data = torch.randint(-8, 8, (4, 64)) * layer.weight_scale.repeat_interleave(32, 1)
    assert packed(layer, 32)[0].shape == (4, 8)
