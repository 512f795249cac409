"""The evaluator service: it runs each open evaluation, and each open measurement of fidelity, as a job."""

from modelyard.artifacts.evaluation_store import EvaluationStore
from modelyard.inference.models import open_models
from modelyard.workers.service import Service
from modelyard_evaluator.buckets import Buckets
from modelyard_evaluator.engines import Engines
from modelyard_evaluator.fidelity.job import FidelityStage
from modelyard_evaluator.fidelity.stage import Measurer
from modelyard_evaluator.fidelity.twins import Twins
from modelyard_evaluator.job import EvaluationStage
from modelyard_evaluator.stage import Evaluator

_SLOTS = 4
# A request waits behind a whole batch of others. The deployer notices an engine that is stuck long before this.
_PATIENCE = 3600.0


async def setup(service: Service) -> None:
    broker, buckets, store = service.broker, Buckets(service), service.open_store(write=True)
    settings = service.settings
    models = await open_models(
        broker, store, await service.open_http(), settings.model_copy(update={"reward_timeout": _PATIENCE})
    )
    service.cleanups.callback(models.close)
    service.every(1, models.waking.write_uses, when_ready=False)
    service.every(1, models.balancer.abandon_lost_replicas, when_ready=False)
    engines = Engines(models, buckets, broker.journal, _PATIENCE)
    service.every(1, engines.abandon_ended_models, when_ready=False)
    evaluator = Evaluator(broker, buckets, EvaluationStore(store), engines, settings)
    await service.add_stage(EvaluationStage("evaluate", buckets.evaluations, evaluator.run, _SLOTS))
    twins = Twins(broker, buckets.measurements, settings.start_timeout)
    measurer = Measurer(broker, buckets, EvaluationStore(store), engines, twins)
    await service.add_stage(FidelityStage("fidelity", buckets.measurements, twins, measurer.run, _SLOTS))
