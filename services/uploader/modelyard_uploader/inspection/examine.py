"""Inspects a checkpoint without downloading its weights."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from modelyard.errors import SubmissionError
from modelyard_uploader.findings import MERGE_VERSION, Contents, Description, Findings, Shard, Step
from modelyard_uploader.inspection import adapter, architecture, lora_merge, lora_vocabulary, shapes, targets, tokenizer
from modelyard_uploader.inspection.headers import Header, read_header
from modelyard_uploader.inspection.lora_deltas import deltas_of
from modelyard_uploader.inspection.recurrent_state import recurrent_state
from modelyard_uploader.inspection.shapes import Skeleton
from modelyard_uploader.planning.schemes import recognize
from modelyard_uploader.sources import hub, selection
from modelyard_uploader.sources.checkpoint import NAME_THE_BASE, Checkpoint
from modelyard_uploader.sources.documents import dump_json, read_json
from modelyard_uploader.sources.files import File

# Tokens that end a turn in the formatter presets, for a model whose own files do not say so.
_END_OF_TURN = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>")


def examine(checkpoint: Checkpoint, scratch: Path) -> Findings:
    files = checkpoint.documents
    given = read_json(files[selection.CONFIG])
    config = architecture.settle(given)
    quantized = recognize(config)
    with ThreadPoolExecutor(hub.CONNECTIONS) as pool:
        headers = list(pool.map(read_header, checkpoint.all_weights))
    steps = _steps_of(checkpoint, headers[: len(checkpoint.weights)])

    unties, correction = False, None
    if checkpoint.adapter is None:
        skeleton = Skeleton(architecture.build(config))
        steps = _with_one_embedding(skeleton, steps, headers)
    elif quantized:
        raise adapter.unsupported(f"its base is quantized ({quantized.method})", NAME_THE_BASE)
    else:
        lora = adapter.Lora(checkpoint.adapter.config, headers[-1].tensors)
        config, skeleton = _adapted(given, config, lora)
        steps, unties, correction = lora_merge.plan(
            lora, skeleton, _with_one_embedding(skeleton, steps, headers), headers
        )

    every = [step for own in steps for step in own]
    shapes.check(skeleton, (step.source._replace(name=step.name) for step in every), quantized=quantized is not None)
    unexpected = set() if quantized else shapes.unexpected_tensors(skeleton, every)
    chosen = targets.Targets(skeleton)
    steps = _mark_tied(skeleton, [[chosen.mark(step) for step in own if step.name not in unexpected] for own in steps])
    every = [step for own in steps for step in own]

    model, kind = skeleton.model, architecture.kind_of(config)
    try:
        prepared = tokenizer.prepare(files, scratch, model, is_chat=kind == "chat")
    except SubmissionError as error:
        if checkpoint.adapter is None or error.code != "token_ids_out_of_range":
            raise
        message = f"{error.message} The adapter does not hold the new rows."
        raise SubmissionError(error.code, message, lora_vocabulary.SAVE_NEW_ROWS) from None
    limits = [architecture.context_limit(model), prepared.max_length if kind == "scorer" else None]
    heads, kv_heads, kv_bytes = architecture.attention_sizes(model)
    matrices = [] if quantized else targets.summarize(every)
    shared = skeleton.tied.keys() - {skeleton.key(step.name) for step in every if step.tied}
    dropped = [f"Left out, being no part of the model: {selection.some(sorted(unexpected))}."] if unexpected else []
    description = Description(
        architecture=config["architectures"][0],
        kind=kind,
        is_decoder=architecture.is_decoder(model),
        has_attention_backend=bool(model.is_backend_compatible()),
        parameters=sum(value.numel() for key, value in skeleton.parameters.items() if key not in shared),
        context_limit=min(filter(None, limits), default=None),
        kv_bytes_per_token=kv_bytes,
        attention_heads=heads,
        kv_heads=kv_heads,
        recurrent_state=recurrent_state(model),
        weight_bytes=sum(step.source.size for step in every),
        matrices=matrices,
        unquantizable=chosen.obstacle or (None if matrices else "it has no linear layer that the engines quantize"),
        quantized=quantized,
        token_names=prepared.names,
        notes=dropped + prepared.notes,
        merge_version=MERGE_VERSION,
        correction=correction,
        adapter_unties=unties,
    )
    passed_on = {name: read_json(files[name]) for name in selection.PASSED_ON if name in files}
    contents = Contents(
        shards=[
            Shard(header.file, tuple(own), header.digest) for header, own in zip(headers, steps, strict=True) if own
        ],
        config=config,
        token_ids=token_ids(files, model, prepared) if kind == "chat" else {},
        documents=prepared.documents | {name: dump_json(architecture.without_code(d)) for name, d in passed_on.items()},
        left_alone=chosen.left_alone(every),
    )
    return Findings(description, contents)


def _steps_of(checkpoint: Checkpoint, headers: list[Header]) -> list[list[Step]]:
    """Each tensor once: from the file that the index names, or else from the first that has it."""
    held = {header.file.name: {tensor.name for tensor in header.tensors} for header in headers}
    for name, file in checkpoint.weight_map.items():
        if name not in held[file]:
            message = f"The index puts {name[:200]} in {file}, which does not hold it."
            raise SubmissionError("tensor_missing", message, "Upload the index and the shards from the same save.")
    homes = {name: file for file in reversed(held) for name in held[file]} | checkpoint.weight_map
    return [
        [Step(tensor, tensor.name) for tensor in header.tensors if homes[tensor.name] == header.file.name]
        for header in headers
    ]


def _adapted(given: dict[str, Any], config: dict[str, Any], lora: adapter.Lora) -> tuple[dict[str, Any], Skeleton]:
    """An adapter may bring a scorer's head, or a vocabulary of another size."""
    if labels := lora.labels:
        config = architecture.settle(given, as_scorer=True)
        if len(config.get("id2label") or ()) != labels:
            names = {str(number): f"LABEL_{number}" for number in range(labels)}
            config = {key: value for key, value in config.items() if key not in ("label2id", "num_labels")}
            config["id2label"] = names
    skeleton = Skeleton(architecture.build(config))
    rows = skeleton.embedding and lora_vocabulary.rows_of(lora, skeleton, deltas_of(lora, skeleton))
    if not rows or rows == len(skeleton.state[skeleton.embedding or ""]):
        return config, skeleton
    text = config.get("text_config")
    config = config | ({"text_config": text | {"vocab_size": rows}} if isinstance(text, dict) else {"vocab_size": rows})
    return config, Skeleton(architecture.build(config))


