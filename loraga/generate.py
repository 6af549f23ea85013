"""Answer a prompt with an adapter, to try it out."""

import argparse
import sys
from collections.abc import Sequence

import numpy as np

from loraga.compat import cpu
from loraga.compat.imports import import_frameworks
from loraga.compat.quiet import silence_dependencies
from loraga.data.chat import ChatTemplate, choose_template
from loraga.data.encoder import Encoder
from loraga.data.tokenizer import Tokenizer
from loraga.errors import InputError
from loraga.export.sources import add_source_arguments, open_source, tokenizer_folder
from loraga.export.update import Rounding, Update, merged_blocks
from loraga.job.exits import exit_status
from loraga.rollout.interface import EngineModel, Request, Sampling


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m loraga.generate", description=__doc__)
    add_source_arguments(parser)
    parser.add_argument("--prompt", required=True, help="it is put into the template that the adapter was trained with")
    parser.add_argument("--max_new_tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0.0, help="0, the default, is greedy")
    parser.add_argument("--seed", type=int, default=42)
    args = parser.parse_args(argv)
    if args.max_new_tokens < 1 or args.seed < 0 or not args.temperature >= 0:
        parser.error("--max_new_tokens must be above 0, and --temperature and --seed at least 0")
    return exit_status(lambda: _generate(args))


def _generate(args: argparse.Namespace) -> None:
    cpu.choose_mkl_kernels()
    cpu.share_cores(1)
    silence_dependencies()
    adapter, base = open_source(args)
    tokenizer = Tokenizer(tokenizer_folder(adapter, base))
    prompting = adapter.record.get("prompting") or {
        "chat_template": choose_template(None, "", tokenizer),
        "prompt_template": None,
    }
    template = (
        ChatTemplate(prompting["chat_template"], tokenizer.special_tokens) if prompting["chat_template"] else None
    )
    encoder = Encoder(tokenizer, template, prompting["prompt_template"], sys.maxsize, sys.maxsize)
    prompt = encoder.prompt([{"role": "user", "content": args.prompt}])
    if not prompt:
        raise InputError("--prompt is empty")

    import_frameworks(mute=True)
    import paddle

    from loraga.rollout.engine import LocalEngine

    engine, update = LocalEngine(EngineModel(base.architecture)), Update(adapter, base)

    def merged(name: str) -> paddle.Tensor:
        blocks = merged_blocks(base.read(name), update.pair(name), np.dtype("float32"), Rounding())
        return paddle.to_tensor(np.concatenate(list(blocks)))

    engine.refit((name, merged(name)) for name in engine.model.state_dict())
    sampling = Sampling(args.max_new_tokens, args.temperature, tokenizer.stop_ids(base.architecture.config))
    (completion,) = engine.sample([Request(tuple(prompt), args.seed)], sampling)
    print(tokenizer.decode(completion.tokens, sampling.stop_ids))


if __name__ == "__main__":
    sys.exit(main())
