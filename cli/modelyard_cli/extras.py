"""Checks that an extra is installed, so that a missing one gives a clear error instead of a traceback."""

from importlib.util import find_spec

from modelyard.errors import OperatorError

SERVICES = ("gateway", "uploader", "deployer", "checker", "reaper", "arena", "evaluator")

_WORKER = ("faststream", "nats", "boto3", "structlog", "aiohttp", "psutil", "msgspec", "prometheus_client")
_MODULES = {
    "worker": _WORKER,
    "gateway": (*_WORKER, "fastapi", "uvicorn", "uvloop", "jinja2", "tokenizers"),
    "uploader": (*_WORKER, "huggingface_hub", "llmcompressor", "torch"),
    "deployer": (*_WORKER, "kubernetes"),
    "checker": (*_WORKER, "tokenizers", "profanity_check"),
    "reaper": (*_WORKER, "kubernetes"),
    "arena": (*_WORKER, "numpy", "scipy"),
    "evaluator": (*_WORKER, "tokenizers", "jinja2", "numpy", "scipy"),
}
_MODULES["local"] = tuple({module: None for modules in _MODULES.values() for module in modules})


def require(extra: str) -> None:
    if missing := [module for module in _MODULES[extra] if find_spec(module) is None]:
        raise OperatorError(
            "extra_missing",
            f"This command needs modelyard[{extra}], which is not installed (missing: {', '.join(missing)}).",
            f'Install Modelyard again with that extra; in a clone: pip install ".[{extra}]"',
        )
