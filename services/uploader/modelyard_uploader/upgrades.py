"""Holds back what the processes of an older release would serve wrongly, until the last of them has gone."""

from modelyard.broker.buckets.rows import older_services
from modelyard.errors import OutageError
from modelyard_uploader.resources import Resources


class UpgradeUnfinished(OutageError):
    """Only this submission waits for the operator. An `OperatorError` would stop all other uploads too."""


async def require_version(resources: Resources, version: int, obstacle: str, hint: str = "Finish the upgrade.") -> None:
    if older := older_services((await resources.buckets.workers.items()).values(), version):
        message = f"{obstacle} while some processes run an older release: {', '.join(older)}."
        raise UpgradeUnfinished("upgrade_unfinished", message, hint)
