"""What commands and recipes share: flags and YAML from settings, logging, and errors without a traceback."""

import io
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any, NoReturn, get_args, get_type_hints

import yaml
from jsonargparse import ArgumentParser

from lora_ens.errors import LoraEnsError, first_line


class _Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        print(f"Error: {' '.join(message.split())[:300]}\nSee {self.prog} --help.", file=sys.stderr)
        sys.exit(2)


def _parser(main: Callable[..., None], classes: Sequence[Any], prog: str | None) -> ArgumentParser:
    """A field with no default is a positional argument of a command, and a required flag of a recipe."""
    parser = _Parser(prog=prog, description=main.__doc__)
    parser.add_argument("--config", action="config", help="A YAML file with any of these settings.")
    added: set[str] = set()  # a setting that two classes inherit has one flag
    for cls in classes:
        added.update(
            parser.add_class_arguments(
                cls, as_positional=bool(prog), skip=set(added & {*get_type_hints(cls)})
            )
        )
    return parser


def _spelt_out(argv: Sequence[str], classes: Sequence[Any]) -> Iterator[str]:
    """--json alone means --json true, and a list of text may be typed as yes,no,007."""
    types = {
        f"--{name}": (hint, *get_args(hint)) for cls in classes for name, hint in get_type_hints(cls).items()
    }
    words = list(argv)
    while words:
        flag, equals, value = (word := words.pop(0)).partition("=")
        own = types.get(flag, ())
        if bool in own and not equals and not (words and words[0].lower() in ("true", "false")):
            yield f"{flag}=true"
        elif list[str] in own and (equals or words):
            yield f"{flag}={_as_texts(value if equals else words.pop(0))}"
        else:
            yield word


def _as_texts(value: str) -> str:
    """YAML's usual loader would make booleans of yes and no, and a number of 0.50."""
    with suppress(yaml.YAMLError):
        if value not in ("auto", "null"):
            return json.dumps(yaml.load(value if value.startswith("[") else f"[{value}]", yaml.BaseLoader))
    return value


def run(main: Callable[..., None], prog: str | None = None, argv: Sequence[str] | None = None) -> None:
    """Call `main` with one instance of each settings class that it takes, filled from the command line."""
    classes = [hint for name, hint in get_type_hints(main).items() if name != "return"]
    given = _parser(main, classes, prog).parse_args(
        list(_spelt_out(sys.argv[1:] if argv is None else argv, classes))
    )
    logging.basicConfig(format="%(message)s")
    first_process = os.environ.get("RANK", "0") == "0"
    logging.getLogger("lora_ens").setLevel(logging.INFO if first_process else logging.ERROR)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        main(*(cls(**{field.name: given[field.name] for field in fields(cls)}) for cls in classes))
    except BrokenPipeError:  # the reader, such as head, has what it wanted
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except LoraEnsError as error:
        sys.exit(f"Error: {error}")
    except (OSError, MemoryError) as error:
        sys.exit(f"Error: {first_line(error)}")
    except KeyboardInterrupt:
        sys.exit(130)
