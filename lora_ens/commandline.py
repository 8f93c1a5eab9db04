"""What commands and recipes share: flags and YAML from settings, logging, and errors without a traceback."""

import logging
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, NoReturn, get_args, get_type_hints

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
    for cls in classes:
        parser.add_class_arguments(cls, as_positional=bool(prog))
    hints = {name: hint for cls in classes for name, hint in get_type_hints(cls).items()}
    for action in parser._actions:
        if bool in (hint := hints.get(action.dest), *get_args(hint)):
            action.nargs = "?"
            action.const = True  # --json means --json true
    return parser


def run(main: Callable[..., None], prog: str | None = None, argv: Sequence[str] | None = None) -> None:
    """Call `main` with one instance of each settings class that it takes, filled from the command line."""
    classes = [hint for name, hint in get_type_hints(main).items() if name != "return"]
    given = _parser(main, classes, prog).parse_args(argv)
    logging.basicConfig(format="%(message)s")
    first_process = os.environ.get("RANK", "0") == "0"
    logging.getLogger("lora_ens").setLevel(logging.INFO if first_process else logging.ERROR)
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
