"""The five templates that turn a chat into a prompt, their placeholders, and the presets."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

Preset = Literal["auto", "plain", "chatml", "llama3", "gemma", "mistral"]
MAX_TEMPLATE_LENGTH = 8192
Template = Annotated[str, Field(max_length=MAX_TEMPLATE_LENGTH)]

PLACEHOLDERS = {
    "memory_template": ("memory", "bot_name", "user_name"),
    "prompt_template": ("prompt", "bot_name", "user_name"),
    "bot_template": ("message", "bot_name", "user_name"),
    "user_template": ("message", "bot_name", "user_name"),
    "response_template": ("bot_name", "user_name"),
}
# Each one multiplies the size of a chat before it is cut to fit.
_MAX_PLACEHOLDERS = 16
_BRACES = re.compile(r"(\{\{|\}\}|\{[^{}]*\}|[{}])")


class Part(NamedTuple):
    text: str
    is_placeholder: bool


def parse_template(template: str) -> Iterator[Part]:
    """Split a template into literal text and placeholder names. `{{` and `}}` are literal braces."""
    for piece in filter(None, _BRACES.split(template)):
        if piece in ("{{", "}}"):
            yield Part(piece[0], False)
        elif piece in ("{", "}"):
            raise ValueError(f"has a lone '{piece}'; write '{piece * 2}' for a literal brace")
        elif piece.startswith("{"):
            yield Part(piece[1:-1], True)
        else:
            yield Part(piece, False)


def escape_template(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


class Formatter(BaseModel):
    """The defaults are the `plain` preset."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    memory_template: Template = "{bot_name}'s Persona: {memory}\n####\n"
    prompt_template: Template = "{prompt}\n<START>\n"
    bot_template: Template = "{bot_name}: {message}\n"
    user_template: Template = "{user_name}: {message}\n"
    response_template: Template = "{bot_name}:"
    truncate_by_message: bool = False

    @field_validator(*PLACEHOLDERS)
    @classmethod
    def _takes_only_its_placeholders(cls, template: str, info: ValidationInfo) -> str:
        allowed = PLACEHOLDERS[str(info.field_name)]
        used = [part.text for part in parse_template(template) if part.is_placeholder]
        for name in used:
            if name not in allowed:
                choices = ", ".join(f"{{{choice}}}" for choice in allowed)
                raise ValueError(f"has the placeholder {{{name[:40]}}}, but takes only {choices}")
        if len(used) > _MAX_PLACEHOLDERS:
            raise ValueError(f"has more than {_MAX_PLACEHOLDERS} placeholders")
        return template


def _turns(system: str, user: str, bot: str, response: str) -> Formatter:
    return Formatter(
        memory_template=system.replace("{message}", "{memory}"),
        prompt_template=user.replace("{message}", "{prompt}"),
        user_template=user,
        bot_template=bot,
        response_template=response,
        truncate_by_message=True,
    )


PRESETS: dict[str, Formatter] = {
    "plain": Formatter(),
    "chatml": _turns(
        system="<|im_start|>system\n{message}<|im_end|>\n",
        user="<|im_start|>user\n{message}<|im_end|>\n",
        bot="<|im_start|>assistant\n{message}<|im_end|>\n",
        response="<|im_start|>assistant\n",
    ),
    "llama3": _turns(
        system="<|start_header_id|>system<|end_header_id|>\n\n{message}<|eot_id|>",
        user="<|start_header_id|>user<|end_header_id|>\n\n{message}<|eot_id|>",
        bot="<|start_header_id|>assistant<|end_header_id|>\n\n{message}<|eot_id|>",
        response="<|start_header_id|>assistant<|end_header_id|>\n\n",
    ),
    "gemma": _turns(
        system="<start_of_turn>user\n{message}<end_of_turn>\n",
        user="<start_of_turn>user\n{message}<end_of_turn>\n",
        bot="<start_of_turn>model\n{message}<end_of_turn>\n",
        response="<start_of_turn>model\n",
    ),
    "mistral": _turns(
        system="[INST] {message}[/INST]", user="[INST] {message}[/INST]", bot=" {message}</s>", response=""
    ),
}
