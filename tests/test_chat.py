"""The conversation around the engine. tests/trainer/test_answers.py also chats with a trained adapter."""

import io
import sys

import pytest
from tokenizers import Tokenizer

from loraga import cli
from loraga.generate import Answerer
from tests.support import tiny

CONTEXT = 120


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("chat"), num_hidden_layers=1, max_position_embeddings=CONTEXT)
    return tiny.write_tokenizer(folder, chat_template=tiny.TEMPLATE)


class Reciter:
    """An engine that gives one answer, a byte in each token. At a "!", the user presses Ctrl-C."""

    def __init__(self, model, answer):
        self.tokenizer, self.answer = Tokenizer.from_file(str(model / "tokenizer.json")), answer
        self.prompts, self.screens = [], []

    def sample(self, requests, sampling, on_token):
        self.prompts.append(self.tokenizer.decode(requests[0].prompt, skip_special_tokens=False))
        assert len(requests[0].prompt) + sampling.max_new_tokens <= CONTEXT
        for token in self.tokenizer.encode(f"{self.answer}</s>").ids[: sampling.max_new_tokens]:
            if token == self.tokenizer.token_to_id("!"):
                raise KeyboardInterrupt
            on_token(token)
            self.screens.append(sys.stdout.getvalue())


@pytest.fixture
def chat(model, monkeypatch):
    def converse(typed, answer, *options, terminal=False):
        engine, keyboard = Reciter(model, answer), io.StringIO(typed)
        keyboard.isatty = lambda: terminal
        monkeypatch.setattr(Answerer, "load_engine", lambda self: engine)
        monkeypatch.setattr(sys, "stdin", keyboard)
        return cli.main(["chat", "--model", str(model), *map(str, options)]), engine

    return converse


def test_the_history_and_the_system_prompt(chat, capsys):
    status, engine = chat("a\nb\n/reset\nc\n/exit\nd\n", "ok", "--system", "S", "--max_new_tokens", 9)
    assert status == 0 and capsys.readouterr() == ("ok\n" * 3, "")
    assert engine.prompts == [
        "[system]S</s>[user]a</s>[assistant]",
        "[system]S</s>[user]a</s>[assistant]ok</s>[user]b</s>[assistant]",
        "[system]S</s>[user]c</s>[assistant]",
    ]


def test_each_character_shows_with_its_last_byte(chat, capsys):
    _, engine = chat("a\n", "é中b")
    assert engine.screens == ["", "é", "é", "é", "é中", "é中b", "é中b"]
    capsys.readouterr()
    chat("a\n", "é中b", "--max_new_tokens", 4)
    assert capsys.readouterr() == ("é\ufffd\n", "warning: the answer was cut off by --max_new_tokens, after 4 tokens\n")


def test_the_oldest_turns_make_room_and_the_system_prompt_stays(chat, capsys):
    _, engine = chat("".join(f"{letter * 10}\n" for letter in "abcd"), "ok", "--system", "S", "--max_new_tokens", 30)
    assert engine.prompts[-1] == f"[system]S</s>[user]{'c' * 10}</s>[assistant]ok</s>[user]{'d' * 10}</s>[assistant]"
    assert capsys.readouterr().err.count("the 2 oldest messages are forgotten") == 2
    assert chat("a" * 100, "long enough")[0] == 0 and "cut off by the model's context" in capsys.readouterr().err


@pytest.mark.parametrize(("terminal", "statuses"), [(True, (0, 0)), (False, (2, 130))])
def test_only_at_a_terminal_it_goes_on_after_a_long_message_or_ctrl_c(chat, capsys, terminal, statuses):
    refused, first = chat(f"a\n{'x' * CONTEXT}\nb\n", "ok", terminal=terminal)
    assert "Shorten it" in capsys.readouterr().err
    stopped, second = chat("a\nb\n", "ok! and more", terminal=terminal)
    assert (refused, stopped) == statuses and "more" not in capsys.readouterr().out
    later_prompts = ["[user]a</s>[assistant]ok</s>[user]b</s>[assistant]"] if terminal else []
    assert first.prompts[1:] == second.prompts[1:] == later_prompts


def test_a_system_prompt_that_the_template_drops_is_named_once(chat, tmp_path, capsys):
    (tmp_path / "t.jinja").write_text(tiny.TEMPLATE.replace("in messages", "in messages if m.role != 'system'"))
    chat("a\nb\n", "ok", "--system", "Be brief.", "--chat_template", tmp_path / "t.jinja")
    assert capsys.readouterr().err.count("in the chat template") == 1


def test_a_model_without_a_template_says_so_and_answers_as_generate_does(llama, capsys, monkeypatch):
    options = ["--model", str(llama), "--max_new_tokens", "20"]
    assert cli.main(["generate", *options, "--prompt", "a\ufffd"]) == 0
    expected = capsys.readouterr().out
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"a\xff\n"), encoding="utf-8"))
    assert cli.main(["chat", *options]) == 0
    printed = capsys.readouterr()
    assert printed.out == expected and "no chat template" in printed.err and "--chat_template" in printed.err
