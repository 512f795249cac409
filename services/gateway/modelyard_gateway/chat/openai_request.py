"""A request for OpenAI's chat completions, and what it asks of a model. Pure."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BaseModel, Field, field_validator, model_validator

from modelyard.domain.chat.conversation import Conversation
from modelyard.domain.submissions.recipe import Recipe
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.inference.replies.options import Options
from modelyard_gateway.chat.openai_messages import ConversationFields
from modelyard_gateway.chat.openai_sampling import SamplingFields, TopCount
from modelyard_gateway.http.errors import not_supported

_THIS_MODEL = "this model"


class FunctionName(BaseModel):
    name: str


class NamedTool(BaseModel):
    type: Literal["function"]
    function: FunctionName


class CompletionRequest(SamplingFields, ConversationFields):
    """What would change the answer and cannot be honoured is refused by name."""

    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: TopCount | None = None
    reasoning_effort: Annotated[str, Field(pattern="^[a-z]{1,16}$")] | None = None

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _is_a_known_choice(cls, choice: object) -> object:
        kind = choice.get("type") if isinstance(choice, dict) else choice
        if kind not in (("function",) if isinstance(choice, dict) else ("auto", "none", "required")):
            hint = "Use auto, none, required or a function."
            raise not_supported(f"The tool_choice {kind!r}", hint, param="tool_choice")
        return choice

    @model_validator(mode="after")
    def _fields_agree(self) -> "CompletionRequest":
        names = [tool["function"]["name"] for tool in self.tools]
        if isinstance(self.tool_choice, NamedTool) and self.tool_choice.function.name not in names:
            raise ValueError(f"tool_choice names {self.tool_choice.function.name[:128]!r}, which is not in tools")
        if self.tool_choice == "required" and not names:
            raise ValueError("tool_choice is required, but there are no tools")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    @property
    def wanted_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def conversation_for(self, recipe: Recipe) -> Conversation:
        """Refuses what the model's prompt would leave out."""
        conversation, template = self.conversation(), recipe.template_in_use
        if self.tool_choice == "none":
            conversation = replace(conversation, tools=[])
        if conversation.uses_tools and "tools" not in recipe.supports:
            hint = "It needs `formatter: auto` and a chat template with tool calls in a known format."
            raise not_supported("tools", hint, by=_THIS_MODEL)
        if self.chat_template_kwargs and not template:
            raise not_supported("chat_template_kwargs", "It does not use a chat template.", by=_THIS_MODEL)
        if self.reasoning_effort:
            if not (template and "reasoning_effort" in template.source):
                raise not_supported("reasoning_effort", "Its chat template has no such variable.", by=_THIS_MODEL)
            kwargs = {"reasoning_effort": self.reasoning_effort} | conversation.template_kwargs
            conversation = replace(conversation, template_kwargs=kwargs)
        return conversation

    def params(self, own: GenerationParams) -> GenerationParams:
        """The submission's stopping words are for prose. The usual one, a line break, would cut calls and JSON."""
        is_prose = self.json_schema is None and (not self.tools or self.tool_choice == "none")
        return self.sampling(own, self.best_of or own.best_of, self.wanted_tokens, own.stopping_words * is_prose)

    def options(self) -> Options:
        named = [self.tool_choice.function.name] if isinstance(self.tool_choice, NamedTool) else []
        return Options(
            seed=self.seed,
            logit_bias=self.logit_bias,
            top_logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            json_schema=self.json_schema,
            must_call=[tool["function"]["name"] for tool in self.tools] if self.tool_choice == "required" else named,
            parallel_calls=self.parallel_tool_calls and not named,
        )
