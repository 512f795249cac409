"""Templates and stopping words on one line each, where a newline or a space at the end can be seen."""

import re

_ESCAPES = {chr(code): f"\\x{code:02x}" for code in range(32)} | {"\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t"}
_MEANINGS = {escape: character for character, escape in _ESCAPES.items()}
_ESCAPE = re.compile("|".join(map(re.escape, _MEANINGS)))
_QUOTED = re.compile(r'"(.+)"')
_WHOLE_LIST = re.compile(r"""\[ *(["'].*["'] *)?\]""")


def escaped(text: str) -> str:
    return text.translate(str.maketrans(_ESCAPES))


def unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda match: _MEANINGS[match[0]], text)


def lines_in(text: str) -> list[str]:
    return re.findall(r"[^\r\n]+", text)


def words_text(words: list[str]) -> str:
    """As `read_words` takes them."""
    return "\n".join(f'"{line}"' if _needs_quotes(line) else line for line in map(escaped, words))


def read_words(text: str) -> list[str]:
    """One word a line, as it stands. Double quotes around a whole line are no part of it. Raises ValueError."""
    words = []
    for line in lines_in(text):
        if _WHOLE_LIST.fullmatch(line.strip()):
            raise ValueError("has a whole list in one row; give each word a row of its own")
        words.append(unescaped(quoted[1] if (quoted := _QUOTED.fullmatch(line.strip())) else line))
    return words


def _needs_quotes(line: str) -> bool:
    return line != line.strip() or bool(_QUOTED.fullmatch(line) or _WHOLE_LIST.fullmatch(line))
