"""`python -m modelyard_engine`: loads a model and serves it. The flags are named as vLLM names them."""

import argparse
import gc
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


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("should be at least 1")
    return int(text)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m modelyard_engine", description="Modelyard's built-in engine.")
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
    return parser.parse_args()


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

    # Importing torch and transformers makes millions of lasting objects, which the collector would scan over and over.
    gc.disable()
    from modelyard_engine import server, startup

    gc.freeze()
    gc.enable()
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
    options = _options()
    os.environ.update(_DEFAULTS | dict(os.environ) | _ENVIRONMENT)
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
