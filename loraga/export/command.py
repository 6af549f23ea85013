"""Write an init, a checkpoint or an adapter in a form that other tools load."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from loraga import console
from loraga.base.hub import download_licence
from loraga.compat.imports import silence_dependencies
from loraga.errors import InputError
from loraga.export import formats, quantized
from loraga.export.sources import add_source_arguments, open_source
from loraga.launch.exits import exit_status
from loraga.storage import staged_folder
from loraga.tensor_file import FLOAT_DTYPES

_FORMATS = """formats:
  peft         a Hugging Face PEFT adapter for the original base
  paddlenlp    a PaddleNLP LoRA adapter for the original base
  merged       the whole model with the adapter merged in, in the base's own format
  offset-base  a PaddleNLP model and its rank-r adapter, for PaddleNLP's own trainers to continue"""
_WHOLE_MODELS = ("merged", "offset-base")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m loraga.export",
        description=__doc__,
        epilog=_FORMATS,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    add_source_arguments(parser)
    parser.add_argument("--format", required=True, choices=formats.WRITERS)
    parser.add_argument("--output", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--dtype",
        choices=FLOAT_DTYPES,
        help="by default float32, and for merged the narrowest that holds the base and 90%% of the update",
    )
    parser.add_argument(
        "--float_base",
        action="store_true",
        help="after training on a quantized base, merge into the original float weights",
    )
    args = parser.parse_args(argv)
    if args.float_base and args.format not in _WHOLE_MODELS:
        parser.error(f"--float_base goes with --format {' or '.join(_WHOLE_MODELS)}")
    return exit_status(lambda: _export(args))


def _export(args: argparse.Namespace) -> None:
    silence_dependencies()
    output = args.output.expanduser()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"--output: {output} already exists. Choose a new or empty folder.")
    adapter, base = open_source(args, float_base=args.float_base)
    if args.format in _WHOLE_MODELS:
        download_licence(str(adapter.spec.base_name), base.folder)
    with staged_folder(output.resolve()) as staging:
        formats.WRITERS[args.format](adapter, base, staging, FLOAT_DTYPES.get(args.dtype))
        if args.format in _WHOLE_MODELS:
            quantized.describe_merge(adapter.spec, base)
        else:
            quantized.describe_expected_base(adapter.spec, base, args.format, staging)
    console.say(f"Wrote the {args.format} export to {output}")
