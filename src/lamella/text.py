"""Amounts and names as people read them."""

from collections.abc import Iterable


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.{1 if seconds >= 0.01 else 3}f} ms"


def amount(number: float | None, unit: str) -> str:
    """Three digits and a decimal prefix, such as 25.6 MB. What is not known is a question mark."""
    if number is None:
        return "?"
    prefixes = ["", "k", "M", "G", "T", "P"]
    while number >= 999.5 and len(prefixes) > 1:
        number, prefixes = number / 1000, prefixes[1:]
    return f"{number:.3g} {prefixes[0]}{unit}"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def suggestion(name: object, names: Iterable[str], otherwise: str = "") -> str:
    """The end of a message about a name that is none of these."""
    import difflib

    close = " or ".join(map(repr, difflib.get_close_matches(str(name), set(names))))
    advice = f"did you mean {close}?" if close else otherwise
    return advice and f"; {advice}"


def plain(text: str) -> str:
    """Spell out control characters, which could command a terminal and are not valid in XML."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
