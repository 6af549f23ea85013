"""Answer a prompt or a whole data file, with an adapter or with a model alone."""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from loraga import console
from loraga.adapter.files import Adapter
from loraga.base.checkpoint import Checkpoint
from loraga.base.hub import locate
from loraga.compat import cpu
from loraga.compat.imports import import_frameworks, silence_dependencies
from loraga.config.schema import QuantizeAlgo, text_encoding
from loraga.data.dataset import Dataset
from loraga.data.examples.columns import Fields
from loraga.data.examples.loading import Reading
from loraga.data.examples.messages import Conversation
from loraga.data.files.sources import find_files, missing_shards
from loraga.data.tokens.chat import ChatTemplate, choose_template
from loraga.data.tokens.encoder import MAX_TOKENS, Encoder
from loraga.data.tokens.tokenizer import Tokenizer
from loraga.errors import InputError
from loraga.export.sources import add_source_arguments, open_source, tokenizer_folder
from loraga.export.update import Update
from loraga.launch.exits import exit_status
from loraga.rollout.answers import Tally, answer_all, write_answers
from loraga.rollout.interface import EngineModel, Request, Sampling

if TYPE_CHECKING:
    from loraga.rollout.engine import LocalEngine


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if min(args.max_new_tokens, args.batch_size) < 1 or min(args.seed, args.top_k) < 0:
        parser.error("--max_new_tokens and --batch_size must be above 0, and --seed and --top_k at least 0")
    if not 0 <= args.temperature < math.inf or not 0 < args.top_p <= 1:
        parser.error("--temperature must be at least 0, and --top_p above 0 and at most 1")
    if not args.temperature and (args.top_k > 1 or args.top_p < 1):
        parser.error("--top_k and --top_p need a --temperature above 0")
    if bool(args.input) != bool(args.output):
        parser.error("--input and --output go together")
    if args.model and (args.base or args.init):
        parser.error("--base and --init go with --adapter, not with --model")
    if args.weight_quantize_algo and not args.model:
        parser.error("--weight_quantize_algo goes with --model. An adapter's base is quantized as it was in training.")
    if args.prompt_template is not None and "{src}" not in args.prompt_template:
        parser.error("--prompt_template must contain {src}")
    return exit_status(lambda: _generate(args))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m loraga.generate", description=__doc__)
    weights = parser.add_mutually_exclusive_group(required=True)
    weights.add_argument("--model", metavar="NAME", help="a model without an adapter: a base, or a merged export")
    add_source_arguments(parser, weights)
    parser.add_argument("--weight_quantize_algo", choices=get_args(QuantizeAlgo), help="quantize --model on loading")
    asked = parser.add_mutually_exclusive_group(required=True)
    asked.add_argument("--prompt", help="one prompt, whose answer is printed")
    asked.add_argument("--input", nargs="+", metavar="FILE", help="rows in any format that training takes")
    parser.add_argument("--output", type=Path, metavar="FILE", help="gets a line of JSON for each row of --input")
    parser.add_argument("--overwrite", action="store_true", help="replace --output if it exists")
    parser.add_argument("--max_new_tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0.0, help="0, the default, is greedy")
    parser.add_argument("--top_k", type=int, default=0, help="draw from only this many of the likeliest tokens")
    parser.add_argument("--top_p", type=float, default=1.0, help="draw from the likeliest tokens up to this share")
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--batch_size", type=int, default=32, help="rows that are answered together")
    as_trained = parser.add_argument_group("as the config keys; by default what the adapter was trained with")
    for key in ("chat_template", "prompt_template", "src_field", "tgt_field"):
        as_trained.add_argument(f"--{key}")
    parser.add_argument("--dataset_encoding", type=_encoding, help="the encoding of --input, if it isn't Unicode")
    return parser


def _encoding(name: str) -> str:
    try:
        return text_encoding(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _generate(args: argparse.Namespace) -> None:
    cpu.choose_mkl_kernels()
    cpu.share_cores(1)
    cpu.reuse_freed_memory()
    silence_dependencies()
    output = args.output and args.output.expanduser()
    if output and output.exists() and (output.is_dir() or not args.overwrite):
        raise InputError(f"--output: {output} already exists. Choose a new file, or add --overwrite.")
    if args.model:
        adapter, base = None, Checkpoint(locate(args.model, key="--model"), algorithm=args.weight_quantize_algo)
    else:
        adapter, base = open_source(args)
    prompting = adapter.record.get("prompting", {}) if adapter else {}
    encoder = _encoder(args, prompting, Tokenizer(tokenizer_folder(adapter, base) if adapter else base.folder))
    stop_ids = encoder.stop_ids(base.architecture.config)
    sampling = Sampling(args.max_new_tokens, args.temperature, stop_ids, args.batch_size, args.top_k, args.top_p)
    if output:
        _answer_file(args, output, prompting, encoder, sampling, adapter, base)
        return
    if not args.prompt.strip():
        raise InputError("--prompt is empty")
    prompt = encoder.prompt(Conversation([{"role": "user", "content": args.prompt}]))
    (completion,) = _engine(adapter, base).sample([Request(tuple(prompt), args.seed)], sampling)
    print(encoder.tokenizer.decode_answer(completion.tokens, stop_ids))


def _encoder(args: argparse.Namespace, prompting: dict[str, Any], tokenizer: Tokenizer) -> Encoder:
    if args.chat_template or "chat_template" not in prompting:
        source = choose_template(args.chat_template, args.model or "", tokenizer.folder)
    else:
        source = prompting["chat_template"]
    if source and args.prompt_template:
        raise InputError("--prompt_template can't be used beside a chat template. Add --chat_template none.")
    template = ChatTemplate(source, tokenizer.special_tokens) if source else None
    prompt_template = args.prompt_template or prompting.get("prompt_template")
    return Encoder(tokenizer, template, prompt_template, None, MAX_TOKENS, prompting.get("split_special_tokens"))


def _answer_file(
    args: argparse.Namespace,
    output: Path,
    prompting: dict[str, Any],
    encoder: Encoder,
    sampling: Sampling,
    adapter: Adapter | None,
    base: Checkpoint,
) -> None:
    fields = Fields(args.src_field, args.tgt_field, needs_answer=False)
    if not args.src_field and not args.tgt_field:
        fields = Fields(prompting.get("src_field"), prompting.get("tgt_field"), needs_answer=False, if_present=True)
    paths, model = find_files(args.input, "--input"), base.architecture
    if output.exists() and any(path.samefile(output) for path in paths):
        raise InputError(f"--output: {output} is the input. Choose another file.")
    reading = Reading(args.dataset_encoding, keeps_blank_rows=True)
    data = Dataset(paths, fields, encoder, model.vocab_size, reading=reading, context_length=model.context_length)
    prompts, notes = data.prompts(MAX_TOKENS, keep_all=True)
    console.warn(*notes, *filter(None, [missing_shards(paths)]))
    console.hint(*data.column_hints)
    tally = Tally()
    answers = answer_all(prompts, _engine(adapter, base).sample, sampling, encoder.tokenizer, args.seed)
    write_answers(output, tally.counting(answers))
    console.warn(*tally.warnings(args.max_new_tokens))
    console.say(f"Wrote {tally.rows} predictions to {output}")
    if tally.scored:
        console.say(f"exact match {tally.right / tally.scored:.4f} ({tally.right} of {tally.scored})")
    if tally.calls:
        console.say(f"call match {tally.right_calls / tally.calls:.4f} ({tally.right_calls} of {tally.calls})")


def _engine(adapter: Adapter | None, base: Checkpoint) -> "LocalEngine":
    """It computes in the model's stored dtype, except on CPU, where Paddle has no 16-bit products."""
    import_frameworks(mute=True)
    import paddle

    from loraga.rollout.engine import LocalEngine

    stored = base.stored[base.places[base.architecture.embedding].name].dtype.name
    engine = LocalEngine(EngineModel(base, "float32" if paddle.get_device() == "cpu" else stored))
    if adapter:
        pairs = zip(base.table, map(Update(adapter, base).pair, base.table), strict=True)
        engine.refit({name.removesuffix(".weight"): pair for name, pair in pairs if pair})
    return engine


if __name__ == "__main__":
    sys.exit(main())
