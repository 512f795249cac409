"""A finished evaluation with its replies and verdicts, as an evaluator would leave it."""

from modelyard.artifacts import evaluation_store as series
from modelyard.domain.evaluations.dataset import BLOCK
from modelyard.domain.evaluations.evaluation import ModelResult, Result
from modelyard.domain.evaluations.records import Likelihood, PairVerdict, StoredReply

BASELINE = "old-model"


def _reply(model, row):
    return StoredReply(text=f"{'Stale' if model == BASELINE else 'Fresh'} answer {row}")


async def judged(evaluating, dataset, leads, kind="chat", *, name="done", tried=None, reply=_reply, **fields):
    """`leads` has each candidate's lead on each example, from -0.5 to 0.5 or None. `tried` cuts some short."""

    async def write(of, items):
        for block in range(-(-len(items) // BLOCK)):
            await evaluating.store.write(dataset, of, block, items[block * BLOCK :][:BLOCK])

    def verdict(lead):
        return PairVerdict(as_first=None if lead is None else 0.5 + lead, as_second=0.5 + (lead or 0))

    judge, models = None if kind == "likelihood" else f"{kind}-address", {}
    everyone = leads | {BASELINE: [0] * dataset.rows}
    for rank, (model, own) in enumerate(everyone.items(), 1):
        await write(series.replies(f"{model}-address"), [reply(model, row) for row in range(1, len(own) + 1)])
        if kind == "likelihood":
            found = [None if lead is None else Likelihood(bits=10 - 10 * lead, size=10) for lead in own]
            await write(series.likelihoods(f"{model}-address"), found)
        elif kind == "scorer":
            await write(series.scores(judge, f"{model}-address"), own)
        elif model != BASELINE:
            await write(series.verdicts(judge, f"{BASELINE}-address", f"{model}-address"), list(map(verdict, own)))
        count = (tried or {}).get(model, len(own))
        known = [lead for lead in own[:count] if lead is not None]
        rate = 0.5 + sum(known) / len(known)
        models[model] = ModelResult(
            rank=rank,
            examples=len(known),
            tried=count,
            win_rate=rate,
            win_rate_interval=(rate - 0.1, rate + 0.1),
            length_controlled_win_rate=rate,
            bits_per_byte=None,
            dropped_early=count < dataset.rows,
            unreadable_verdicts=count - len(known),
        )
    result = Result(winner=next(iter(models)), conclusion="It is clear.", models=models, first_position_rate=0.75)
    addresses = {model: f"{model}-address" for model in models}
    stored = {"status": "done", "result": result, "addresses": addresses, "judge_address": judge}
    evaluation = evaluating.evaluation(name, dataset, [BASELINE, *leads], (kind, judge and "the-judge"), **stored)
    return await evaluating.evaluations.create(evaluation.model_copy(update=fields))
