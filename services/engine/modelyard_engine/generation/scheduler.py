"""The loop that runs the model. Between two tokens it drops abandoned jobs and admits those that now fit."""

import contextlib
import logging
import os
import queue
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import torch

from modelyard_engine.adapters.files import Adapter
from modelyard_engine.adapters.slots import Slots
from modelyard_engine.api import MAX_CANDIDATES, CompletionRequest, RequestError
from modelyard_engine.decoding.decoders import Decoder, Feed, Size
from modelyard_engine.generation.prompt_logprobs import read_logprobs
from modelyard_engine.generation.replies import Reply
from modelyard_engine.generation.sampling import bias, penalize, sample, top_logprobs
from modelyard_engine.generation.threads import Threads

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Job:
    """Candidates that share one prefill. Cancelling `done` abandons them."""

    request: CompletionRequest
    prompt: list[int]
    replies: list[Reply]
    adapter: Adapter | None = None
    done: Future[None] = field(default_factory=Future)
    prompt_logprobs: list[dict[int, float]] = field(default_factory=list)
    """Filled in the request's first job, if the request asks for them."""

    @property
    def size(self) -> Size:
        return Size(len(self.prompt), len(self.replies), self.request.max_tokens)


class _Running:
    def __init__(self, job: Job, state: Any, device: torch.device) -> None:
        self.job = job
        self.state = state
        self.live = list(range(len(job.replies)))
        self._prompt = torch.tensor(job.prompt, device=device)

    def feed(self) -> Feed[Any]:
        return Feed(self.state, self.live, [self.job.replies[candidate].tokens[-1] for candidate in self.live])

    def take(self, logits: torch.Tensor) -> None:
        request, replies = self.job.request, [self.job.replies[candidate] for candidate in self.live]
        logits = logits.float().expand(len(replies), -1)
        try:
            forbidden = _forbidden(replies, logits)
        except RequestError as error:
            _settle(self.job, error.with_traceback(None))
            return
        # As in vLLM, log-probabilities are among the tokens that the grammar allows.
        logprobs = _without(forbidden, logits).log_softmax(dim=-1)
        # One NaN or infinity makes the whole row NaN.
        if logprobs[:, 0].isnan().any():
            _settle(self.job, FloatingPointError("the model's output is not finite"))
            return
        penalized = penalize(bias(logits, request), request, self._prompt, [reply.tokens for reply in replies])
        tokens = sample(_without(forbidden, penalized), request, [reply.random.random() for reply in replies])
        chosen = logprobs.gather(1, tokens[:, None])[:, 0].tolist()
        others = top_logprobs(logprobs, request.logprobs) if request.logprobs else [{} for _ in replies]
        for reply, token, logprob, alternatives in zip(replies, tokens.tolist(), chosen, others, strict=True):
            reply.add(token, logprob, alternatives)
        self.live = [candidate for candidate in self.live if self.job.replies[candidate].finish_reason is None]
        if not self.live:
            _settle(self.job)


