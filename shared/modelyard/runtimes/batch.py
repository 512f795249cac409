"""How much vLLM may take on in one step. Its own defaults grow with the GPU, whatever room the model leaves there."""

from typing import NamedTuple

from modelyard.domain.engines.sizing import GIB, Device, batch_size
from modelyard.runtimes.spec import EngineSpec


class Batch(NamedTuple):
    sequences: int
    tokens: int


# The overhead that every engine reserves allows for this batch, which is vLLM's default on small GPUs.
_USUAL = Batch(sequences=256, tokens=2048)
# Its default from 70 GiB up. That is four times as much, so it is allowed three more times the overhead.
_LARGE = Batch(sequences=1024, tokens=8192)
_LARGE_GPU = 70 * GIB
_LARGE_OVERHEAD = 6 * GIB


def shared_batch(spec: EngineSpec) -> Batch:
    """For an engine that keeps to its reservation."""
    return _bounded(spec, _USUAL._replace(sequences=batch_size(spec.best_of)), spec.kv_cache)


def whole_gpu_batch(spec: EngineSpec, gpu: Device) -> Batch:
    """For a pod, whose cache takes all that is left of its GPUs."""
    unreserved = max(gpu.memory - spec.memory, 0)
    if gpu.total_memory >= _LARGE_GPU and unreserved >= _LARGE_OVERHEAD:
        return _bounded(spec, _LARGE, spec.kv_cache + unreserved - _LARGE_OVERHEAD)
    return _bounded(spec, _USUAL, spec.kv_cache + unreserved)


def _bounded(spec: EngineSpec, batch: Batch, cache: int) -> Batch:
    # vLLM refuses to start a model with recurrent layers on more sequences than its cache has blocks.
    sequences = min(batch.sequences, max(cache // spec.sequence_cache, 1)) if spec.sequence_cache else batch.sequences
    # An encoder cannot take its input in parts.
    return Batch(sequences, max(batch.tokens, spec.context_length) if spec.kind == "scorer" else batch.tokens)
