"""Escaping and quoting of user-supplied strings for display."""


def escape_text(text: str) -> str:
    """Escape non-printable characters, so that `text` cannot inject terminal control codes."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def quote_value(value: object) -> str:
    """Format `value`, with quotes around a string to distinguish it from a number.

    Unlike `repr`, this does not escape backslashes.
    """
    return f"'{escape_text(value)}'" if isinstance(value, str) else str(value)


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Return text such as "1 row" or "1,200 rows". `plural` defaults to `singular` plus "s"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"
