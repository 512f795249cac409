"""The chats of the stress check. They are model-written, and vary in length, script and shape."""

from itertools import cycle, islice

from modelyard.domain.chat.messages import Chat, Message


def chat_of(*turns: str, memory: str = "", prompt: str = "", bot: str = "Bot", user: str = "User") -> Chat:
    """The last turn is the user's."""
    senders = cycle(("user", "bot") if len(turns) % 2 else ("bot", "user"))
    history = [Message(sender=sender, message=turn) for sender, turn in zip(senders, turns, strict=False)]
    return Chat(memory=memory, prompt=prompt, chat_history=history, bot_name=bot, user_name=user)


_SHORT = (
    chat_of("Name one thing to pack for a day's hike."),
    chat_of(
        "The ferry is late again. Tea?",
        "Yes, please. Is it always this foggy?",
        memory="A lighthouse keeper who says little.",
        bot="Keeper",
    ),
    chat_of("¿Cómo se dice «gracias» en japonés? ありがとう? 🙂"),
    chat_of('Is {"a": [1, 2]} valid JSON?\nAnswer yes or no.', prompt="A help desk for programmers."),
    chat_of("What is 12 times 3?", "36.", "And half of that?", bot="Tutor", user="Student"),
)

_LONGER = (
    chat_of(
        "You're the third traveller tonight to ask about the north road.",
        "What happened to the other two?",
        "One turned back. The other paid for a week and hasn't come down from his room.",
        "*puts a coin on the counter* I'd like to speak with him.",
        memory="An innkeeper in a mountain village. She remembers every guest and trusts few of them.",
        prompt="Snow has closed the pass, and the common room is nearly empty.",
        bot="Innkeeper",
        user="Traveller",
    ),
    chat_of(
        "My bread comes out dense every time.",
        "How long does the dough rise, and how warm is the room?",
        "An hour, and it's about 17 °C in the kitchen.",
        "That is cool for an hour's rise. Does the dough double?",
        "Not really. Should I add yeast, or just wait longer?",
        memory="A patient baking teacher who asks before advising.",
    ),
    chat_of(
        "Why does this print the same number three times?\n\n"
        "```python\nprinters = [lambda: print(i) for i in range(3)]\nfor printer in printers:\n    printer()\n```",
        prompt="A code review.",
        bot="Reviewer",
    ),
    chat_of(
        "I didn't get the job.",
        "I'm sorry. You prepared for weeks. Do you want to talk it through?",
        "I keep replaying the last interview, and I can't tell where it went wrong.",
        memory="A steady friend who listens first.",
        bot="Friend",
    ),
    chat_of(
        "Mein Zug nach Wien fällt aus. Was kann ich tun?",
        "Haben Sie ein Ticket mit Zugbindung?",
        "Ja, und ich muss heute Abend dort sein.",
        prompt="Am Auskunftsschalter eines Bahnhofs.",
        bot="Auskunft",
    ),
    chat_of(
        "Hull pressure is steady. We reach the trench in ten minutes.",
        "Anything on sonar?",
        "One contact, large, and keeping its distance.",
        "Cut the lights and tell me what it does.",
        memory="The computer of a research submarine: exact, calm and a little curious.",
        bot="Computer",
        user="Pilot",
    ),
    chat_of("k"),
    chat_of(
        "Summarise in one line: the council met, the bridge repair was put off again, and the library opens Sundays."
    ),
)


def answered(chat: Chat) -> Chat:
    """As a scorer reads it."""
    answer = Message(sender="bot", message="Let me think about that for a moment.")
    return chat.model_copy(update={"chat_history": [*chat.chat_history, answer]})


def conversations(count: int, max_input_tokens: int) -> list[Chat]:
    """After the short ones, every third overflows the input limit, as a long-running chat does."""
    chats = list(_SHORT[:count])
    turns = [message for chat in (*_LONGER, *_SHORT) for message in chat.chat_history]
    for number, chat in enumerate(islice(cycle(_LONGER), max(0, count - len(_SHORT)))):
        # Each starts at another turn, so that no prefix cache answers for the engine. A turn has over four tokens.
        length = max_input_tokens // 4 if number % 3 == 2 else number // len(_LONGER)
        earlier = islice(cycle(turns), number, number + length)
        chats.append(chat.model_copy(update={"chat_history": [*earlier, *chat.chat_history]}))
    return chats
