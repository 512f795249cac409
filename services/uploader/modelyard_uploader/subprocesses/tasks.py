"""The tasks that a child can run. Each task imports what it needs, so that the service never loads torch."""

import asyncio
import os
import resource
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
from botocore.exceptions import BotoCoreError
from pydantic import JsonValue

from modelyard.artifacts.s3 import S3Access
from modelyard.domain.chat.conversation import Conversation
from modelyard.domain.chat.messages import Chat
from modelyard.domain.submissions.recipe import ModelKind, Recipe
from modelyard_uploader.building.shard_task import AdapterTask, Destination, FinishedShard, ShardTask
from modelyard_uploader.calibration.prompts import Prompts, prompts_of
from modelyard_uploader.calibration.task import CalibrationTask, Outcome
from modelyard_uploader.findings import Findings, Layers, OwnChat, Pair, Tensor, TokenNames, Tokens
from modelyard_uploader.planning.layout import ShardLayout
from modelyard_uploader.sources.checkpoint import Adapter, Checkpoint
from modelyard_uploader.sources.files import File, digest_of
from modelyard_uploader.sources.template_files import TemplateSource
from modelyard_uploader.subprocesses import channel

EXAMINE_SECONDS = 120
TEMPLATE_SECONDS = 2
TEMPLATE_MEMORY = 256 * 2**20


def warm_up() -> None:
    """Import what most tasks need. llmcompressor is left out: it is slow, and the default scheme does not use it."""
    import transformers.models.llama.modeling_llama
    import transformers.tokenization_utils_tokenizers  # noqa: F401
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    import modelyard_uploader.building.adapter_file
    import modelyard_uploader.building.shard
    import modelyard_uploader.inspection.attachable
    import modelyard_uploader.inspection.chat_template
    import modelyard_uploader.inspection.examine  # noqa: F401

    # transformers and boto3 each fill a cache at first use, which would cost every child a few tenths of a second.
    get_checkpoint_conversion_mapping("llama")
    # This client sends nothing. A fault in the AWS configuration is for the store's probe to report.
    with suppress(BotoCoreError, ValueError):
        S3Access("unused", access_key="unused", secret_key="unused").client().close()


def examine(checkpoint: Checkpoint, scratch: Path) -> Findings:
    from modelyard_uploader.inspection import examine

    _limit(resource.RLIMIT_CPU, EXAMINE_SECONDS)
    return examine.examine(checkpoint, scratch)


def read_pairs(adapter: Adapter) -> list[Pair] | str:
    from modelyard_uploader.inspection import attachable

    _limit(resource.RLIMIT_CPU, EXAMINE_SECONDS)
    return attachable.pairs_of(adapter)


def read_layers(config: File) -> Layers:
    from modelyard_uploader.inspection import attachable

    _limit(resource.RLIMIT_CPU, EXAMINE_SECONDS)
    return attachable.layers_of(config)


def read_tokens(documents: dict[str, File], scratch: Path) -> Tokens:
    from modelyard_uploader.inspection import attachable

    _limit(resource.RLIMIT_CPU, EXAMINE_SECONDS)
    return attachable.tokens_of(documents, scratch)


def are_equal(file: File, tensor: Tensor, other_file: File, other: Tensor) -> bool:
    from modelyard_uploader.inspection import values

    return values.are_equal(file, tensor, other_file, other)


def read_chat_template(
    source: TemplateSource, names: TokenNames, kwargs: dict[str, JsonValue], kind: ModelKind
) -> OwnChat:
    """Needs its own child, because the limits cannot be undone. They count CPU time, so machine load has no effect."""
    from modelyard_uploader.inspection import chat_template

    _limit(resource.RLIMIT_CPU, TEMPLATE_SECONDS)
    _limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + TEMPLATE_MEMORY)
    return chat_template.chat_of(source, names, kwargs, kind)


def count_tokens(tokenizer_json: bytes, text: str) -> int:
    from tokenizers import Tokenizer

    _limit(resource.RLIMIT_CPU, EXAMINE_SECONDS)
    return len(Tokenizer.from_buffer(tokenizer_json).encode(text, add_special_tokens=False))


def build_prompts(tokenizer_json: bytes, recipe: Recipe, chats: list[Chat | Conversation], length: int) -> Prompts:
    _limit(resource.RLIMIT_CPU, EXAMINE_SECONDS)
    return asyncio.run(prompts_of(tokenizer_json, recipe, chats, length))


def hash_files(files: Sequence[File], threads: int) -> list[str]:
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(digest_of, files))


def fetch_adapter(file: File, to: Path) -> None:
    from modelyard_uploader.building import readers

    readers.download(file, to, channel.report)


def convert_shard(task: ShardTask) -> FinishedShard:
    from modelyard_uploader.building import allocator, shard

    allocator.reuse_freed_memory()
    return shard.convert(task, channel.report)


def calibrate(task: CalibrationTask) -> Outcome:
    """Needs its own child, because llmcompressor takes the first GPU that the process sees."""
    os.environ["CUDA_VISIBLE_DEVICES"] = "" if task.device == "cpu" else task.device
    # GPTQ logs at a level of its own, which does not exist while the log is disabled.
    os.environ |= {"LLM_COMPRESSOR_LOG_DISABLED": "false", "LLM_COMPRESSOR_LOG_LEVEL": "CRITICAL"}
    warnings.simplefilter("ignore")
    from modelyard_uploader.calibration import oneshot

    return oneshot.calibrate(task, channel.report_now)


def store_calibrated(
    folder: Path, layout: ShardLayout, to: Destination, staged: FinishedShard, connections: int
) -> FinishedShard:
    from modelyard_uploader.calibration import shard

    return shard.store(folder, layout, to, staged, connections)


def convert_adapter(task: AdapterTask) -> FinishedShard:
    from modelyard_uploader.building import adapter_file

    return adapter_file.convert(task, channel.report)


def _limit(kind: int, amount: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Refused where the hard limit is lower already, and by some versions of macOS for memory.
    with suppress(ValueError, OSError):
        resource.setrlimit(kind, (amount, resource.getrlimit(kind)[1]))
