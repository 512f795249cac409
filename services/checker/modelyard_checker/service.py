"""deployed -> rounds of real requests -> checked."""

from modelyard.serving.models import ServedModels
from modelyard.workers.service import Service
from modelyard.workers.stage import Stage
from modelyard_checker.stress import StressCheck

_SLOTS = 4


async def setup(service: Service) -> None:
    models = ServedModels(service.broker, service.open_store(write=False), await service.open_http())
    await service.add_stage(Stage("check", StressCheck(models, service.settings).run, _SLOTS))
