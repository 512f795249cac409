"""A conversation as chat templates take it: messages with roles, and the tools that the model may call."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from modelyard.domain.chat.messages import Chat, Message

Role = Literal["system", "developer", "user", "assistant", "tool"]
SYSTEM_ROLES = ("system", "developer")


class FunctionCall(TypedDict):
    name: str
    arguments: dict[str, Any]


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: FunctionCall


class Turn(TypedDict):
    role: Role
    content: str
    name: NotRequired[str]
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]
    tool_call_id: NotRequired[str]


@dataclass(frozen=True)
class Conversation:
    messages: list[Turn]
    tools: list[dict[str, Any]] = field(default_factory=list)
    """In OpenAI's shape."""
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, chat: "Chat | Conversation") -> "Conversation":
        """The memory becomes the system message, and the prompt a user's turn."""
        if isinstance(chat, Conversation):
            return chat
        head: list[Turn] = [{"role": "system", "content": chat.memory}, {"role": "user", "content": chat.prompt}]
        history: list[Turn] = [
            {"role": "user" if chat.is_users(one) else "assistant", "content": one.message} for one in chat.chat_history
        ]
        return cls([turn for turn in head if turn["content"]] + history)

    @property
    def opening(self) -> str:
        """Text that stays the same as the conversation goes on, and so identifies it."""
        first = next((turn["content"] for turn in self.messages if turn["role"] == "user"), "")
        return "".join([turn["content"][:1000] for turn in self.messages[:1]]) + first[:1000]

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any(turn["role"] == "tool" or "tool_calls" in turn for turn in self.messages)

    def for_scorer(self, *, takes_tools: bool) -> "Conversation":
        """Without reasoning and the chat model's template variables. Without tools, only what was said is left."""
        turns = [turn.copy() for turn in self.messages]
        for turn in turns:
            turn.pop("reasoning_content", None)
        if takes_tools:
            return Conversation(turns, self.tools)
        said = [turn for turn in turns if turn["role"] != "tool" and (turn["content"] or "tool_calls" not in turn)]
        return Conversation([{"role": turn["role"], "content": turn["content"]} for turn in said])

    def as_chat(self) -> Chat:
        """For a formatter, which has one place for system text and none for tools or reasoning."""
        memory = "\n\n".join(turn["content"] for turn in self.messages if turn["role"] in SYSTEM_ROLES)
        turns = (turn for turn in self.messages if turn["role"] in ("user", "assistant"))
        return Chat(memory=memory, chat_history=[Message(sender=one["role"], message=one["content"]) for one in turns])


def with_answer(chat: Chat | Conversation, answer: str) -> Chat | Conversation:
    if isinstance(chat, Conversation):
        return replace(chat, messages=[*chat.messages, {"role": "assistant", "content": answer}])
    # Not by the bot's name, which may be `user`.
    last = Message(sender="bot" if chat.user_name != "bot" else "assistant", message=answer)
    return chat.model_copy(update={"chat_history": [*chat.chat_history, last]})
