"""Loads a folder as a generator or a scorer, and runs the model once."""

import gc
import logging
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from modelyard_engine.adapters.slots import Slots
from modelyard_engine.decoding.decoder_selection import DecoderCheck, choose_decoder
from modelyard_engine.decoding.decoders import Decoder
from modelyard_engine.generation.generator import Generator
from modelyard_engine.generation.scheduler import Scheduler
from modelyard_engine.model.devices import choose_device
from modelyard_engine.model.loading import Model, end_tokens, load_model, load_tokenizer
from modelyard_engine.model.packing import can_pack, pack
from modelyard_engine.model.weights import CheckpointError
from modelyard_engine.prompts import Prompts
from modelyard_engine.scorer import Scorer

log = logging.getLogger(__name__)


def start_generator(
    thread: Executor, folder: Path, context_length: int, kv_cache: int, max_loras: int, max_lora_rank: int
) -> Generator:
    model, decoder = load_decoder(folder, choose_device(), context_length)
    log.info("Loaded %s on %s in %s; %s", type(model).__name__, model.device, model.dtype, decoder.description)
    prompts = _prompts(folder, model, context_length)
    scheduler = Scheduler(decoder, kv_cache, Slots(model, decoder, max_loras, max_lora_rank))
    thread.submit(scheduler.run)
    return Generator(prompts, scheduler, end_tokens(folder, model, prompts.tokenizer))


def start_scorer(thread: Executor, folder: Path, context_length: int) -> Scorer:
    with _timed("Loading weights"):
        model = load_model(folder, choose_device(), scorer=True)
    log.info("Loaded %s on %s in %s", type(model).__name__, model.device, model.dtype)
    scorer = Scorer(_prompts(folder, model, context_length), model, thread)
    with _timed("Warming up"):
        scorer.score(scorer.prompts.tokenizer.encode("Hello.")[:context_length])
    return scorer


@torch.no_grad()
def load_decoder(folder: Path, device: torch.device, context_length: int) -> tuple[Model, Decoder[Any]]:
    with _timed("Loading weights"):
        model = load_model(folder, device, scorer=False)
    with _timed("Warming up"):
        check = DecoderCheck(model)
        if can_pack(model):
            pack(model)
            if decoder := choose_decoder(model, context_length, check):
                return model, decoder
            log.info("Loading again, because the model does not run with packed weights")
            del model
            gc.collect()
            model = load_model(folder, device, scorer=False)
        if decoder := choose_decoder(model, context_length, check):
            return model, decoder
    raise CheckpointError("the model gives different logits each time it reads the same tokens")


@contextmanager
def _timed(step: str) -> Iterator[None]:
    """The deployer reads these lines for a record's `cold_start`."""
    started = time.monotonic()
    yield
    log.info("%s took %.2f seconds", step, time.monotonic() - started)


def _prompts(folder: Path, model: Model, context_length: int) -> Prompts:
    config = model.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or 0
    # Rotary positions can be scaled past that limit, but learned position embeddings cannot.
    if 0 < positions < context_length and not getattr(config, "rope_parameters", None):
        raise CheckpointError(f"the context length is {context_length}, but the model has only {positions} positions")
    return Prompts(load_tokenizer(folder), model.get_input_embeddings().weight.shape[0], context_length)
