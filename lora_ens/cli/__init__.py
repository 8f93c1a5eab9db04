"""The `lora-ens` command. Only the chosen subcommand is imported."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

COMMANDS = {
    "train": "Train an ensemble on a table of prompts and answers.",
    "classify": "Train a text classifier on a table of texts and labels.",
    "ask": "Answer one prompt, and show how far to trust the answer.",
    "predict": "Add answers, or a boosting model's intervals, to every row of a table.",
    "eval": "Measure a model on labelled rows.",
    "calibrate": "Learn confidence, or when to pass a prompt to a person.",
    "select": "Pick the unlabelled rows most worth labelling.",
    "serve": "Answer over HTTP.",
    "boost": "Train a multi-modal regressor with intervals.",
}


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        "lora-ens",
        description="Fine-tune a language model, and learn which of its answers to trust.",
        epilog="For a command's flags: lora-ens COMMAND --help",
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    name = parser.parse_args(arguments[:1] or ["--help"]).command

    if name == "ask" and argv is None:  # the process is then ours alone
        from lora_ens.cli.startup import as_whole_process

        command = as_whole_process("lora_ens.cli.ask")
    else:
        command = import_module(f"lora_ens.cli.{name}").main
    from lora_ens.cli.arguments import run

    run(command, f"lora-ens {name}", arguments[1:])
