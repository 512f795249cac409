"""The sentence that names the winner, or says why there is none. Pure."""

from collections.abc import Sequence

from modelyard.domain.evaluations.evaluation import Evaluation, ModelResult
from modelyard.statistics.race import Decision


def conclusion_of(evaluation: Evaluation, decision: Decision, left_out: Sequence[str] = ()) -> str:
    sentences = [_verdict(evaluation, decision)]
    if decision.stop and (requirement := evaluation.requirement):
        margin = f" by more than {_points(requirement.margin)}"
        claim = "better than the baseline" if requirement.kind == "better" else f"not worse than the baseline{margin}"
        sentences.append(f"The candidate was {'' if decision.requirement_met else 'not '}shown to be {claim}.")
    if left_out:
        sentences.append(f"{_listed(left_out)} could not be evaluated.")
    return " ".join(sentences)


def _verdict(evaluation: Evaluation, decision: Decision) -> str:
    models, examples = decision.models, _examples(max(decision.taken.values()))
    if len(models) == 1:
        return f"There is no winner, because {evaluation.baseline} is the only model."
    if not decision.stop:
        return f"There is no winner yet, after {examples}."
    if decision.winner:
        return _victory(evaluation, decision.winner, models, examples)
    compared = [name for name, one in models.items() if one.win_rate is not None]
    if not set(compared) - {evaluation.baseline}:
        return "There is no winner, because no example gave a comparison with the baseline that could be read."
    close = _listed([name for name in compared if not models[name].behind])
    if decision.reason == "tolerance":
        lead = f"no model is more than {_points(evaluation.tolerance)} better in win rate"
        return f"There is no winner: {compared[0]} is as good a choice as any, because {lead}."
    if sum(not models[name].behind for name in compared) < 2:
        return f"There is no winner: {compared[0]} leads, but after {examples} it is not clearly ahead of all others."
    return f"There is no winner: {examples} did not tell {close} apart."


def _victory(evaluation: Evaluation, winner: str, models: dict[str, ModelResult], examples: str) -> str:
    own, next_best = models[winner], next(name for name in models if name != winner)
    subject = f"The baseline {winner}" if winner == evaluation.baseline else winner
    if evaluation.judge.kind == "likelihood":
        theirs = models[next_best].bits_per_byte
        against = "" if theirs is None else f", against {theirs:.3f} for {next_best}"
        figure = f"it needs {own.bits_per_byte:.3f} bits per byte of the reference replies{against}"
    elif winner == evaluation.baseline:
        figure = f"the best candidate, {next_best}, has {_win_rate(models[next_best])} against it"
    else:
        figure = f"it has {_win_rate(own)} against the baseline {evaluation.baseline}"
    return f"{subject} wins after {examples}: {figure}."


def _win_rate(model: ModelResult) -> str:
    low, high = model.win_rate_interval or (0, 1)
    return f"a win rate of {model.win_rate:.0%} ({low:.0%} to {high:.0%})"


def _listed(names: Sequence[str]) -> str:
    shown = names if len(names) <= 4 else [*names[:3], f"{len(names) - 3} others"]
    return " and ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))


def _examples(count: int) -> str:
    return f"{count:,} example{'s' * (count != 1)}"


def _points(share: float) -> str:
    return f"{100 * share:g} point{'s' * (share != 0.01)}"
