"""Prose and code to continue, from Python's own library, so that nothing is downloaded."""

import re
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

_CODE_CHARS = 2**21


def library_prose(for_calibration: bool = False) -> str:
    """Returns half of the language reference, so that none is both tuned and reported on."""
    parts = (part for topic in topics.values() for part in re.split(r"\n\s*\n", topic))
    paragraphs = (" ".join(part.split()) for part in parts)
    plain = (text for text in paragraphs if re.fullmatch(r"[A-Z][^|=>]{80,}[.:]", text))
    distinct = list(dict.fromkeys(plain))
    half = len(distinct) // 2
    return "\n\n".join(distinct[:half] if for_calibration else distinct[half:])


def library_code() -> str:
    """Returns the source of the standard library's modules, cut to a fixed length."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return "\n\n".join(path.read_text(errors="replace") for path in modules)[:_CODE_CHARS]
