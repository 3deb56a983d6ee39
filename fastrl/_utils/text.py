"""Makes a user's text fit to show in a table or a figure."""


def printable(text: str) -> str:
    """Writes line breaks and other control characters as Python's escapes, such as `\\n`."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
