"""docs/reference/asyncapi.json, from the event models. `make docs` writes it, and a test holds it current."""

import json

from pydantic import create_model
from pydantic.json_schema import models_json_schema

from modelyard import __version__
from modelyard.broker.streams import topology
from modelyard.domain.arena.battles import Battle
from modelyard.domain.submissions.events import EVENTS
from modelyard.domain.submissions.ids import ID_PATTERN

_SCHEMAS = "#/components/schemas/{model}"
_FROM_ANYONE = ("submitted", "deactivated", "teardown_requested", "battle")


def document():
    battle = create_model("Battle", **{name: (kind, ...) for name, kind in Battle.__annotations__.items()})
    models = EVENTS | {"battle": battle}
    _, schemas = models_json_schema([(model, "validation") for model in models.values()], ref_template=_SCHEMAS)
    for schema in schemas["$defs"].values():
        # Docstrings are for whoever reads the code; events.md is the description.
        schema.pop("description", None)
    channels, operations = {}, {}
    for name, model in models.items():
        key, rule = ("battle_id", "One token of a subject.") if name == "battle" else ("submission_id", ID_PATTERN)
        stream = topology.BATTLES if name == "battle" else topology.EVENTS
        channels[name] = {
            "address": "modelyard_battles.{battle_id}" if name == "battle" else f"modelyard.{name}.{{submission_id}}",
            "description": f"At most once for each id, in the stream {stream}.",
            "parameters": {key: {"description": rule}},
            "messages": {name: {"payload": {"$ref": _SCHEMAS.format(model=model.__name__)}}},
        }
        for action in ("send", "receive") if name in _FROM_ANYONE else ("send",):
            operations[f"{action}_{name}"] = {"action": action, "channel": {"$ref": f"#/channels/{name}"}}
    description = "What Modelyard sends, and receives from any client, over NATS JetStream. See events.md and arena.md."
    whole = {
        "asyncapi": "3.0.0",
        "info": {"title": "Modelyard", "version": __version__, "description": description},
        "defaultContentType": "application/json",
        "channels": channels,
        "operations": operations,
        "components": {"schemas": schemas["$defs"]},
    }
    return json.dumps(whole, indent=1) + "\n"


if __name__ == "__main__":
    print(document(), end="")
