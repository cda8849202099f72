"""Finds documents, each as UTF-8 bytes with Unix line ends."""

import math
import re
import sysconfig
from pathlib import Path

import charset_normalizer

# Others cannot be told apart, and a wrong guess would train on garbage in silence. The library
# takes the last two only with a byte order mark.
_ENCODINGS = ["utf_8", "utf_16", "utf_32"]
_BEFORE_DEFINITION = re.compile(rb"(?<=\n\n)(?=def |class |@)")


class TextError(ValueError):
    """Text that cannot be trained on."""


def python_documents() -> list[bytes]:
    """The source of Python's standard library, a top-level function or class to a document."""
    folder = Path(sysconfig.get_path("stdlib"))
    modules = [_read(path) for path in sorted(folder.glob("*.py"))]
    return _usable([part for text in modules for part in _BEFORE_DEFINITION.split(text)], folder)


def folder_documents(folder: Path) -> list[bytes]:
    """One document for each file under `folder`, hidden and blank files aside."""
    if not folder.is_dir():
        raise TextError(f"{folder} is not a folder.")
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
    shown = (p for p in paths if not any(part[0] == "." for part in p.relative_to(folder).parts))
    return _usable([_read(path) for path in shown], folder)


def _usable(documents: list[bytes], folder: Path) -> list[bytes]:
    documents = [document for document in documents if document.strip()]
    if not any(len(document) > 1 for document in documents):
        raise TextError(f"{folder} holds no text to predict.")
    return documents


def _read(path: Path) -> bytes:
    try:
        # With no threshold, text that decodes is never refused for looking odd.
        text = charset_normalizer.from_path(
            path, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
        ).best()
    except OSError as error:
        raise TextError(f"{path}: {error.strerror}.") from None
    if text is None or "\0" in str(text):  # UTF-16 without a mark can be valid UTF-8.
        raise TextError(
            f"{path} is not text in UTF-8, or in UTF-16 or UTF-32 with a byte order mark. "
            "Convert it, or move it out of the folder."
        )
    return str(text).replace("\r\n", "\n").replace("\r", "\n").encode()
