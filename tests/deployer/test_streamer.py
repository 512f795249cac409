"""vLLM's real streamer, with a pod's variables and the engines' policy."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save

from modelyard.artifacts.store import Store
from modelyard.errors import OperatorError
from modelyard.runtimes.crash_output import relevant_lines
from tests.deployer.test_diagnosis import pod_with, verdict
from tests.deployer.test_manifests import pod_of, variables_of
from tests.support.engine_pods import backing_off
from tests.support.policies import new_bucket, role
from tests.support.samples import REF
from tests.support.servers import minio_server

# The calls that vLLM makes.
READ = """
import sys
from runai_model_streamer import SafetensorsStreamer, list_safetensors, pull_files

pull_files(sys.argv[1], ".", ["*.json"])
for uri in sys.argv[1:]:
    with SafetensorsStreamer() as streamer:
        streamer.stream_files(list_safetensors(uri))
        print({name: tensor.tolist() for name, tensor in streamer.get_tensors()}, flush=True)
"""


@pytest.mark.slow
def test_it_reads_from_a_region_that_nobody_set_and_a_refusal_is_the_operators_fault(tmp_path):
    python = os.environ.get("MODELYARD_TEST_VLLM") or pytest.skip("MODELYARD_TEST_VLLM names no python with vLLM")
    server, weights = minio_server(tmp_path), save({"weight": np.arange(3)})
    server.launch.environment["MINIO_SITE_REGION"] = "eu-west-1"
    with server:
        owner = new_bucket(server, region="eu-west-1")
        store = Store(replace(owner, region=None), "installation")
        store.probe(write=True)
        store.put(REF, "config.json", b"{}")
        store.put(REF, "model.safetensors", weights)
        store.client.put_object(Bucket=owner.bucket, Key="installation/datasets/a.safetensors", Body=weights)
        [engine] = pod_of(store=store.access)["containers"]
        variables = variables_of(engine) | role(owner, "engines") | {"HOME": str(tmp_path)}
        uris = [engine["command"][2], f"s3://{owner.bucket}/installation/datasets/"]
        command = [Path(python).absolute(), "-c", READ, *uris]
        done = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, (tmp_path / "config.json").exists()) == ("{'weight': [0, 1, 2]}\n", True), done.stderr
    assert "libstreamer" in done.stderr.splitlines()[-1]
    assert verdict(pod_with(backing_off(output=relevant_lines(done.stderr)))) == (OperatorError, "engine_store_failed")
