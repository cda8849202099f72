"""Finds documents, each as UTF-8 bytes with Unix line ends."""

import codecs
import re
import sysconfig
from pathlib import Path

# UTF-32 comes first, as its little-endian mark begins with UTF-16's.
_ENCODING_BY_MARK = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}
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
    # Other encodings cannot be told apart, and a wrong guess would train on garbage in silence.
    not_text = TextError(
        f"{path} is not text in UTF-8, or in UTF-16 or UTF-32 with a byte order mark. "
        "Convert it, or move it out of the folder."
    )
    try:
        raw = path.read_bytes()
        marked = (name for marks, name in _ENCODING_BY_MARK.items() if raw.startswith(marks))
        text = raw.decode(next(marked, "utf-8-sig"))
    except OSError as error:
        raise TextError(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise not_text from None
    if "\0" in text:
        raise not_text
    return text.replace("\r\n", "\n").replace("\r", "\n").encode()
