"""Stores each candidate's leads, so that the gateway need not read every verdict to find the worst regressions."""

from collections.abc import Mapping

from modelyard.artifacts import evaluation_store as series
from modelyard.domain.evaluations.evaluation import Evaluation, JudgeKind
from modelyard.domain.evaluations.leads import SUMMARY, lead_by_likelihood, lead_by_score, lead_by_verdict
from modelyard_evaluator.blocks import Blocks
from modelyard_evaluator.tally import Tally


async def write_summaries(
    blocks: Blocks, evaluation: Evaluation, tallies: Mapping[str, Tally], taken: Mapping[str, int]
) -> None:
    """`evaluation` has its addresses."""
    baseline, addresses = evaluation.baseline, evaluation.addresses
    for name in tallies.keys() - {baseline}:
        leads = _leads(evaluation.judge.kind, tallies[baseline], tallies[name])[: taken[name]]
        summaries = series.leads(evaluation.judge_address, addresses[baseline], addresses[name])
        for start in range(0, len(leads), SUMMARY):
            summary = leads[start : start + SUMMARY]
            await blocks.write(summaries, start + len(summary), summary, is_counted=False)


def _leads(kind: JudgeKind, baseline: Tally, candidate: Tally) -> list[float | None]:
    if kind == "likelihood":
        return list(map(lead_by_likelihood, baseline.likelihoods.first(), candidate.likelihoods.first()))
    if kind == "scorer":
        return list(map(lead_by_score, baseline.scores.first(), candidate.scores.first()))
    return list(map(lead_by_verdict, candidate.verdicts.first()))
