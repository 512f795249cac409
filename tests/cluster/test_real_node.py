"""`helm install` on a real node: the images that infra/Dockerfile builds, three NATS servers, and vLLM's CPU build."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.support.adapters import peft_model, save_adapter
from tests.support.cluster import images, tools
from tests.support.cluster.node import ADDRESS
from tests.support.cluster.release import PATIENCE, Release
from tests.support.hub import FakeHub
from tests.support.waiting import wait_for

pytestmark = pytest.mark.timeout(1800)

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUBMISSION = {
    "model_repo": REPO,
    "quantization_mode": "none",
    "generation_params": {"temperature": 0, "best_of": 1, "max_input_tokens": 128, "max_output_tokens": 12},
}
TUNED = SUBMISSION | {"model_repo": "someone/adapter"}
QUESTION = {"chat_history": [{"sender": "User", "message": "What is the capital of France?"}], "user_name": "User"}
STORY = {"chat_history": [{"sender": "User", "message": "Tell me a story."}], "user_name": "User"}
# No compiling and no worker process, for a quick start.
QUICK = ["--enforce-eager", "--distributed-executor-backend", "uni", "--dtype", "float32"]


def mounted(folder, path):
    volume = {"name": "environment", "hostPath": {"path": str(folder), "type": "Directory"}}
    return [volume], [{"name": "environment", "mountPath": path, "readOnly": True}]


def uploaders_environment():
    """All that the uploader's image adds to the slim one."""
    return mounted(images.unpacked(images.modelyard("uploader")) / "opt/modelyard", "/opt/modelyard")


def engine_pod(volumes, mounts):
    engine = {"name": "engine", "env": [{"name": "TORCHDYNAMO_DISABLE", "value": "1"}], "volumeMounts": mounts}
    return {"spec": {"containers": [engine], "volumes": volumes}}


def greedy_image():
    script = "#!/usr/local/bin/python\nprint('Loading', flush=True)\nheld = [b'x' * 2**26 for _ in range(128)]\n"
    return images.with_vllm_script("greedy", script)


@pytest.fixture(scope="module")
def vllm_packages():
    if not os.environ.get("MODELYARD_TEST_VLLM"):
        pytest.skip("MODELYARD_TEST_VLLM does not name a python with vLLM; infra/install-test-vllm.sh makes one")
    return Path(os.environ["MODELYARD_TEST_VLLM"]).absolute().parents[1] / f"lib/python{tools.PYTHON}/site-packages"


@pytest.fixture(scope="module")
def hub(node):
    with FakeHub(ADDRESS) as started:
        started.add(REPO, tools.MODEL.folder)
        yield started


@pytest.fixture(scope="module")
def adapter(hub, tmp_path_factory):
    """Strong enough to change the greedy reply."""
    folder = save_adapter(tools.MODEL.folder, tmp_path_factory.mktemp("adapter"), strength=0.2, base_name=REPO)
    hub.add(TUNED["model_repo"], folder)
    return folder


@pytest.fixture(scope="module")
def installed(vllm_packages, node, hub):
    slim = images.modelyard("slim")
    node.load(slim, images.nats(), images.minio(), images.vllm(), greedy_image())
    small = {"drainTimeout": 0, "resources": {"requests": {"cpu": "10m", "memory": "128Mi"}}}
    volumes, mounts = uploaders_environment()
    uploader = {"env": [{"name": "HF_ENDPOINT", "value": hub.url}], "volumes": volumes, "volumeMounts": mounts}
    values = dict.fromkeys(["gateway", "deployer", "checker", "reaper", "arena", "evaluator"], small) | {
        "images": {"slim": slim, "uploader": slim, "nats": images.nats()},
        "uploader": small | uploader,
        "pods": {"env": [{"name": "AWS_EC2_METADATA_DISABLED", "value": "true"}]},
        "engines": {
            "image": images.vllm(),
            "hardware": [{"name": "cpu", "memory": "4GiB", "gpus": 0, "cpu": 0.2}],
            "pod": engine_pod(*mounted(vllm_packages, images.VLLM_PACKAGES)),
        },
        "settings": {"stress_requests": 2, "stress_timeout": 120, "artifact_retention": 0, "retry_delay": 0.5}
        | {"profile_seconds": 3, "profile_concurrency": 2, "score_seconds": 0},
    }
    release = Release(node)
    release.install(values)
    return release


