"""From the tallies to the race's decision, and to the result that people read. Pure."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from modelyard.domain.evaluations.evaluation import Evaluation, ModelResult, Result
from modelyard.statistics.race import Decision, Measure, Observed, decide
from modelyard_evaluator.conclusion import conclusion_of
from modelyard_evaluator.tally import Tally

_MEASURES: dict[str, Measure] = {"likelihood": "bits", "scorer": "score", "chat": "share", "external": "share"}
_BLIND_TO_SAMPLING = (
    "With no judge, models are compared by how well they predict the reference replies. That cannot see sampling: "
    "temperature, best_of and a reward model make no difference to it. Name a judge to compare the replies themselves."
)


def decision_of(evaluation: Evaluation, tallies: Mapping[str, Tally]) -> Decision:
    measure = _MEASURES[evaluation.judge.kind]
    return decide(
        {name: _observed(tally, measure) for name, tally in tallies.items()},
        baseline=evaluation.baseline,
        measure=measure,
        total=evaluation.dataset.rows,
        tolerance=evaluation.tolerance,
        judge_all=evaluation.all,
        requirement=evaluation.requirement,
    )


def result_of(
    evaluation: Evaluation, tallies: Mapping[str, Tally], decision: Decision, left_out: Mapping[str, str]
) -> Result:
    """`left_out` says for each model that has no tally why it could not answer."""
    taken = decision.taken
    models = {name: _described(one, tallies[name], taken[name]) for name, one in decision.models.items()}
    candidates = [name for name in tallies if name != evaluation.baseline]
    verdicts = [one for name in candidates for one in tallies[name].verdicts.present(taken[name])]
    positions = [one.first_position for one in verdicts if one.first_position is not None]
    scored = sum(len(tally.scores.present(taken[name])) for name, tally in tallies.items())
    notes = [f"{why} It was left out." for why in left_out.values()]
    notes += [_BLIND_TO_SAMPLING] if evaluation.judge.kind == "likelihood" else []
    return Result(
        winner=decision.winner,
        conclusion=conclusion_of(evaluation, decision._replace(models=models), list(left_out)),
        models=models,
        first_position_rate=_mean(positions),
        judgments=scored + 2 * sum(not one.is_identical for one in verdicts),
        notes=[*notes, *_gaps(evaluation, tallies, taken)],
    )


def _observed(tally: Tally, measure: Measure) -> Observed:
    lengths = [shape.length if shape else None for shape in tally.shapes.first()]
    if measure == "score":
        return Observed(tally.scores.first(), lengths)
    if measure == "share":
        return Observed([one.share if one else None for one in tally.verdicts.first()], lengths)
    read = tally.likelihoods.first()
    return Observed([one.bits if one else None for one in read], lengths, [one.size if one else None for one in read])


def _described(model: ModelResult, tally: Tally, taken: int) -> ModelResult:
    shapes, read = tally.shapes.present(taken), tally.likelihoods.present(taken)
    bits_per_byte = sum(one.bits for one in read) / sum(one.size for one in read) if read else None
    unreadable = [(one.as_first, one.as_second).count(None) for one in tally.verdicts.present(taken)]
    fields = {
        "tried": taken,
        "bits_per_byte": bits_per_byte if model.bits_per_byte is None else model.bits_per_byte,
        "mean_length": _mean([shape.length for shape in shapes]),
        "empty": _mean([shape.length == 0 for shape in shapes]),
        "cut_off": _mean([shape.is_cut_off for shape in shapes]),
        "repetitive": _mean([shape.is_repetitive for shape in shapes]),
        "unanswered": tally.shapes.first(taken).count(None),
        "unreadable_verdicts": sum(unreadable) + _unscored(tally, taken),
    }
    return model.model_copy(update=fields)


def _unscored(tally: Tally, taken: int) -> int:
    pairs = zip(tally.shapes.first(taken), tally.scores.first(taken), strict=False)
    return sum(shape is not None and score is None for shape, score in pairs)


def _gaps(evaluation: Evaluation, tallies: Mapping[str, Tally], taken: Mapping[str, int]) -> Iterator[str]:
    """Whatever the result does not rest on, or rests on only in part."""
    dataset = evaluation.dataset
    if 0 < dataset.references < dataset.rows:
        yield f"Only {dataset.references} of the {dataset.rows} examples have a reference reply, for bits_per_byte."
    if 0 < (read := max(len(tally.likelihoods.first()) for tally in tallies.values())) < max(taken.values()):
        yield f"With a judge, bits_per_byte is of the first {read} examples, which are the same for every model."
    shapes = [shape for name, tally in tallies.items() for shape in tally.shapes.first(taken[name])]
    if refused := shapes.count(None):
        yield f"Replies that are missing because the model refused the chat, and so were not compared: {refused}."
    if shortened := sum(bool(shape and shape.lost_input) for shape in shapes):
        yield f"Replies to a chat that was truncated to fit the model's max_input_tokens: {shortened}."
    if cut := sum(one.is_cut for name, tally in tallies.items() for one in tally.likelihoods.present(taken[name])):
        yield f"Reference replies of which only the start fitted a model's context, and was counted: {cut}."
    too_long = sum(one.is_too_long for name, tally in tallies.items() for one in tally.verdicts.present(taken[name]))
    if too_long := too_long + sum(_unscored(tally, taken[name]) for name, tally in tallies.items()):
        yield f"Replies that were too long for the judge, and count as unreadable verdicts: {too_long}."


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
