"""What Modelyard sends to vLLM and reads from it, against the pinned release's source."""

import ast
import itertools
import re
import shlex
from contextlib import suppress

import pytest

from modelyard.domain import vllm_release
from modelyard.domain.engines.sizing import ADAPTER_RANKS, GIB, Device
from modelyard.domain.submissions.engine_args import without_reserved_flags
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.errors import OperatorError, SubmissionError, TransientError
from modelyard.inference.engine_client import EngineClient
from modelyard.inference.engine_options import Decoding
from modelyard.runtimes.commands import VLLM_MODULE, engine_command, spare_command
from modelyard.runtimes.crash_output import model_crash_error, relevant_lines
from modelyard.runtimes.local.engine_process import crash_of
from modelyard.runtimes.start_output import cold_start_of
from tests.engine.running import CPU, engine_spec
from tests.support.samples import ADAPTER, HARDWARE, manifest_of, weighing
from tests.support.vllm_facts.checking import check_arguments, check_variables, interface
from tests.support.vllm_facts.source import REPOSITORY, pinned_version

GPU = Device(id="GPU-0", name="H100", memory=73 * GIB, total_memory=80 * GIB, compute_capability=9)


def local_commands():
    for kind, devices, rank, program in itertools.product(
        ("chat", "scorer"), ([CPU], [GPU], [GPU, GPU]), (None, *ADAPTER_RANKS), (None, "vllm serve")
    ):
        spec = engine_spec(engine="vllm", kind=kind, replicas=[devices], adapter_rank=rank, engine_id="-an-id")
        yield engine_command(spec, 0, "/a model", "127.0.0.1", 8001, program)


def pod_commands():
    nodes = ((HARDWARE, 1), (HARDWARE, 400), ([{"name": "cpu", "memory": "16GiB", "gpus": 0}], 1))
    models = ({}, {"kind": "scorer"}, {"adapter": ADAPTER})
    for runtime, (hardware, gib), model, cache in itertools.product(
        ("kubernetes", "kserve"), nodes, models, (None, {"emptyDir": {}})
    ):
        settings = {"runtime": runtime, "hardware": hardware, "engine_cache": cache, "fetch_image": "slim"}
        objects = manifest_of(model=model | {"size": weighing(gib)}, **settings)
        if runtime == "kserve":
            engine = objects["InferenceService"]["spec"]["predictor"]["containers"][0]
        else:
            engine = objects["Deployment"]["spec"]["template"]["spec"]["containers"][0]
        yield engine["command"], {one["name"]: one.get("value") for one in engine["env"]}


def product_files(*folders):
    return [file for folder in folders for file in (REPOSITORY / folder).rglob("*.py")]


def test_the_facts_are_those_of_the_pinned_version():
    assert pinned_version() == vllm_release.VERSION, "run `make vllm-facts`"


@pytest.mark.parametrize("commands", [local_commands, pod_commands])
def test_vllm_takes_every_command_line_and_variable_that_is_built(commands):
    for words, environment in commands():
        check_arguments(words[words.index("serve" if "serve" in words else VLLM_MODULE) + 1 :])
        check_variables(environment)


def test_those_commands_have_every_flag_and_variable_that_the_runtimes_can_give():
    # A spare is always the built-in engine.
    checked = set(spare_command().arguments)
    for words, environment in (*local_commands(), *pod_commands()):
        checked |= {word.partition("=")[0] for word in words} | environment.keys()
    texts = {
        node.value
        for file in product_files("shared/modelyard/runtimes")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }
    written = {text for text in texts if re.fullmatch(r"--\w[\w-]+|VLLM_\w+", text)}
    assert "--max-num-seqs" in written
    assert written <= checked, "add a case that gives these to `local_commands` or `pod_commands`"


def test_vllm_has_every_variable_that_the_code_or_the_manual_names():
    files = [*product_files("shared", "services", "cli"), *(REPOSITORY / "docs").rglob("*.md")]
    named = {name for file in files for name in re.findall(r"""["`](VLLM_\w+)["=]""", file.read_text())}
    assert "VLLM_NO_USAGE_STATS" in named
    assert named <= interface()["variables"].keys()


@pytest.mark.parametrize(
    "words",
    [
        "--swap-space 4",
        "--max-num-seq 8",
        "--max-num-seqs many",
        "--max-lora-rank 48",
        "--runner classify",
        "--load-format streamer",
        "--gpu-memory-utilization 0",
        "--enable-lora=yes",
        """--model-loader-extra-config '{"threads": 4}'""",
        """--compilation-config '{"cache": "/cache"}'""",
    ],
)
def test_the_check_notices_a_wrong_flag_or_value(words):
    with pytest.raises(ValueError, match=words.split()[0].partition("=")[0]):
        check_arguments(["model", *shlex.split(words)])


