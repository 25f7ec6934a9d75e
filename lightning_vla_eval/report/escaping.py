"""Escapes names and instructions, so that no output format reads them as markup or as commands."""

import re
import unicodedata

_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    # After the \\ that ends a row, these two would be read as its arguments.
    "[": "{[}",
    "*": "{*}",
    "]": "{]}",
}
_REORDERING = ("LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI")


def printable(text: str) -> str:
    r"""The text on one line, with control characters spelled out, so that a terminal does not act on them.

    Example:
        >>> print(printable("red\x1b[31m\npuck"))
        red\x1b[31m puck
    """
    return "".join(ascii(letter)[1:-1] if _is_control(letter) else letter for letter in " ".join(text.split()))


def _is_control(letter: str) -> bool:
    return unicodedata.category(letter) in ("Cc", "Cs", "Cn") or unicodedata.bidirectional(letter) in _REORDERING


def escape_markdown(text: str) -> str:
    """Escape text for Markdown with HTML entities, which unlike backslashes mean the same in every dialect."""
    return re.sub(r"[\\`*\[\]<>&|~$!#]|(?<![^\W_])_|_(?![^\W_])", lambda found: f"&#{ord(found[0])};", printable(text))


def escape_latex(text: str) -> str:
    """Escape text for LaTeX, and keep ``--`` from becoming a dash."""
    return re.sub(r"-(?=-)", "-{}", printable(text).translate(str.maketrans(_LATEX)))


def escape_cell(text: str) -> str:
    """Escape text for CSV, so that a spreadsheet does not run it as a formula."""
    return re.sub(r"^(?=[=+\-@])", "'", printable(text))
