import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelyard.domain.engines.ledger import Ledger, Reservation, free_memory
from modelyard.domain.engines.sizing import GIB, Device, Hardware, Need, need_of
from modelyard.domain.submissions.model_size import ModelSize
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.errors import SubmissionError
from modelyard_deployer.placement import admit, reason_to_wait
from tests.support.samples import SIZE

LLAMA_70B = ModelSize(
    parameters=70 * 10**9, weight_bytes=140 * 10**9, kv_bytes_per_token=327_680, attention_heads=64, kv_heads=8
)


def gpus(count, gib=74):
    devices = [Device(id=f"GPU-{n}", name="H100", memory=gib * GIB, total_memory=80 * GIB) for n in range(count)]
    return Hardware(engine="vllm", devices=devices)


def wanting(name, gib, devices=1, replicas=1, since=0):
    return Reservation(engine_id=name, need=Need(devices, gib * GIB, 0), replicas=replicas, since=since)


def admitted(hardware, *reservations, now=0):
    ledger = admit(Ledger(reservations=list(reservations)), hardware, now, overtake_limit=600)
    return ledger, {entry.engine_id: entry.devices for entry in ledger.reservations}


def test_a_share_follows_the_models_size_and_its_parameters():
    small, wide = (need_of(SIZE, GenerationParams(max_input_tokens=n), gpus(1)) for n in (1024, 8192))
    assert small.devices == 1
    assert SIZE.weight_bytes < small.memory < wide.memory < 6 * GIB


def test_a_large_model_takes_the_fewest_gpus_that_hold_it_or_is_refused():
    assert need_of(LLAMA_70B, GenerationParams(), gpus(8)).devices == 2
    assert need_of(LLAMA_70B, GenerationParams(), gpus(8, gib=40)).devices == 4
    with pytest.raises(SubmissionError, match=r"H100 \(74.0 GiB\)"):
        need_of(LLAMA_70B, GenerationParams(), gpus(1))


def test_small_engines_share_one_gpu_and_leave_the_other_whole():
    _, placed = admitted(gpus(2), wanting("a", 10), wanting("b", 20), wanting("big", 70))
    assert placed == {"a": [["GPU-0"]], "b": [["GPU-0"]], "big": [["GPU-1"]]}


def test_replicas_are_spread():
    assert admitted(gpus(2), wanting("a", 10, replicas=2))[1] == {"a": [["GPU-0"], ["GPU-1"]]}


def test_a_small_model_passes_a_large_one_only_for_a_while():
    queue = (wanting("running", 40), wanting("large", 60), wanting("small", 10, since=500))
    assert admitted(gpus(1), *queue, now=599)[1] == {"running": [["GPU-0"]], "large": None, "small": [["GPU-0"]]}
    ledger, placed = admitted(gpus(1), *queue, now=600)
    assert placed["small"] is None
    assert reason_to_wait(ledger.find("small"), ledger, gpus(1)).startswith("Waiting behind large")
    assert reason_to_wait(ledger.find("large"), ledger, gpus(1)) == (
        "Waiting for 60.0 GiB of GPU memory; 34.0 GiB is free. In use by running."
    )


@given(
    st.lists(st.tuples(st.integers(1, 90), st.sampled_from([1, 2, 4]), st.integers(1, 3)), max_size=12),
    st.integers(1, 4),
)
def test_no_device_is_overbooked_and_nobody_is_moved(wishes, count):
    ledger, hardware = Ledger(), gpus(count)
    for number, wish in enumerate(wishes):
        before = [entry for entry in ledger.reservations if entry.devices]
        ledger = admit(ledger.with_(wanting(str(number), *wish)), hardware, 0, 600)
        assert min(free_memory(ledger, hardware).values()) >= 0
        assert all(entry in ledger.reservations for entry in before)
    for entry in ledger.reservations:
        assert all(len(set(replica)) == entry.need.devices for replica in entry.devices or [])
