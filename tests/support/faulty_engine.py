"""The built-in engine, with faults that a test plants while it runs. Files named `<engine id>.<fault>` turn them on.

wrong-kernel: the MLP's activation is ReLU in place of SiLU.  ignored-adapter: the base model answers for adapters.
"""

import gc
import os
import sys
from pathlib import Path

from modelyard_engine import __main__ as engine


def main():
    folder, name = Path(sys.argv.pop(1)), sys.argv[sys.argv.index("--served-model-name") + 1]
    (folder / f"{name}.pid").write_text(str(os.getpid()))
    os.environ.update(engine._DEFAULTS | dict(os.environ) | engine._ENVIRONMENT)
    # As the engine itself does, to import quickly.
    gc.disable()
    from torch.nn import functional

    from modelyard_engine.generation.generator import Generator

    def has(fault):
        return (folder / f"{name}.{fault}").exists()

    silu, complete = functional.silu, Generator.complete
    functional.silu = lambda rows, **more: functional.relu(rows) if has("wrong-kernel") else silu(rows, **more)
    Generator.complete = lambda self, asked, adapter: complete(self, asked, None if has("ignored-adapter") else adapter)
    engine.main()


if __name__ == "__main__":
    main()
