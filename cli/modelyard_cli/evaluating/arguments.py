"""What the words of `modelyard evaluate` stand for: a dataset, submissions that exist, and models to submit."""

from pathlib import Path
from typing import Any, NamedTuple

import typer

from modelyard import Client, ModelyardError
from modelyard.domain.evaluations.dataset import BUNDLED, MAX_BYTES
from modelyard.domain.evaluations.evaluation import MAX_CANDIDATES
from modelyard.parsing.grid import recipes_of
from modelyard.parsing.submissions import validate
from modelyard_cli.commands.datasets import add_file
from modelyard_cli.grid import grid_from
from modelyard_cli.sources import is_document, is_folder, read_whole, submission_from

_SUBMISSION_FILES = (".yaml", ".yml")
_DATASET_FILES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt")


class Model(NamedTuple):
    source: str
    """As it was written, with the values of a grid."""
    submission: dict[str, Any] | None = None
    """None for an id or an alias."""


class DatasetFile(NamedTuple):
    path: Path
    contents: bytes


def dataset_file(word: str) -> DatasetFile | None:
    """The first argument, if it is a file of conversations. YAML is a submission."""
    path = Path(word)
    if path.suffix.lower() in _SUBMISSION_FILES or is_folder(word):
        return None
    if is_document(word) or path.suffix.lower() in _DATASET_FILES:
        return DatasetFile(path, read_whole(path, MAX_BYTES))
    return None


def model_from(word: str, changes: dict[str, Any]) -> Model:
    """A Hub repo needs its owner, so that a mistyped alias is not looked for on the Hub."""
    is_source = "/" in word or word.startswith((".", "~")) or is_folder(word) or is_document(word)
    return Model(word, submission_from(word, changes) if is_source else None)


def candidates_from(words: list[str], changes: dict[str, Any], grid: list[str]) -> list[Model]:
    models = [model_from(word, changes) for word in words]
    if grid:
        models = [variant for model in models for variant in _variants(model, grid_from(grid, changes))]
    if len(models) > MAX_CANDIDATES:
        raise typer.BadParameter(f"These are {len(models)} models, and the limit is {MAX_CANDIDATES}.")
    for number, model in enumerate(models):
        if model.submission and model.submission in (other.submission for other in models[:number]):
            raise typer.BadParameter(f"The model {model.source} is given twice.")
    return models


def _variants(model: Model, grid: dict[str, list[Any]]) -> list[Model]:
    if (fields := model.submission) is None:
        return [model]
    return [
        Model(
            f"{model.source} {recipe}", validate(recipe.on_top_of(fields)).model_dump(mode="json", exclude_unset=True)
        )
        for recipe in recipes_of(fields, grid)
    ]


def dataset_and_candidates(client: Client, file: DatasetFile | None, models: list[Model]) -> tuple[str, list[Model]]:
    """Without a file, only the gateway knows whether the first word names a dataset."""
    if file:
        return add_file(client, file.path, file.contents), models
    first, *others = models
    if first.submission or not _is_dataset(client, first.source):
        return BUNDLED, models
    if not others:
        raise typer.BadParameter(f"{first.source} is a dataset. Name at least one model after it.")
    return first.source, others


def _is_dataset(client: Client, name: str) -> bool:
    owner = client.own_key()["developer_uid"]
    if name == BUNDLED or any((one["name"], one["developer_uid"]) == (name, owner) for one in client.datasets()):
        return True
    try:
        client.record(name)
    except ModelyardError as error:
        if error.code != "not_found":
            raise
        hint = "See `modelyard datasets list` and `modelyard list`. A Hub repo is written as owner/name."
        raise ModelyardError("not_found", f"There is no file, folder, dataset or model {name[:80]!r}.", hint) from None
    return False
