"""An engine pod's init container: python -m modelyard.artifacts.fetch INSTALLATION ADDRESS/GENERATION FOLDER"""

import asyncio
import sys
from pathlib import Path

from modelyard.artifacts.cache import Cache
from modelyard.artifacts.s3 import S3Access
from modelyard.artifacts.store import Store
from modelyard.domain.submissions.events import ArtifactRef
from modelyard.errors import OperatorError, SubmissionError
from modelyard.settings import load_settings
from modelyard.system.retry import as_modelyard_error

# The exit status is the deployer's only way to tell who caused a failure.
OPERATORS_FAULT = 78
TRANSIENT_FAULT = 75
COMPILED = "compiled"
"""The folder beside the copies in which vLLM keeps what it compiles."""


def fetch(installation: str, ref: ArtifactRef, folder: Path) -> None:
    store = Store(S3Access.of(load_settings()), installation)
    store.probe(write=False)
    # The kubelet would create it too, but for root.
    (folder / installation / COMPILED).mkdir(parents=True, exist_ok=True)
    cache = Cache(folder / installation, store)
    for other in cache.artifacts():
        if store.manifest(other) is None:
            cache.evict(other)
    print(asyncio.run(cache.fetch(ref, lambda done, total: None)))


def main(installation: str, artifact: str, folder: str) -> int:
    address, _, generation = artifact.partition("/")
    try:
        fetch(installation, ArtifactRef(address=address, generation=int(generation)), Path(folder))
    except Exception as failure:
        error = as_modelyard_error(failure)
        print(f"{error.code}: {error.message}", file=sys.stderr)
        if isinstance(error, OperatorError) or isinstance(failure, PermissionError):
            return OPERATORS_FAULT
        return 1 if isinstance(error, SubmissionError) else TRANSIENT_FAULT
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