class Scheduler:
    def __init__(self, decoder: Decoder[Any], kv_cache: int, slots: Slots) -> None:
        self._decoder = decoder
        self._slots = slots
        self._kv_cache = kv_cache
        self._arrivals: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        """What other threads want done on the model's thread."""
        self._waiting: deque[Job] = deque()
        self._running: list[_Running] = []
        self._unloaded: set[Adapter] = set()
        self.tokens_written = 0

    def open_adapter(self, folder: Path) -> Future[Adapter]:
        """Checked between two steps, because a second thread that computes would slow the model's from then on."""
        opened: Future[Adapter] = Future()

        def check() -> None:
            if opened.set_running_or_notify_cancel():
                try:
                    opened.set_result(self._slots.open(folder))
                except Exception as error:
                    # Without its traceback, whose frames hold the tensors and the open file.
                    opened.set_exception(error.with_traceback(None))

        self._arrivals.put(check)
        return opened

    def close_adapter(self, adapter: Adapter) -> None:
        """Its slot is emptied once the jobs that were submitted with it have ended."""
        self._arrivals.put(lambda: self._unloaded.add(adapter))

    def submit(
        self, request: CompletionRequest, prompt: list[int], replies: list[Reply], adapter: Adapter | None = None
    ) -> list[Job]:
        """Queue one job, or several if the candidates do not fit in the KV cache together."""
        count = len(replies)
        while count > 1 and self._decoder.footprint(Size(len(prompt), count, request.max_tokens)) > self._kv_cache:
            count -= 1
        starts = range(0, len(replies), count)
        jobs = [Job(request, prompt, replies[start : start + count], adapter) for start in starts]
        self._arrivals.put(lambda: self._waiting.extend(jobs))
        return jobs

    @torch.inference_mode()
    def turn(self) -> None:
        """Prefills the first waiting job if it fits, and else gives every running candidate a token.

        No job overtakes another, so a busy adapter cannot keep a slot from one that is waiting.
        """
        for _ in range(self._arrivals.qsize()):
            self._arrivals.get()()
        self._waiting = deque(job for job in self._waiting if not job.done.done())
        self._running = [running for running in self._running if not running.job.done.done()]
        admit = bool(self._waiting) and self._fits(self._waiting[0])
        jobs = [self._waiting.popleft()] if admit else [running.job for running in self._running]
        try:
            if self._unloaded:
                self._drop_unloaded([*jobs, *self._waiting])
            if admit:
                self._start(jobs[0])
            elif jobs:
                feeds = [running.feed() for running in self._running]
                steps = self._slots.step(self._decoder, feeds, [job.adapter for job in jobs])
                for running, logits in zip(self._running, steps, strict=True):
                    self.tokens_written += len(running.live)
                    running.take(logits)
        except torch.AcceleratorError as error:
            # The GPU stays unusable for this process; the deployer starts another.
            log.critical("The GPU failed: %s", " ".join(str(error).split()))
            os._exit(1)
        except Exception as error:
            log.exception("A step of the model failed")
            for job in jobs:
                # Without its traceback, whose frames hold the KV cache.
                _settle(job, error.with_traceback(None))

    def run(self) -> NoReturn:
        threads = Threads()
        while True:
            if not (self._waiting or self._running or self._unloaded):
                self._arrivals.get()()
            threads.adjust()
            self.turn()

    def _start(self, job: Job) -> None:
        self._slots.bring(job.adapter, self._adapters_in_use())
        with self._slots.applying([job.adapter]):
            state = logits = None
            if (top := job.request.prompt_logprobs) is not None and job.replies[0].index == 0:
                job.prompt_logprobs, logits = read_logprobs(self._decoder, job.prompt, top)
            # A single token takes no step, so the prompt need not be read again for its state.
            if logits is None or job.request.max_tokens > 1:
                state, logits = self._decoder.prefill(job.prompt, job.size)
        self._running.append(_Running(job, state, logits.device))
        self.tokens_written += len(job.replies)
        self._running[-1].take(logits)

    def _adapters_in_use(self) -> set[Adapter | None]:
        return {running.job.adapter for running in self._running}

    def _drop_unloaded(self, coming: list[Job]) -> None:
        for adapter in self._unloaded - self._adapters_in_use() - {job.adapter for job in coming}:
            self._unloaded.remove(adapter)
            self._slots.drop(adapter)

    def _fits(self, job: Job) -> bool:
        """A job always fits when it runs alone, because the context length limits its size."""
        sizes = [job.size, *(running.job.size for running in self._running)]
        candidates = len(job.replies) + sum(len(running.live) for running in self._running)
        has_room = sum(map(self._decoder.footprint, sizes)) <= self._kv_cache and candidates <= MAX_CANDIDATES
        has_slot = len((self._adapters_in_use() | {job.adapter}) - {None}) <= self._slots.count
        return (has_room and has_slot) or not self._running


def _forbidden(replies: list[Reply], logits: torch.Tensor) -> torch.Tensor | None:
    rows = [reply.constraint.forbidden_after(reply.tokens, logits.shape[-1]) for reply in replies if reply.constraint]
    return torch.stack(rows).to(logits.device) if rows else None


def _without(forbidden: torch.Tensor | None, logits: torch.Tensor) -> torch.Tensor:
    return logits if forbidden is None else logits.masked_fill(forbidden, -torch.inf)


def _settle(job: Job, error: Exception | None = None) -> None:
    # The client may have disconnected a moment ago.
    with contextlib.suppress(InvalidStateError):
        if error is None:
            job.done.set_result(None)
        else:
            job.done.set_exception(error)
