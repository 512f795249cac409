"""The sample chat beside the form, as the model would read it."""

import re

from pydantic import ValidationError

from modelyard.broker.rpc.inspect import Preview
from modelyard.domain.chat.conversation import Conversation, Role
from modelyard.domain.chat.formatter import PRESETS, Formatter, parse_template
from modelyard_gateway.web.form.values import CUSTOM, FormError, Values, templates_in

_SAMPLE = (
    ("memory_template", "A cheerful guide to Lisbon."),
    ("prompt_template", "They meet at the station."),
    ("user_template", "Where should I start?"),
    ("bot_template", "Up at the castle."),
    ("user_template", "Is it far?"),
    ("response_template", ""),
)
_ROLES: dict[str, Role] = {"memory_template": "system", "user_template": "user", "bot_template": "assistant"}
SAMPLE_CHAT = Conversation([{"role": _ROLES[name], "content": text} for name, text in _SAMPLE if name in _ROLES])


def preview_of(values: Values, exact: Preview | None) -> dict[str, object]:
    """The variables of templates/preview.html."""
    if exact:
        cut = f" {exact.dropped_input_tokens} more did not fit." if exact.dropped_input_tokens else ""
        caption = f"The exact prompt, which has {len(exact.tokens)} tokens.{cut}"
        return {"preview": _pieces_of(exact.model_input), "caption": caption}
    try:
        is_custom = values["formatter"] == CUSTOM
        formatter = Formatter.model_validate(templates_in(values)) if is_custom else PRESETS.get(values["formatter"])
    except ValidationError as error:
        return {"preview": None, "caption": " ".join(FormError.of(error).problems.values())}
    source = "This shows the templates alone." if formatter else "The model's own chat template is used, if it has one."
    return {"preview": formatter and _sketch_of(formatter), "caption": f"{source} Inspect it for the exact prompt."}


def _pieces_of(prompt: str) -> list[tuple[str, bool]]:
    """The prompt of the sample chat in pieces, each with whether it is the chat's own text."""
    texts = [turn["content"] for turn in SAMPLE_CHAT.messages]
    return [(piece, piece in texts) for piece in re.split(f"({'|'.join(map(re.escape, texts))})", prompt) if piece]


def _sketch_of(formatter: Formatter) -> list[tuple[str, bool]]:
    """The same from the five templates alone, which is quick enough to follow someone's typing."""
    names = {"bot_name": "Bot", "user_name": "User"}
    return [
        (names.get(part.text, text) if part.is_placeholder else part.text, part.is_placeholder)
        for template, text in _SAMPLE
        for part in parse_template(getattr(formatter, template))
    ]