@pytest.mark.parametrize("environment", [{"VLLM_USE_V1": "1"}, {"VLLM_WORKER_MULTIPROC_METHOD": "thread"}])
def test_the_check_notices_a_wrong_variable(environment):
    with pytest.raises(ValueError, match="does not take"):
        check_variables(environment)


def test_no_spelling_gets_a_reserved_flag_past_the_check():
    reserved = ("--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size", "--trust-remote-code")
    for name in (*reserved, "--config", "--model", "--served-model-name", "--host", "--port", "--uds", "--api-key"):
        for word in (name, f"{name}.key", *interface()["flags"][name].get("aliases", ())):
            with pytest.raises(ValueError, match="must not contain"):
                without_reserved_flags([f"{word}=2"])


async def test_vllm_has_every_route_and_field_that_the_client_uses():
    """vLLM ignores a field that it does not know."""
    sent = {}

    class Recording(EngineClient):
        def _send(self, path, request, timeout):
            sent.setdefault(path, set()).update(request or ())
            raise ConnectionAbortedError

    client, params = Recording(None, "", "model"), GenerationParams()
    options = Decoding(json_schema={}, logit_bias={1: 1}, top_logprobs=1, special_tokens=True)
    for call in (
        client.complete([1], params, decoding=options, timeout=1),
        anext(client.stream([1], params, decoding=options, timeout=1)),
        client.read([1], top_logprobs=1, timeout=1),
        client.classify([1], timeout=1),
        client.load_adapter("name", "folder", timeout=1),
        client.unload_adapter("name", timeout=1),
        *(ask(timeout=1) for ask in (client.version, client.models)),
    ):
        with suppress(ConnectionAbortedError):
            await call
    assert {"stream", "structured_outputs", "prompt_logprobs"} < sent["/v1/completions"]
    routes = interface()["routes"]
    assert not {(path, field) for path, fields in sent.items() for field in fields - set(routes[path])}
    assert "/health" in routes


def test_vllm_has_every_metric_that_is_read():
    read = set()
    for file in product_files("shared", "services"):
        for start, endings in re.findall(r"(vllm:\w*)(?:\((?:\?:)?([\w|]+)\))?", file.read_text()):
            read |= {(start + ending).removesuffix("_total") for ending in endings.split("|")} - {"vllm:"}
    assert {"vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"} <= read <= set(interface()["metrics"])


OWNERS = {
    "out of memory occurred when warming up": (SubmissionError, "out_of_memory"),
    "Out of memory while warming up": (SubmissionError, "out_of_memory"),
    "Cannot auto-fit max_model_len": (SubmissionError, "out_of_memory"),
    "No available memory for the cache blocks": (SubmissionError, "out_of_memory"),
    "To serve at least one request with the model's max seq len": (SubmissionError, "out_of_memory"),
    "exceeds available Mamba cache blocks": (SubmissionError, "out_of_memory"),
    "Free memory on device": (TransientError, "engine_killed"),
    "Available memory on node": (TransientError, "engine_killed"),
    "Failed to infer device type": (OperatorError, "gpu_unavailable"),
    "Unsupported device type": (OperatorError, "gpu_unavailable"),
}


def output_with(line):
    """The engine's core fails first, and the server then prints a long traceback of its own."""
    core = f"(EngineCore pid=4711) ERROR 01-02 03:04:05 [core.py:1234] {line}"
    server = ["(APIServer pid=4700)   a frame"] * 60 + ["RuntimeError: Engine core initialization failed."]
    return relevant_lines("\n".join([core, *server]))


def test_each_of_vllms_errors_about_memory_or_devices_has_its_code_and_its_owner():
    met = set()
    for template in interface()["errors"]:
        [phrase] = (phrase for phrase in OWNERS if phrase in template)
        met.add(phrase)
        output = output_with(template.replace("{}", "123.45"))
        for error in (crash_of(1, output), model_crash_error(output)):
            assert (type(error), error.code) == OWNERS[phrase], template
    assert met == OWNERS.keys()


def test_vllms_report_of_the_free_memory_excuses_no_crash():
    report = "INFO Free memory on device (78.1/79.2 GiB) on startup. Desired GPU memory utilization is (0.9, 71.3 GiB)."
    assert crash_of(1, f"{report}\nKeyError: 'lm_head.weight'").code == "engine_crashed"


def test_a_flag_that_vllm_refuses_is_not_put_down_to_the_weights():
    assert "engine_args" in crash_of(2, "entry.py: error: unrecognized arguments: --swap-space 4").hint


def test_a_cold_start_is_read_from_vllms_own_lines():
    def line(phrase, *values):
        [template] = (one for one in interface()["timings"] if phrase in one and one.count("%") == len(values))
        return template % values

    output = f"{line('Model loading', '15.0', 7.0)}\n{line('init engine', 30.0, 20.0)}"
    start = cold_start_of(output, None, None)
    assert (start.loading, start.compiling, start.warming_up) == (7, 20, 10)
    assert cold_start_of(line("init engine", 30.0), None, None).warming_up == 30
