"""A user's file, which is read several times and must be the same each time."""

import gzip
import io
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

from lora_ens.errors import LoraEnsError

logger = logging.getLogger(__name__)

# What Windows and spreadsheets save. Given every encoding there is, chardet misreads short files.
ENCODINGS = [
    *("utf-16", "utf-32", "cp874", "cp932", "cp949", "gb18030", "big5hkscs"),
    *(f"cp{page}" for page in range(1250, 1258)),
]
# A few symbols, such as a lone ½, show no language. chardet scores all its guesses below this then.
WESTERN, WESTERN_PRIOR = "cp1252", 0.06
SAMPLE_BYTES = 200_000


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class _Unchanged(io.RawIOBase):
    """Gives no byte of a file that has been written to since `stamp` was taken."""

    def __init__(self, file: io.FileIO, stamp: tuple[int, ...]) -> None:
        self.file, self.stamp = file, stamp

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self.file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        count = self.file.readinto(buffer)
        if _stamp(os.fstat(self.file.fileno())) != self.stamp:
            raise LoraEnsError(f"{self.file.name} changed while it was being read. Run the command again.")
        return count or 0


class Source:
    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path, self._given, self._stamp = path, encoding, _stamp(path.stat())

    @contextmanager
    def binary(self) -> Iterator[Any]:
        with io.FileIO(str(self.path)) as raw, io.BufferedReader(_Unchanged(raw, self._stamp), 2**16) as file:
            yield gzip.open(file) if self.path.suffix.lower() == ".gz" else file  # noqa: SIM115

    @contextmanager
    def text(self) -> Iterator[IO[str]]:
        with self.binary() as binary, io.TextIOWrapper(binary, self.encoding) as file:
            try:
                if file.read(1) != "\ufeff":
                    file.seek(0)
                yield file
            except UnicodeDecodeError as error:
                near = error.object[max(0, error.start - 20) : error.end + 20].decode(
                    self.encoding, "replace"
                )
                raise LoraEnsError(
                    f"{self.path} is not all {self.encoding} text: see {near!r}. "
                    "Correct that character, or name the file's encoding with --encoding."
                ) from error

    @cached_property
    def encoding(self) -> str:
        if self._given:
            return self._given
        sample = bytearray()  # of the lines that can show it
        with self.binary() as file:
            for line in iter(partial(file.readline, SAMPLE_BYTES), b""):
                if not line.isascii() and len(sample := sample + line) >= SAMPLE_BYTES:
                    break
        # UTF-8 with a stray byte is still UTF-8. Read as anything else, all its accents would be garbled.
        marks = [mark for mark in sample.decode(errors="replace") if not mark.isascii()]
        if 2 * marks.count("\ufffd") < max(1, len(marks)):
            return "utf-8"
        import chardet

        guesses = chardet.detect_all(
            sample, ignore_threshold=True, include_encodings=ENCODINGS, compat_names=False
        )
        best = max(
            guesses, key=lambda own: max(own["confidence"], WESTERN_PRIOR * (own["encoding"] == WESTERN))
        )
        if not (guess := best["encoding"] or "utf-8").startswith("utf"):
            logger.warning("Reading %s as %s. If that garbles it, pass --encoding.", self.path, guess)
        return guess
