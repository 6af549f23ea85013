"""`python -m loraga.prepare --config FILE` downloads and converts a run's model, so that the job needn't."""

import sys
from collections.abc import Sequence

from loraga import console
from loraga.base.cache import converted
from loraga.base.checkpoint import Checkpoint
from loraga.base.fingerprint import checkpoint_fingerprint
from loraga.base.hub import locate
from loraga.config.loading import help_text, load_training_keys
from loraga.config.schema import RunConfig
from loraga.data.chat import choose_template
from loraga.job.exits import exit_status

_SUMMARY = "Download a run's model, tokenizer and chat template, and convert the model. It needs no device or data."


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or "--help" in words or "-h" in words:
        print(help_text("python -m loraga.prepare", _SUMMARY, RunConfig), file=sys.stdout if words else sys.stderr)
        return 0 if words else 2
    return exit_status(lambda: _prepare(words))


def _prepare(argv: list[str]) -> None:
    config = load_training_keys(argv, {})
    name = config.model_name_or_path
    source = Checkpoint(locate(name, revision=config.revision))
    tokenizer = source.folder
    if config.tokenizer_name_or_path not in (None, name):
        tokenizer = locate(str(config.tokenizer_name_or_path), weights=False, key="tokenizer_name_or_path")
    choose_template(config.chat_template, name, tokenizer)
    ready = converted(source, checkpoint_fingerprint(source), hide_progress=config.disable_tqdm)
    console.say(f"{name} is ready. Runs will load its weights from {ready.folder}.")


if __name__ == "__main__":
    sys.exit(main())
