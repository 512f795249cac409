"""A conversation to be continued, and the answer to it."""

from pydantic import BaseModel, Field


class Message(BaseModel, frozen=True):
    sender: str = Field(max_length=256)
    message: str


class Chat(BaseModel, frozen=True, extra="forbid"):
    memory: str = ""
    prompt: str = ""
    chat_history: list[Message] = Field(default=[], max_length=10_000)
    bot_name: str = Field(default="Bot", max_length=256)
    user_name: str = Field(default="User", max_length=256)

    def is_users(self, message: Message) -> bool:
        return message.sender.lower() == "user" or message.sender == self.user_name != self.bot_name


class Reply(BaseModel, frozen=True):
    model_input: str
    model_output: str
    model_name: str
