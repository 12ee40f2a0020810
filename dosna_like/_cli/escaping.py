"""Text from files and users, made safe for a terminal."""


def escaped(text: str) -> str:
    """With control characters, line breaks among them, as Python writes them in a string."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
