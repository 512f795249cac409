"""Other people's programs against the stack: the old system's client, and schemathesis."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.ports import held_port
from tests.support.stack import Shell

pytestmark = pytest.mark.slow


def test_the_old_systems_client_works_unchanged(shell, new_repo, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    python = tmp_path / "venv" / "bin" / "python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile"]
    subprocess.run([*install, "chai-guanaco==1.4.1"], check=True)
    shell.client.submit({"model_repo": "test/someone-elses"})
    key = shell("keys", "create", "old-hand").stdout.strip()
    # Its default address is a remote host, so anything but loopback goes to a proxy that is not there.
    closed = f"http://127.0.0.1:{held_port()}"
    variables = {
        "GUANACO_DATA_DIR": str(tmp_path),
        "http_proxy": closed,
        "https_proxy": closed,
        "no_proxy": "127.0.0.1",
    }
    command = [python, Path(__file__).with_name("old_client_session.py"), shell.client.url, key, new_repo("test/old")]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    for said in (":INFO:Accepted LlamaForCausalLM", "Model successfully deployed!", "You: Hello there", ": reply 1"):
        assert said in done.stdout
    told = json.loads(done.stdout.splitlines()[-1])
    assert told["listed"] == {"test-old_v1": "deployed"}
    assert told["leaderboard"]["test-old_v1"]["developer_uid"] == "old-hand"
    assert told["deactivated"]["status"] == "inactive"
    shell.until(told["id"], status="torndown")


def test_schemathesis_finds_no_server_error_and_no_undocumented_answer(scripted, new_repo, tmp_path):
    with Shell(tmp_path / "home", **scripted, MODELYARD_ADMIN_READS_ANY_FOLDER="false") as shell:
        shell.up()
        names = [shell.client.submit({"model_repo": new_repo(f"test/fuzzed-{n}")}) for n in range(3)]
        for name in names:
            shell.until(name, stage="serving")
        # Half of the ids that it sends are real, so that it gets past the 404. The last is there to be ended.
        (tmp_path / "schemathesis.toml").write_text(
            f"dictionaries.serving.values = {json.dumps(names[:2])}\n"
            f"dictionaries.spare.values = {json.dumps(names[2:])}\n"
            '[parameters]\n"path.submission_id" = {dictionary = "spare", probability = 0.5}\n'
            '[[operations]]\ninclude-tag = "Chat"\n'
            'parameters."path.submission_id" = {dictionary = "serving", probability = 0.8}\n'
            'parameters."body.model" = {dictionary = "serving", probability = 0.8}\n'
        )
        checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
        examples = os.environ.get("MODELYARD_TEST_EXAMPLES", "15")
        done = shell.run(
            Path(sys.executable).with_name("st"),
            *(
                "run",
                f"{shell.client.url}/openapi.json",
                "--header",
                f"Authorization: Bearer {shell.files.admin_key()}",
            ),
            *("--checks", checks, "--phases", "coverage,fuzzing", "--max-examples", examples, "--seed", "1"),
            *("--suppress-health-check", "all", "--generation-database", "none", "--no-color"),
            cwd=tmp_path,
        )
        print(done.stdout)
        assert "Unexpected error" not in (shell.files.logs / "gateway.log").read_text()
