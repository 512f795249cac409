"""Compares a checkpoint's tensors with the model that its config describes, by transformers' own loading rules."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from modelyard.errors import SubmissionError
from modelyard_uploader.findings import PLAIN_FLOATS, Step, Tensor
from modelyard_uploader.sources.selection import some

_PACKED = re.compile(r"(?<=\.)(qweight|weight_packed)$|_blocks$")
_SAME_SAVE = "Use the config.json that was saved with these weights."


class Place(NamedTuple):
    key: str
    """The model's name for a tensor."""
    converter: str | None
    """The pattern by which loading combines it with others, as it stacks experts."""


class Skeleton:
    """A model on the meta device, and where a checkpoint's tensors go in it."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.state: dict[str, torch.Tensor] = model.state_dict()
        self.parameters: dict[str, torch.Tensor] = dict(model.named_parameters(remove_duplicate=False))
        self.modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        self.tied: dict[str, str] = dict(model.all_tied_weights_keys or {})
        self.embedding = self._weight_of(model.get_input_embeddings())
        self.head = self._weight_of(model.get_output_embeddings())
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        self._places: dict[str, Place | None] = {}
        self._combined: dict[tuple[object, ...], tuple[int, ...]] = {}

    @property
    def has_tied_head(self) -> bool:
        return self.head is not None and self.tied.get(self.head) == self.embedding

    def place(self, name: str) -> Place | None:
        if name not in self._places:
            prefix = self.model.base_model_prefix
            key, converter = loading.rename_source_key(name, self._renamings, self._converters, prefix, self.state)
            if key not in self.state and name in self.state:
                key, converter = name, None
            self._places[name] = Place(key, converter) if key in self.state else None
        return self._places[name]

    def key(self, name: str) -> str | None:
        place = self.place(name)
        return place.key if place else None

    def full_name(self, name: str) -> str:
        """An adapter may have been trained on the text model of a multimodal one, in which names are shorter."""
        decoder = (self.embedding or "").rsplit(".", 2)[0]
        longer = (f"{decoder}.{name.removeprefix('model.')}", f"{decoder.rpartition('.')[0]}.{name}")
        return next((one for one in (name, *longer) if self.place(one)), name)

    def converter(self, name: str) -> Any:
        """The rule by which loading changes the tensor or combines it with others, if there is one."""
        pattern = place.converter if (place := self.place(name)) else None
        return next((rule for rule in self._converters if pattern in rule.source_patterns), None)

    def owner(self, key: str) -> Any:
        return self.modules.get(key.rpartition(".")[0])

    def loaded_shapes(self, key: str, tensors: list[Tensor]) -> dict[str, tuple[int, ...]]:
        """What loading makes of the tensors whose place is `key`."""
        places = {tensor.name: place for tensor in tensors if (place := self.place(tensor.name))}
        pattern = places[tensors[0].name].converter
        if pattern is None:
            return {key: tensors[0].shape}
        # Layers are alike, and a large mixture of experts has some 100,000 tensors.
        alike = (pattern, *sorted((places[tensor.name].converter, tensor.shape) for tensor in tensors))
        if alike in self._combined:
            return {key: self._combined[alike]}
        converter = copy.deepcopy(self.converter(tensors[0].name))
        for tensor in sorted(tensors, key=lambda tensor: loading.dot_natural_key(tensor.name)):
            converter.add_tensor(key, tensor.name, places[tensor.name].converter, _meta(tensor.shape))
        try:
            made = converter.convert(key, model=self.model, config=self.model.config)
        except (RuntimeError, ValueError, KeyError, IndexError):
            raise _mismatch(f"{some([tensor.name for tensor in tensors])} do not combine into {key}") from None
        shapes = {name: tuple((value[0] if isinstance(value, list) else value).shape) for name, value in made.items()}
        if list(shapes) == [key]:
            self._combined[alike] = shapes[key]
        return shapes

    def _weight_of(self, module: Any) -> str | None:
        return next((f"{name}.weight" for name, found in self.modules.items() if found is module), None)


def check(skeleton: Skeleton, tensors: Iterable[Tensor], *, quantized: bool) -> None:
    """Every parameter is there, in the shape that the config gives it."""
    groups: dict[str, list[Tensor]] = defaultdict(list)
    present: set[str] = set()
    for tensor in tensors:
        name = _PACKED.sub(lambda match: "weight" if match[1] else "", tensor.name) if quantized else tensor.name
        if (key := skeleton.key(name)) is None:
            continue
        if key in skeleton.parameters and tensor.dtype not in (*PLAIN_FLOATS, "F64"):
            if not quantized:
                message = f"{tensor.name} is {tensor.dtype}, but config.json has no quantization_config"
                raise _mismatch(message, "Submit the model as it was before quantizing, or restore that section.")
            # The shape of packed values depends on the quantization method.
            if name != tensor.name or tensor.dtype not in ("F8_E4M3", "I8"):
                present.add(key)
                continue
        groups[key].append(tensor)
    for key, group in groups.items():
        for made, shape in skeleton.loaded_shapes(key, group).items():
            present.add(made)
            if made in skeleton.parameters and shape != (wanted := tuple(skeleton.parameters[made].shape)):
                name = group[0].name if len(group) == 1 else f"{made}, made of {len(group)} tensors,"
                raise _mismatch(f"{name} has the shape {list(shape)}, but config.json makes it {list(wanted)}")
    present |= {source for target, source in skeleton.tied.items() if target in present}
    present |= {target for target, source in skeleton.tied.items() if source in present}
    optional = skeleton.model._keys_to_ignore_on_load_missing or ()
    if missing := [key for key in skeleton.parameters if key not in present and not _matches(optional, key)]:
        hint = "If the model shares its embeddings with its head, set tie_word_embeddings to true."
        message = f"The weights lack {some(missing)}, which config.json's model needs."
        raise SubmissionError("tensor_missing", message, hint if missing == [skeleton.head] else _SAME_SAVE)


def unexpected_tensors(skeleton: Skeleton, steps: Iterable[Step]) -> set[str]:
    """Tensors that are no part of the model, such as a trainer's value head. vLLM would refuse to load them."""
    tolerated = skeleton.model._keys_to_ignore_on_load_unexpected or ()
    # Layers for multi-token prediction follow the last one that the config counts.
    has_extra_layers = getattr(skeleton.model.config.get_text_config(), "num_nextn_predict_layers", 0)
    found = set()
    for name in (step.name for step in steps):
        if skeleton.place(name) or _matches(tolerated, name) or (has_extra_layers and ".layers." in name):
            continue
        # An extra layer or bias is an error: the model would run without it, but would be a different model.
        in_first_layer = skeleton.key(re.sub(r"\.\d+\.", ".0.", name, count=1))
        weight = skeleton.key(name.removesuffix("bias") + "weight") if name.endswith(".bias") else None
        if in_first_layer in skeleton.parameters or (weight and isinstance(skeleton.owner(weight), torch.nn.Linear)):
            raise _mismatch(f"The weights have {name}, but config.json's model has no place for it")
        found.add(name)
    return found


def _meta(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(shape, device="meta")


def _matches(patterns: Iterable[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def _mismatch(message: str, hint: str = _SAME_SAVE) -> SubmissionError:
    return SubmissionError("shape_mismatch", f"{message}.", hint)