@pytest.fixture
def release(installed):
    yield installed
    # pytest shows it only when the test has failed.
    print(installed.report())
    for record in installed.client.records():
        if record["status"] != "torndown":
            tear_down(installed, record["submission_id"])


def tear_down(release, name):
    release.client.teardown(name)
    return release.until(name, status="torndown")


def uids(pods):
    return [pod["metadata"]["uid"] for pod in pods]


def test_a_model_goes_from_submitted_to_a_reply_to_torndown_although_pods_are_deleted_in_mid_stage(release, hub):
    hub.hold_weights()
    name = release.client.submit(SUBMISSION | {"quantization_mode": "w8a8", "engine_args": QUICK})
    wait_for(lambda: hub.held, PATIENCE)
    release.kubectl("delete", "pods", "--selector=app.kubernetes.io/component=uploader")
    hub.release_weights()

    [engine] = wait_for(lambda: release.until(name, stage="deploying") and release.pods("engine"))
    release.kubectl("delete", "pods", "--selector=app.kubernetes.io/component=deployer")
    assert release.client.events(name)[-1]["event"] == "uploaded"
    record = release.until(name, stage="serving")

    assert hub.downloads == ["model.safetensors"] * 2
    assert uids(release.pods("engine")) == uids([engine]), "the second deployer should adopt the engine"
    events = ["submitted", "uploaded", "deployed", "checked", "profiled", "scored"]
    assert [event["event"] for event in record["events"]] == events
    assert (record["quantization"], record["stress"]["failures"]) == ("w8a8", 0)
    assert "Paris" in release.client.chat(name, QUESTION)["model_output"]

    # The weights came straight from the store, to a process that is not root and holds no key to the cluster.
    assert engine["spec"]["containers"][0]["command"][:3] == ["vllm", "serve", record["artifact"]["uri"]]
    look = "id -u; echo $AWS_ACCESS_KEY_ID; find /tmp /var/run/secrets -name '*.safetensors' -o -name token; true"
    assert release.kubectl("exec", engine["metadata"]["name"], "--", "sh", "-c", look).stdout == "2000\nreader\n"

    assert release.remains()
    tear_down(release, name)
    assert release.remains() == []


def greedy_by_peft(adapter, prompt):
    from transformers import AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(tools.MODEL.folder), peft_model(tools.MODEL.folder, adapter)
    given = tokenizer(prompt, add_special_tokens=False, return_tensors="pt")
    [tokens] = model.generate(**given, do_sample=False, max_new_tokens=12)
    return tokenizer.decode(tokens[given.input_ids.shape[1] :], skip_special_tokens=True).split("\n")[0].strip()


