"""Decides what an adapter makes of the embedding and the head, which it may resize, and which its base may tie.

PEFT ties only the frozen weights. LoRA or `modules_to_save` on one side does not reach the other. Trained tokens do.
"""

from typing import NamedTuple

from modelyard_uploader.findings import Correction, Delta, Step, Tensor, TokenRows
from modelyard_uploader.inspection.adapter import Lora, unsupported
from modelyard_uploader.inspection.headers import Header
from modelyard_uploader.inspection.lora_deltas import head_rank
from modelyard_uploader.inspection.shapes import Skeleton
from modelyard_uploader.inspection.values import are_equal
from modelyard_uploader.planning.attachment import mismatch

# A head that was trained apart from the embedding differs from it in every row.
_SAMPLE = 2**16
SAVE_NEW_ROWS = (
    'Train with `modules_to_save=["embed_tokens", "lm_head"]`, or merge the model in memory with `merge_and_unload`. '
    "If you saved the base after resizing it, name that one with base_repo."
)


class Side(NamedTuple):
    """What the adapter holds for the embedding, or for the head."""

    whole: Tensor | None
    frozen: Tensor | None
    delta: Delta | None
    tokens: TokenRows | None

    @property
    def is_copy(self) -> bool:
        return self.whole not in (None, self.frozen)


class Stored(NamedTuple):
    """A step, and the number of the file that it reads."""

    file: int
    step: Step


class Vocabulary(NamedTuple):
    steps: list[Stored]
    """In place of all other steps for the embedding and the head."""
    unties: bool
    correction: Correction | None
    drops_bias: bool = False
    """To tie a head to a copy of the embedding, PEFT puts a layer without a bias in its place."""


def rows_of(lora: Lora, skeleton: Skeleton, deltas: dict[str, Delta]) -> int:
    """The size of the vocabulary in training, as far as the adapter shows it."""
    sides = _sides(lora, skeleton, deltas)
    saved = (one for side in sides for one in (side.whole, side.frozen, side.delta) if one and len(one.shape) == 2)
    trained = (max(side.tokens.indices) + 1 for side in sides if side.tokens)
    return next((one.shape[0] for one in saved), None) or max(
        len(skeleton.state[skeleton.embedding or ""]), 0, *trained
    )


def plan(
    lora: Lora, skeleton: Skeleton, deltas: dict[str, Delta], base: dict[str | None, Stored], headers: list[Header]
) -> Vocabulary:
    """`base` has the base's steps by their keys. The last header is the adapter's."""
    embedding, head = _sides(lora, skeleton, deltas)
    base_embedding, base_head = base[skeleton.embedding], base.get(skeleton.head)
    rows, own_file = len(skeleton.state[skeleton.embedding or ""]), len(headers) - 1
    is_resized = base_embedding.step.source.shape[:1] != (rows,)
    is_tied = skeleton.has_tied_head
    ensured = is_tied and bool(lora.config.get("ensure_weight_tying"))
    shared = (embedding.frozen or head.frozen) if is_tied else None
    if shared and base_head and not is_resized and not _are_alike(base_embedding, base_head, headers):
        shared = None

    def stored(side: Side, saved: Tensor | None, original: Stored, name: str) -> Stored:
        file, source = (own_file, saved._replace(start=0)) if saved else (original.file, original.step.source)
        step = Step(source, name, delta=side.delta, tokens=side.tokens)
        return Stored(file, step if saved else resized(step, rows))

    steps = [stored(embedding, embedding.whole or shared, base_embedding, base_embedding.step.name)]
    if skeleton.head is None or not (is_tied or base_head or head.whole):
        return Vocabulary(steps, False, None)
    if is_tied:
        head = head._replace(tokens=head.tokens or embedding.tokens)
    own = stored(
        head, head.whole or shared, base_head or base_embedding, base_head.step.name if base_head else skeleton.head
    )
    is_apart = own.step._replace(name="") != steps[0].step._replace(name="")
    steps += [own] * (is_apart or base_head is not None)

    correction = None
    if is_apart and not (base_head or head.whole or head.delta) and (is_resized or ensured):
        # Version 1 left the head tied to the changed embedding.
        correction = Correction()
    elif any(head_rank(lora, skeleton, module) for module in lora.factors):
        # It took the rank from the tensors.
        correction = Correction()
    elif shared and not is_resized and not (embedding.whole and head.whole):
        # It took the side that was not saved from the base, which is right unless the trainer had edited those rows.
        old = base_head if base_head and embedding.whole else base_embedding
        is_comparable = headers[old.file].digest and headers[own_file].digest
        correction = Correction(unless_equal=(old.file, old.step.source, shared) if is_comparable else None)
    is_one_copy = ensured and embedding.is_copy and head.whole is not None
    return Vocabulary(steps, is_tied and is_apart and _unties(embedding, head, ensured), correction, is_one_copy)


def resized(step: Step, rows: int) -> Step:
    """Resizing keeps the first rows. New ones were random, so they are known only if training replaced them."""
    source = step.source
    if not source.shape or source.shape[0] == rows:
        return step
    trained = {index for index in step.tokens.indices if index >= source.shape[0]} if step.tokens else set()
    if len(trained) < rows - source.shape[0]:
        raise unsupported(
            f"it was trained with {rows} tokens where its base has {source.shape[0]}, "
            f"but it does not hold the new rows of {step.name}",
            SAVE_NEW_ROWS,
        )
    held = source.size if rows > source.shape[0] else None
    return step._replace(source=source._replace(shape=(rows, *source.shape[1:])), held=held)


def _sides(lora: Lora, skeleton: Skeleton, deltas: dict[str, Delta]) -> list[Side]:
    def key_of(name: str) -> str | None:
        return skeleton.key(skeleton.full_name(name))

    whole, frozen = ({key_of(name): one for name, one in saved.items()} for saved in (lora.whole, lora.frozen))
    changed = {key_of(name): delta for name, delta in deltas.items()}
    tokens = {
        # A tied head has the ids of the embedding, if the config does not name it.
        key_of(f"{module}.weight"): TokenRows(rows.name, lora.token_indices(module, *lora.tokens), rows.shape)
        for module, rows in lora.tokens.items()
    }
    keys = [skeleton.embedding or "", skeleton.head or ""]
    if None in tokens:
        raise mismatch("it holds trained tokens for a layer that the base does not have")
    if others := sorted(map(str, tokens.keys() - set(keys))):
        raise unsupported(f"it holds trained tokens for {others[0]}, which is neither the embedding nor the head")
    return [Side(whole.get(key), frozen.get(key), changed.get(key), tokens.get(key)) for key in keys]


def _are_alike(embedding: Stored, head: Stored, headers: list[Header]) -> bool:
    """transformers does not tie two stored tensors that differ, whatever the config says."""
    one, other = headers[embedding.file], headers[head.file]
    if not (one.digest and other.digest):
        return True
    return are_equal(one.file, embedding.step.source, other.file, head.step.source, _SAMPLE)


def _unties(embedding: Side, head: Side, ensured: bool) -> bool:
    """Both sides may be saved, and yet be the same. Their values are compared only when they are stored."""
    one, other = (
        (side.tokens and side.tokens.indices, side.delta and side.delta.scale, side.whole is None)
        for side in (embedding, head)
    )
    return one != other or (not ensured and any(side.is_copy or side.delta for side in (embedding, head)))
