"""Results kept line by line as they come, so that a killed `predict` goes on where it stopped."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from lora_ens.errors import LoraEnsError, first_line


class Journal:
    """Its first line is `run`, which identifies the model, settings and rows. Another run's is replaced."""

    def __init__(self, out: Path, run: str) -> None:
        self.path, self.heading = out.with_name(f"{out.name}.progress"), f"lora-ens {run}\n".encode()

    def resume(self) -> int:
        """The number of results that it holds. A last line that was not finished is dropped."""
        count = 0
        with self.path.open("a+b") as file:
            file.seek(0)
            first = file.readline()
            if not b"lora-ens ".startswith(first[:9]):
                raise LoraEnsError(f"{self.path} is in the way of this run's progress. Move it.")
            end = file.tell() if first == self.heading else 0
            for line in file if end else ():
                if not line.endswith(b"}\n") or b"\0" in line:
                    break
                count, end = count + 1, end + len(line)
            file.truncate(end)
            file.write(b"" if end else self.heading)
        return count

    def add(self, results: Sequence[dict[str, Any]]) -> None:
        try:
            with self.path.open("a") as file:
                file.writelines(json.dumps(result) + "\n" for result in results)
        except OSError as error:
            raise LoraEnsError(
                f"Cannot write {self.path}: {first_line(error)}. The same command resumes."
            ) from error

    def results(self) -> Iterator[dict[str, Any]]:
        with self.path.open("rb") as file:
            yield from map(json.loads, islice(file, 1, None))
