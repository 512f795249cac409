"""All that decides how a model is prompted and sampled. None of it is stored with the weights or known to an engine."""

import hashlib
import json
from typing import Literal, NamedTuple

from modelyard.domain.chat.formatter import Formatter
from modelyard.domain.chat.template import ChatTemplate, PromptFormat
from modelyard.domain.submissions.submission import GenerationParams

ModelKind = Literal["chat", "scorer"]
Feature = Literal["reasoning", "tools", "response_format", "logprobs", "logit_bias", "completions"]


class Recipe(NamedTuple):
    kind: ModelKind
    prompt_format: PromptFormat
    formatter: Formatter
    preamble: str | None
    chat_template: ChatTemplate | None
    generation_params: GenerationParams

    @property
    def template_in_use(self) -> ChatTemplate | None:
        return self.chat_template if self.prompt_format == "chat_template" else None

    @property
    def template_digest(self) -> str | None:
        """Of the text that the model adds to a prompt and that the formatter does not show."""
        template = self.template_in_use
        texts = [template.source, template.tool_source] if template else self.preamble
        return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:16] if texts else None

    @property
    def end_tokens(self) -> list[int]:
        """They end a reply whatever the prompt's format is. The engine may not know them."""
        return self.chat_template.end_tokens if self.chat_template else []

    @property
    def supports(self) -> list[Feature]:
        if self.kind == "scorer":
            return []
        features: list[Feature] = ["response_format", "logprobs", "logit_bias", "completions"]
        if self.template_in_use and self.template_in_use.tool_format:
            features.insert(0, "tools")
        if self.chat_template and self.chat_template.reasoning_format:
            features.insert(0, "reasoning")
        return features
