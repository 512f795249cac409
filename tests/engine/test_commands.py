import sys

import pytest

from modelyard.domain.engines.sizing import GIB, Device
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.runtimes.commands import VLLM_MODULE, engine_command
from tests.engine.running import NAME, engine_spec

GPUS = [Device(id=f"GPU-{number}", name="H100", memory=73 * GIB, total_memory=80 * GIB) for number in range(4)]
ON_GPUS = {"engine": "vllm", "memory": 20 * GIB, "kv_cache": 3 * GIB, "replicas": [GPUS[:2], GPUS[2:]]}


def command(operators=None, replica=0, **fields):
    return engine_command(engine_spec(**ON_GPUS | fields), replica, "/a model", "127.0.0.1", 8001, operators)


def value(arguments, flag):
    assert arguments.count(flag) == 1
    return arguments[arguments.index(flag) + 1]


def test_vllm_gets_its_replicas_gpus_and_only_its_share_of_them():
    arguments, environment = command(replica=1)
    assert arguments[:3] == [sys.executable, "-m", VLLM_MODULE]
    assert environment["CUDA_VISIBLE_DEVICES"] == "GPU-2,GPU-3"
    assert value(arguments, "--tensor-parallel-size") == "2"
    assert value(arguments, "--gpu-memory-utilization") == "0.25"
    assert value(arguments, "--kv-cache-memory-bytes") == str(3 * GIB)
    assert (value(arguments, "--model"), value(arguments, "--served-model-name")) == ("/a model", NAME)
    assert "VLLM_CPU_OMP_THREADS_BIND" not in environment


@pytest.mark.parametrize(
    ("given", "flag"),
    [
        ("--max-model-len=99", "--max-model-len"),
        ("--max_num_seqs 9", "--max-num-seqs"),
        ("-tp 1", "--tensor-parallel-size"),
        ("--no-language-model-only", "--language-model-only"),
    ],
)
def test_a_flag_of_the_operator_stands_in_any_spelling(given, flag):
    assert flag in command("'my python' -m server").arguments
    arguments = command(f"'my python' -m server {given}").arguments
    assert arguments[: 3 + len(given.split())] == ["my python", "-m", "server", *given.split()]
    assert flag not in arguments
    assert value(arguments, "--port") == "8001"


def test_vllm_serve_gets_the_model_as_its_first_argument():
    arguments = command("vllm serve --enforce-eager").arguments
    assert arguments[:4] == ["vllm", "serve", "/a model", "--enforce-eager"]
    assert "--model" not in arguments


def test_a_scorer_pools_and_takes_its_longest_input_in_one_step():
    arguments = command(kind="scorer", context_length=8192).arguments
    assert (value(arguments, "--runner"), value(arguments, "--max-num-batched-tokens")) == ("pooling", "8192")


@pytest.mark.parametrize(("best_of", "sequences"), [(1, "32"), (8, "128"), (64, "256")])
def test_the_batch_follows_best_of_within_bounds(best_of, sequences):
    assert value(command(best_of=best_of).arguments, "--max-num-seqs") == sequences


def test_vllm_takes_as_many_stopping_words_as_a_submission_may_have():
    allowed = GenerationParams.model_json_schema()["properties"]["stopping_words"]["maxItems"]
    assert int(command().environment["VLLM_MAX_STOP_STRINGS"]) >= allowed


def test_the_builtin_engine_ignores_the_vllm_command_and_sees_no_gpu_that_was_not_reserved():
    arguments, environment = engine_command(engine_spec(), 0, "/a model", "127.0.0.1", 8001, "vllm serve")
    assert arguments[:3] == [sys.executable, "-m", "modelyard_engine"]
    assert environment["CUDA_VISIBLE_DEVICES"] == ""
