"""Small helpers for text that people read."""


def printable(text: str, width: int | None = None) -> str:
    """The text with control characters spelt out, shortened in the middle to a width."""
    text = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    if width is None or len(text) <= width:
        return text
    return f"{text[: (width - 2) // 2]}..{text[-((width - 1) // 2) :]}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
