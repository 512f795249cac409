"""`python -m modelyard_engine`: loads a model and serves it. The flags are named as vLLM names them."""

import argparse
import gc
import importlib
import json
import logging
import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

log = logging.getLogger("modelyard_engine")

# Libraries read these when they are imported. Hub kernels are code that a repo's config could name.
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "USE_HUB_KERNELS": "0"}
_DEFAULTS = {
    "PYTORCH_ENABLE_MPS_FALLBACK": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # Loading threads would each keep OpenMP workers and freed memory.
    "HF_DEACTIVATE_ASYNC_LOAD": "1",
    # oneDNN keeps a kernel for every prompt length that it has seen: hundreds of megabytes, at its own limit of 1,024.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128",
    "LRU_CACHE_CAPACITY": "128",
    # Engines share the cores, and a worker that spins for long delays the thread that it waits for.
    "GOMP_SPINCOUNT": "10000",
}
_MODULES = ("modelyard_engine.server", "modelyard_engine.startup")


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("should be at least 1")
    return int(text)


def _options() -> argparse.Namespace:
    spare = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    spare.add_argument(
        "--arguments-from", type=Path, help="import the libraries, then wait for this JSON file of the other flags"
    )
    file = spare.parse_known_args()[0].arguments_from
    parser = argparse.ArgumentParser(
        "python -m modelyard_engine", description="Modelyard's built-in engine.", parents=[spare]
    )
    parser.add_argument("--model", type=Path, required=True, help="a folder with config, tokenizer and safetensors")
    parser.add_argument("--served-model-name", required=True, help="the model name that requests must use")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=_positive, required=True, help="the port to listen on")
    parser.add_argument("--max-model-len", type=_positive, required=True, help="tokens of prompt and reply together")
    parser.add_argument("--kv-cache-memory-bytes", type=_positive, default=2**28, help="the size of the KV cache")
    parser.add_argument("--runner", choices=["generate", "pooling"], default="generate", help="pooling is for a scorer")
    parser.add_argument("--enable-lora", action="store_true", help="has no effect: a chat model always takes adapters")
    parser.add_argument("--max-loras", type=_positive, default=8, help="adapters in memory (default: %(default)s)")
    parser.add_argument("--max-lora-rank", type=_positive, default=512, help="the highest rank (default: %(default)s)")
    return parser.parse_args(_awaited_arguments(file) if file else None)


def _awaited_arguments(file: Path) -> list[str]:
    _import(*_MODULES, "modelyard_engine.model.warm_up")
    while not file.exists():
        time.sleep(0.02)
    return list(json.loads(file.read_bytes()))


def _import(*modules: str) -> None:
    # Importing torch and transformers makes millions of lasting objects, which the collector would scan over and over.
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()


def _bind(host: str, port: int) -> socket.socket:
    """Bind before loading, so that a busy port fails at once. Connections are refused until the model is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        raise OSError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    return listener


def _run(options: argparse.Namespace) -> None:
    started = time.monotonic()
    listener = _bind(options.host, options.port)
    if not (options.model / "config.json").is_file():
        raise FileNotFoundError(f"{options.model} holds no config.json")

    _import(*_MODULES)
    from modelyard_engine import server, startup

    # Each thread that computes gets its own OpenMP workers, and with more workers than cores they sleep between
    # operations, which doubles the time of a step. So one thread both loads and runs the model.
    thread = ThreadPoolExecutor(1, "model")
    common = (thread, options.model, options.max_model_len)
    if options.runner == "pooling":
        app = server.scorer_app(options.served_model_name, thread.submit(startup.start_scorer, *common).result())
    else:
        limits = (options.kv_cache_memory_bytes, options.max_loras, options.max_lora_rank)
        generator = thread.submit(startup.start_generator, *common, *limits).result()
        app = server.generator_app(options.served_model_name, generator)
    log.info("Ready on %s:%d after %.1f s", options.host, options.port, time.monotonic() - started)
    server.serve(app, listener)


def main() -> None:
    os.environ.update(_DEFAULTS | dict(os.environ) | _ENVIRONMENT)
    options = _options()
    logging.basicConfig(format="%(levelname)s %(message)s")
    log.setLevel(logging.INFO)
    status = 0
    try:
        _run(options)
    except Exception as error:
        log.exception("The engine stopped")
        # The deployer reports the last line as the cause.
        cause = " ".join(str(error).split())[:2000]
        log.error("Cannot serve %s: %s: %s", options.served_model_name, type(error).__name__, cause)
        status = 1
    sys.stderr.flush()
    # A normal exit would wait for a forward pass whose result is no longer needed.
    os._exit(status)


if __name__ == "__main__":
    main()
