"""What the chart repeats from the code stays equal to it. tests/cluster/ renders the chart."""

import json
import re

import yaml

from modelyard import __version__
from modelyard.broker.streams.topology import CONSUMERS
from modelyard.settings import Settings
from modelyard.settings.cluster import HardwareEntry
from tests.support import chart_files
from tests.support.chart import CHART
from tests.support.chart_files import FOR_EACH_SERVICE, FROM_SECRETS, NOT_FOR_PODS
from tests.support.stack import REPOSITORY

SCHEMA = json.loads((CHART / "values.schema.json").read_text())


def test_the_generated_files_are_current():
    for path, text in chart_files.files().items():
        assert path.read_text() == text, "run `make docs`"


def test_each_service_is_scaled_on_the_consumers_of_its_stages():
    wanted = {}
    for entry in REPOSITORY.glob("services/*/*/service.py"):
        stages = re.findall(r'Stage\(\s*"(\w+)"', entry.read_text())
        wanted |= {
            (consumer.stream, consumer.durable): entry.parts[-3] for consumer in CONSUMERS if consumer.stage in stages
        }
    listed = {
        (stream, consumer): service
        for service, streams in yaml.safe_load((CHART / "consumers.yaml").read_text()).items()
        for stream, consumers in streams.items()
        for consumer in consumers
    }
    assert len(wanted) == len(CONSUMERS)
    assert listed == wanted, "correct SERVICE_OF, and run `make docs`"


def test_every_setting_can_be_given_in_one_way():
    mapped = chart_files.settings_with_values_of_their_own()
    free = SCHEMA["properties"]["settings"]["propertyNames"]["enum"]
    given = sorted([*mapped, *free, *FROM_SECRETS, *FOR_EACH_SERVICE, *NOT_FOR_PODS])
    assert given == sorted(Settings.model_fields), "run `make docs`"


def test_the_schema_knows_the_fields_of_hardware():
    assert set(SCHEMA["definitions"]["hardware"]["properties"]) == set(HardwareEntry.model_fields)


def test_the_chart_has_the_projects_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == __version__
