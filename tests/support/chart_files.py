"""What the Helm chart takes from the code. `make docs` writes it, and a test holds it current."""

import json
import re
import textwrap

import yaml

from modelyard.broker.streams.topology import CONSUMERS
from modelyard.domain.submissions.state import SERVICE_OF
from modelyard.settings import Settings
from tests.support.chart import CHART

FROM_SECRETS = {"admin_key", "token_key", "nats_user", "nats_password", "nats_token", "s3_access_key", "s3_secret_key"}
FOR_EACH_SERVICE = {"drain_timeout", "scratch_dir"}
NOT_FOR_PODS = {"url", "api_key", "nats_server", "minio", "tools_dir", "kubeconfig"}
_FREE_SETTINGS = re.compile(r'("settings": \{[^\]]*?"enum": \[\n)[^\]]*?(\n *\])')


def consumers():
    services = {}
    for consumer in CONSUMERS:
        services.setdefault(SERVICE_OF[consumer.stage], {}).setdefault(consumer.stream, []).append(consumer.durable)
    heading = "# Each service's consumers, by stream. KEDA scales the service on them. `make docs` writes this file.\n"
    return heading + yaml.safe_dump(services, default_flow_style=None, sort_keys=False)


def settings_with_values_of_their_own():
    return re.findall(r'^  "(\w+)" ', (CHART / "templates" / "_settings.tpl").read_text(), re.MULTILINE)


def schema():
    """The schema as it stands, with every setting that has no other place allowed under `settings`."""
    elsewhere = {*settings_with_values_of_their_own(), *FROM_SECRETS, *FOR_EACH_SERVICE, *NOT_FOR_PODS}
    names = json.dumps(sorted(set(Settings.model_fields) - elsewhere))[1:-1]
    lines = textwrap.indent(textwrap.fill(names, 110), " " * 10)
    return _FREE_SETTINGS.sub(rf"\1{lines}\2", (CHART / "values.schema.json").read_text())


def files():
    return {CHART / "consumers.yaml": consumers(), CHART / "values.schema.json": schema()}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