def _with_one_embedding(skeleton: Skeleton, steps: list[list[Step]], headers: list[Header]) -> list[list[Step]]:
    """Tied weights are stored under the embedding's name, the only one that vLLM reads them by."""
    names = {skeleton.key(step.name): step.name for own in steps for step in own}
    head, embedding = names.get(skeleton.head), names.get(skeleton.embedding)
    if not skeleton.has_tied_head or head is None or skeleton.embedding is None:
        return steps
    if embedding is None:
        return [
            [step._replace(name=skeleton.embedding) if step.name == head else step for step in own] for own in steps
        ]
    if any(header.aliases.get(head) == embedding or header.aliases.get(embedding) == head for header in headers):
        return [[step for step in own if step.name != head] for own in steps]
    return steps


def _mark_tied(skeleton: Skeleton, steps: list[list[Step]]) -> list[list[Step]]:
    pair = (skeleton.embedding, skeleton.head)
    names = {step.name for own in steps for step in own if skeleton.key(step.name) in pair}
    if not skeleton.has_tied_head or len(names) < 2:
        return steps
    return [[step._replace(tied=True) if step.name in names else step for step in own] for own in steps]


def token_ids(documents: dict[str, File], model: Any, prepared: tokenizer.Prepared) -> dict[str, Any]:
    """Only ids: vLLM would apply the author's sampling defaults and length limit beneath the submission's own."""
    file = documents.get("generation_config.json")
    stated = [
        (read_json(file) if file else {}).get("eos_token_id"),
        getattr(model.config, "eos_token_id", None),
        getattr(model.config.get_text_config(), "eos_token_id", None),
        prepared.roles.get("eos_token"),
        *map(prepared.names.added.get, _END_OF_TURN),
    ]
    rows = model.get_input_embeddings().weight.shape[0]
    ends = [number for value in stated for number in (value if isinstance(value, list) else [value])]
    ids: dict[str, Any] = {f"{role}_id": prepared.roles.get(role) for role in ("bos_token", "pad_token")}
    return ids | {"eos_token_id": list(dict.fromkeys(n for n in ends if type(n) is int and 0 <= n < rows))}
