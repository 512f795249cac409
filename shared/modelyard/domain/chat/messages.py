"""A conversation to be continued, and the answer to it."""

from pydantic import BaseModel, Field

MAX_MESSAGES = 10_000


class Message(BaseModel, frozen=True):
    sender: str = Field(max_length=256)
    message: str


class Chat(BaseModel, frozen=True, extra="forbid"):
    memory: str = ""
    prompt: str = ""
    chat_history: list[Message] = Field(default=[], max_length=MAX_MESSAGES)
    bot_name: str = Field(default="Bot", max_length=256)
    user_name: str = Field(default="User", max_length=256)

    @property
    def size(self) -> int:
        """In characters, with a guess for what a template adds to each message."""
        return len(self.memory) + len(self.prompt) + sum([len(one.message) + 20 for one in self.chat_history])

    @property
    def longest_text(self) -> int:
        return max(len(self.memory), len(self.prompt), *[len(one.message) for one in self.chat_history])

    @property
    def opening(self) -> str:
        """Text that stays the same as the conversation goes on, and so identifies it."""
        first = next((one.message for one in self.chat_history if self.is_users(one)), "")
        return f"{self.memory[:1000]}{self.prompt[:1000]}{first[:1000]}"

    def is_users(self, message: Message) -> bool:
        return message.sender.lower() == "user" or message.sender == self.user_name != self.bot_name


class ScoredText(BaseModel, frozen=True):
    text: str
    score: float


class Reply(BaseModel, frozen=True):
    model_input: str
    model_output: str
    model_name: str
    submission_id: str
    reward_model: str
    """The scorer that chose, or `logprob`."""
    degraded: str | None
    """Why the intended scorer was not used."""
    candidates: list[ScoredText]
    reasoning_content: str | None = None
    """What a reasoning model wrote before `model_output`."""
    dropped_input_tokens: int = 0
    """How many tokens of the chat did not fit in the prompt."""
    output_limit_lowered: bool = False
    """The reply was given fewer tokens than were asked for."""
