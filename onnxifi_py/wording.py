"""Small helpers for text that people read."""

from collections.abc import Iterable, Mapping, Sequence

from rich.cells import cell_len


def printable(text: str, width: int | None = None) -> str:
    """The text with control characters spelt out, shortened to a width. Names differ at the end."""
    text = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    if width is None or len(text) <= width:
        return text
    return f"{text[: width // 5]}..{text[width // 5 + 2 - width :]}"


def count(number: int, noun: str) -> str:
    """A number with its noun, in the plural where that is due."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def table(header: Sequence[str], rows: Iterable[Sequence[object]], align: str) -> list[str]:
    """Lines of columns, each aligned by its "<" or ">" in `align`."""
    cells = [list(header), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(cell: str, width: int, side: str) -> str:
        space = " " * (width - cell_len(cell))
        return cell + space if side == "<" else space + cell

    return ["  " + "  ".join(map(padded, row, widths, align)).rstrip() for row in cells]


def percent(part: float, whole: float) -> str:
    """Never rounds to all or to nothing."""
    share = 100 * part / whole if whole else 0
    if share in (0, 100):
        return f"{share:.0f}%"
    return "<0.1%" if 0 < share < 0.05 else f"{min(share, 99.9):.1f}%"


def scaled(number: float, unit: str) -> str:
    """A number in three digits, with an SI prefix."""
    for prefix in ("", "k", "M", "G", "T"):
        if abs(number) < 999.5 or prefix == "T":
            break
        number /= 1000
    return f"{number:.3g} {prefix}{unit}"


def option_words(options: Mapping[str, str]) -> list[str]:
    """A backend's options in short. A number alone would mean nothing.

    >>> option_words({"device": "CPU", "fast": "True", "slow": "false", "arch": "68"})
    ['CPU', 'fast', 'arch=68']
    """
    return [
        key if value.lower() == "true" else f"{key}={value}" if value.isdigit() else value
        for key, value in options.items()
        if value.lower() != "false"
    ]