def test_an_adapter_and_its_base_share_a_pod_and_the_adapter_comes_back_in_the_next_one(release, adapter):
    tuned = release.client.submit(TUNED | {"engine_args": QUICK})
    release.until(tuned, stage="serving")
    [first] = release.pods("engine")
    base = release.client.submit(SUBMISSION | {"engine_args": QUICK})
    assert release.until(base, stage="serving")["engine_id"] == tuned
    assert uids(release.pods("engine")) == uids([first])

    reply, plain = release.client.chat(tuned, STORY), release.client.chat(base, STORY)["model_output"]
    expected = greedy_by_peft(adapter, reply["model_input"])
    assert reply["model_output"] == expected != plain

    def in_pod(pod, container, script):
        return release.kubectl("exec", pod["metadata"]["name"], "-c", container, "--", "sh", "-c", script, check=False)

    assert in_pod(first, "fetch-adapters", "id -u; echo $AWS_ACCESS_KEY_ID").stdout == "2000\nreader\n"
    assert "Read-only" in in_pod(first, "engine", "touch /adapters/file").stderr

    def restarts():
        statuses = release.pods("engine")[0]["status"]["containerStatuses"]
        return {one["name"]: one["restartCount"] for one in statuses if one["ready"]}

    in_pod(first, "fetch-adapters", "kill 1")
    wait_for(lambda: restarts() == {"engine": 0, "fetch-adapters": 1}, PATIENCE)
    assert release.client.chat(tuned, STORY)["model_output"] == expected

    # Far less than the grace period, which a container that ignored SIGTERM would use up.
    patience = first["spec"]["terminationGracePeriodSeconds"] // 2
    release.kubectl("delete", "pod", first["metadata"]["name"], f"--timeout={patience}s")
    release.until(tuned, ready_replicas=0)
    release.until(tuned, ready_replicas=1)
    [second] = release.pods("engine")
    assert release.client.chat(tuned, STORY)["model_output"] == expected

    tear_down(release, tuned)
    assert release.client.chat(base, STORY)["model_output"] == plain
    wait_for(lambda: in_pod(second, "fetch-adapters", "ls /adapters && echo end").stdout == "end\n", PATIENCE)
    assert uids(release.pods("engine")) == uids([second])
    tear_down(release, base)
    assert release.remains() == []


def test_engines_that_cannot_run_fail_each_with_its_own_cause_and_leave_nothing(release):
    cases = {
        "engine_crash_loop": ({"engine_args": ["--no-such-flag"]}, "unrecognized arguments: --no-such-flag"),
        "out_of_memory": ({"engine_image": greedy_image()}, "Loading"),
        "bad_image": ({"engine_image": "localhost/never-built:test"}, "Cannot pull localhost/never-built:test"),
    }
    names = {code: release.client.submit(SUBMISSION | changes) for code, (changes, _) in cases.items()}

    for code, (_, cause) in cases.items():
        error = release.until(names[code], status="failed")["error"]
        assert (error["stage"], error["code"]) == ("deploy", code), error
        assert cause in error["message"]
    wait_for(lambda: not release.remains())


def test_after_an_upgrade_the_built_in_engine_serves_what_an_init_container_has_fetched(release, adapter):
    before = [record["submission_id"] for record in release.client.records()]
    engines = {"image": images.modelyard("slim"), "pod": engine_pod(*uploaders_environment())}
    release.upgrade({"settings": {"engine": "builtin"}, "engines": engines})
    assert [record["submission_id"] for record in release.client.records()] == before

    tuned = release.client.submit(TUNED)
    release.until(tuned, status="deployed")
    reply = release.client.chat(tuned, STORY)
    assert reply["model_output"] == greedy_by_peft(adapter, reply["model_input"])
    name = release.client.submit(SUBMISSION)
    release.until(name, status="deployed")
    [fetch] = release.pods("engine")[0]["status"]["initContainerStatuses"]
    assert (fetch["image"], fetch["state"]["terminated"]["exitCode"]) == (images.modelyard("slim"), 0)
    assert "Paris" in release.client.chat(name, QUESTION)["model_output"]

    # A pod that is deleted first finishes its requests, although the adapters' container ends at once.
    # This one takes far longer than the hook's first pause.
    [pod] = release.pods("engine")
    engine = httpx.Client(base_url=f"http://{pod['status']['podIP']}:8000", timeout=PATIENCE, trust_env=False)
    with engine, ThreadPoolExecutor() as pool:
        request = {"prompt": [1], "n": 64, "max_tokens": 130, "ignore_eos": True}
        answer = pool.submit(engine.post, "/v1/completions", json=request)
        wait_for(lambda: engine.get("/metrics").text.splitlines()[0].endswith(" 1") and not answer.done())
        release.kubectl("delete", "pod", pod["metadata"]["name"], "--wait=false")
        assert len(answer.result().json()["choices"]) == 64
    wait_for(lambda: pod["metadata"]["uid"] not in uids(release.pods("engine")), PATIENCE)
