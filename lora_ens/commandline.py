"""What every script shares: flags and YAML from settings, logging, and errors without a traceback."""

import logging
import sys
from collections.abc import Callable
from dataclasses import fields
from typing import get_type_hints

from jsonargparse import ArgumentParser

from lora_ens.errors import LoraEnsError


def run(main: Callable[..., None]) -> None:
    """Call `main` with one instance of each settings class that it takes, filled from the command line."""
    classes = [hint for name, hint in get_type_hints(main).items() if name != "return"]
    parser = ArgumentParser(description=main.__doc__)
    parser.add_argument("--config", action="config", help="A YAML file with any of these settings.")
    for cls in classes:
        parser.add_class_arguments(cls)
    given = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("lora_ens").setLevel(logging.INFO)
    try:
        main(*(cls(**{field.name: given[field.name] for field in fields(cls)}) for cls in classes))
    except LoraEnsError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
