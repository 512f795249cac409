"""A real Prometheus scrapes the stack, and answers the shipped dashboard's and rules' queries."""

import json
import re
import shutil
import subprocess
from contextlib import suppress
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest

from modelyard.domain.submissions.state import SERVICES
from modelyard.system.ports import is_free
from tests.support.cluster.registries import from_debian
from tests.support.cluster.tools import Download
from tests.support.ports import held_port
from tests.support.stack import REPOSITORY, Shell
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow
MONITORING = REPOSITORY / "infra" / "monitoring"
PROMETHEUS = Download("prometheus", ["prometheus"], from_debian)


@pytest.fixture(scope="module")
def programs():
    if not shutil.which("apt-get"):
        pytest.skip("Prometheus is taken from Debian")
    PROMETHEUS.fetch()
    return PROMETHEUS.folder / "usr" / "bin"


def test_every_alert_is_silent_when_all_is_well_and_fires_when_it_should(programs):
    done = subprocess.run(
        [programs / "promtool", "test", "rules", MONITORING / "alerts.test.yaml"], capture_output=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_panel_has_data_and_the_logs_are_json(programs, scripted, hub, orders, new_repo, tmp_path):
    # Below the ports that the system and `free_port` hand out.
    first = next(port for port in range(19000, 20000, 10) if all(map(is_free, range(port, port + len(SERVICES)))))
    address, targets = f"127.0.0.1:{held_port()}", [f"127.0.0.1:{first + n}" for n in range(len(SERVICES))]
    config = {"scrape_configs": [{"job_name": "m", "scrape_interval": "1s", "static_configs": [{"targets": targets}]}]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config | {"rule_files": [str(MONITORING / "alerts.yaml")]}))

    def ask(query):
        with suppress(OSError), urlopen(f"http://{address}/api/v1/query?{urlencode({'query': query})}") as answer:
            return [float(one["value"][1]) for one in json.load(answer)["data"]["result"]]

    with Shell(tmp_path / "home", **scripted, MODELYARD_HEALTH_PORT=str(first), MODELYARD_LOG_FORMAT="json") as shell:
        flags = {
            "config.file": tmp_path / "prometheus.yml",
            "storage.tsdb.path": tmp_path,
            "web.listen-address": address,
        }
        shell.start(programs / "prometheus", *(f"--{flag}={value}" for flag, value in flags.items()))
        shell.up()
        hub.fail("test/watched", 503)
        name = shell.client.submit({"model_repo": new_repo("test/watched")})
        orders.give("test-watched_v2", "crash", "no good")
        shell.until(name, stage="serving")
        shell.until(shell.client.resubmit(name, {"dedicated": True}), status="failed")
        wait_for(lambda: ask('modelyard_failures_total{stage="deploy", code="engine_crashed"}') == [1])
        wait_for(lambda: ask("modelyard_ready") == [1] * len(SERVICES))
        assert ask('modelyard_bytes_total{step="stored"} < ignoring(step) modelyard_bytes_total{step="read"}')
        for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"]:
            query = panel["targets"][0]["expr"].replace("$__rate_interval", "1m")
            wait_for(lambda query=query: ask(query), 20, what=query)
        exported = "".join(urlopen(f"http://{target}/metrics").read().decode() for target in targets)
        names = set(re.findall(r"^# TYPE (modelyard_\w+)(?<!_created) ", exported, re.MULTILINE))
        assert set(re.findall(r"modelyard_\w+?(?=_count\b|\b)", (MONITORING / "alerts.yaml").read_text())) <= names
        assert set(re.findall(r"`(modelyard_\w+)`", (REPOSITORY / "docs/reference/metrics.md").read_text())) == names
    lines = [
        json.loads(line) for one in SERVICES for line in (shell.files.logs / f"{one}.log").read_text().splitlines()
    ]
    assert {line["service"] for line in lines} == set(SERVICES)
    assert {line["service"] for line in lines if line.get("submission_id") == name} >= {
        "uploader",
        "deployer",
        "checker",
    }
