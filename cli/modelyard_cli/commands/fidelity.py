"""The command that measures how closely a served model follows its source."""

from typing import Annotated

import typer

from modelyard import Client
from modelyard.client import figures_of
from modelyard_cli.commands.datasets import name_or_file
from modelyard_cli.commands.options import AsJson, Id
from modelyard_cli.measurements import show_fidelity
from modelyard_cli.output import say, show, show_json


def fidelity(
    submission_id: Id,
    dataset: Annotated[
        str | None, typer.Option(metavar="NAME", help="A dataset, or a file to add. The default is the bundled one.")
    ] = None,
    cancel: Annotated[bool, typer.Option("--cancel", help="Stop the measurement that is running.")] = False,
    as_json: AsJson = False,
) -> None:
    """Compare a model as its engine serves it with its source: unquantized, and with any adapter applied."""
    from modelyard_cli.evaluating.following import follow_measurement

    if cancel and dataset:
        raise typer.BadParameter("--cancel stops the measurement on any dataset, so it takes no --dataset.")
    client = Client()
    if cancel:
        ended = client.cancel_fidelity(submission_id)
        return show_json(ended) if as_json else show(f"The measurement is {ended['status']}.")
    started = client.measure_fidelity(submission_id, dataset=dataset and name_or_file(client, dataset))
    name = started["submission_id"]
    try:
        ended = follow_measurement(client, name)
    except KeyboardInterrupt:
        # A promotion may be waiting for an automatic one.
        if not started["is_automatic"]:
            client.cancel_fidelity(name)
            say("Cancelled. What was read of the source is stored, and a second try uses it.")
        raise
    return (show_json if as_json else show_fidelity)(figures_of(ended))
