"""A grid of field values, as the submissions of all its combinations. Pure."""

import copy
import hashlib
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from modelyard.domain.submissions.submission import PROMOTION_FIELDS, GenerationParams
from modelyard.errors import ModelyardError, SubmissionError
from modelyard.parsing.submissions import merged, validate

MAX_RECIPES = 64
Grid = Mapping[str, Sequence[Any]]
"""The values of each field. A name may have dots, and a generation parameter needs no prefix."""


class Recipe(NamedTuple):
    values: dict[str, Any]
    """One for each field of the grid, as the field's type reads it."""
    given: dict[str, Any]
    """The same, as the grid has them."""

    def __str__(self) -> str:
        return _label(self.values)

    def on_top_of(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return _with_values(fields, self.given)

    def idempotency_key(self, of_grid: str | None) -> str | None:
        """It depends on the values and not on their order, so a grid can be sent again with more of them."""
        if not of_grid:
            return None
        return hashlib.sha256(json.dumps([of_grid, _with_values({}, self.values)], sort_keys=True).encode()).hexdigest()


def path_of(name: str) -> list[str]:
    path = name.strip().split(".")
    return ["generation_params", *path] if len(path) == 1 and path[0] in GenerationParams.model_fields else path


def recipes_of(submission: Mapping[str, Any], grid: Grid) -> list[Recipe]:
    """The last field changes fastest. Raises unless each combination makes a valid submission of its own."""
    _check(submission, grid)
    recipes: dict[str, Recipe] = {}
    for combination in itertools.product(*grid.values()):
        given = dict(zip(grid, combination, strict=True))
        try:
            fields = validate(_with_values(submission, given)).model_dump(mode="json", exclude_unset=True)
        except SubmissionError as error:
            raise SubmissionError(error.code, f"With {_label(given)}: {error.message}", error.hint) from None
        values = {name: value_at(fields, path_of(name)) for name in grid}
        if (key := json.dumps(fields, sort_keys=True)) in recipes:
            raise grid_error(f"The grid has {_label(values)} twice.", "Give each value once.")
        recipes[key] = Recipe(values, given)
    return list(recipes.values())


def refused_at(recipe: Recipe, error: ModelyardError, submitted: Sequence[str], count: int) -> ModelyardError:
    """The error, with what became of the rest of the grid."""
    fate = f"{len(submitted)} of {count} recipes were submitted, and go on: {', '.join(submitted)}."
    message = f"With {recipe}: {error.message} {fate if submitted else 'No recipe was submitted before it.'}"
    return ModelyardError(error.code, message, error.hint)


def grid_error(message: str, hint: str) -> SubmissionError:
    return SubmissionError("invalid_grid", message, hint)


def _check(submission: Mapping[str, Any], grid: Grid) -> None:
    if not grid:
        raise grid_error("The grid has no field.", "Give a field and its values, such as temperature=0.7,1.0.")
    paths = {name: path_of(name) for name in grid}
    if any(submission.get(name) or name in (path[0] for path in paths.values()) for name in PROMOTION_FIELDS):
        raise grid_error("An alias names one model, and a grid makes several.", "Give the alias to the best one later.")
    for name, values in grid.items():
        if paths[name][0] == "hf_auth_token":
            raise grid_error(
                "A grid's values are printed, so hf_auth_token cannot be in one.", "Give one token for all."
            )
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise grid_error(f"The grid has no list of values for {name[:80]}.", "Give at least one value.")
    for (first, one), (second, other) in itertools.combinations(paths.items(), 2):
        if one[: len(other)] == other[: len(one)]:
            raise grid_error(f"The grid's {first[:80]} and {second[:80]} set the same field.", "Keep one.")
    if (count := math.prod(map(len, grid.values()))) > MAX_RECIPES:
        message = f"The grid has {count:,} combinations, and the limit is {MAX_RECIPES}."
        raise grid_error(message, "Leave out some values, or submit several grids.")


def _with_values(fields: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Unlike `merged` it keeps nulls, by which a resubmit asks for a default."""
    result = copy.deepcopy(dict(fields))
    for name, value in values.items():
        *parents, last = path_of(name)
        place = result
        for parent in parents:
            if not isinstance(place.get(parent), dict):
                place[parent] = merged(place, {parent: {}})[parent]
            place = place[parent]
        place[last] = merged(place, {last: value})[last] if isinstance(value, dict) else value
    return result


def value_at(fields: Any, path: list[str]) -> Any:
    for name in path:
        fields = fields.get(name) if isinstance(fields, dict) else None
    return fields


def _label(values: Mapping[str, Any]) -> str:
    def text(value: object) -> str:
        is_word = isinstance(value, str) and value.isprintable() and " " not in value
        return str(value) if is_word else json.dumps(value, ensure_ascii=False, default=str)

    return " ".join(f"{name}={text(value)}" for name, value in values.items())
