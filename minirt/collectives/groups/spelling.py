"""How XLA's text spells lists of numbers and quoted names."""

import re
from collections.abc import Iterable

_CONTROL_ESCAPES = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))
_UNESCAPED = _CONTROL_ESCAPES | {char: char for char in "\\'\"?"}
_ESCAPED = (
    {code: f"\\{code:03o}" for code in [*range(32), 127]}
    | {ord(char): f"\\{letter}" for letter, char in _CONTROL_ESCAPES.items()}
    | {ord(char): f"\\{char}" for char in "\\'"}
)
_ESCAPE = re.compile(
    rb"\\(?:(?P<octal>[0-7]{1,3})|[xX](?P<hex>[0-9a-fA-F]+)"
    rb"|(?P<unicode>u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})|(?P<letter>.))",
    re.DOTALL,
)


def commas(items: Iterable[object]) -> str:
    return ",".join(map(str, items))


def quote(name: str) -> str:
    """`name` in single quotes, with the C escapes that XLA's parser reads."""
    return f"'{name.translate(_ESCAPED)}'"


def unquote(literal: str) -> str:
    """The name in a quoted literal. Raises `ValueError` for a bad escape or bad UTF-8."""
    # Octal and hex escapes stand for bytes, several of which may make one character.
    return _ESCAPE.sub(_escaped_bytes, literal[1:-1].encode()).decode()


def _escaped_bytes(escape: re.Match[bytes]) -> bytes:
    if escape["octal"]:
        return bytes([int(escape["octal"], 8)])
    if escape["hex"]:
        return bytes([int(escape["hex"], 16)])
    if escape["unicode"]:
        return escape[0].decode("unicode_escape").encode()
    letter = escape["letter"].decode("latin-1")
    if letter not in _UNESCAPED:
        raise ValueError(f"unknown escape \\{letter}")
    return _UNESCAPED[letter].encode()
