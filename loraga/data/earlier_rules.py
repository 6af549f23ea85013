"""The rules by which the first release tokenized rows.

No run trains on these tokens. A stored init or checkpoint has only a digest of its tokens, so these rules are needed
to tell whether the data of a run from that release is still the same.
"""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

from loraga.data.chat import JINJA_FILE, ChatTemplate, choose_template, read_template
from loraga.data.encoder import Encoder, Row
from loraga.data.examples import IGNORE, Example
from loraga.data.messages import Conversation, Message
from loraga.data.tokenizer import Tokenizer
from loraga.data.writers import Written
from loraga.errors import InputError

EARLIER_DATE = "2024-07-26"  # Every template that prints the date was given this one.
WHY_TOKENS_CHANGED = (
    "the data is the same, but its tokens have changed since an earlier release stored these results. Each prompt is "
    "now tokenized as Transformers does it, an answer ends at one end token, and reasoning and marks on turns are "
    "read. The run goes on with the new tokens."
)


class _EarlierTokenizer(Tokenizer):
    @cached_property
    def _stock(self) -> Any:
        """Without tokenizer.json, PaddleNLP's classes did the work."""
        if (self.folder / "tokenizer.json").is_file():
            return None
        from paddlenlp.transformers import AutoTokenizer, LlamaTokenizer

        try:
            if (path := self.folder / "tokenizer.model").is_file():
                names = ("bos_token", "eos_token", "unk_token", "pad_token", "add_bos_token")
                settings = self.settings | self.special_tokens
                return LlamaTokenizer(str(path), **{name: settings[name] for name in names if name in settings})
            return AutoTokenizer.from_pretrained(str(self.folder.resolve()))
        except Exception as error:  # It fails in many ways on a folder that it doesn't understand.
            raise InputError(f"could not load the tokenizer in {self.folder} ({error})") from error

    def encode(self, text: str, *, special_tokens: bool = False) -> list[int]:
        if self._stock is None:
            return super().encode(text, special_tokens=special_tokens)
        return self._stock.encode(text, add_special_tokens=special_tokens)["input_ids"]

    def special_id(self, name: str) -> int | None:
        return super().special_id(name) if self._stock is None else getattr(self._stock, f"{name}_id")


class EarlierEncoder(Encoder):
    @classmethod
    def like(cls, encoder: Encoder, template_setting: str | None, model_name: str) -> "EarlierEncoder":
        tokenizer = _EarlierTokenizer(encoder.tokenizer.folder)
        source = choose_template(template_setting, model_name, tokenizer.folder)
        folder = tokenizer.folder if template_setting in (None, model_name) else Path(str(template_setting))
        if source and (folder / "chat_template.json").is_file() and not (folder / JINJA_FILE).is_file():
            source = read_template(folder / "chat_template.json")  # It came before tokenizer_config.json.
        template = ChatTemplate(source, tokenizer.special_tokens, EARLIER_DATE) if source else None
        return cls(tokenizer, template, encoder.prompt_template, encoder.src_length, encoder.max_length)

    def _prompt_with_notes(self, conversation: Conversation) -> tuple[list[int], list[str]]:
        if self.chat_template:
            return self.tokenizer.encode(self._render(conversation.messages, open_answer=True)), []
        return self._without_template(conversation.messages).ids, []

    def _decoded(self, ids: list[int]) -> str:
        return self.tokenizer._backend.decode(ids, skip_special_tokens=True)

    def _reference(self, conversation: Conversation) -> str:
        return conversation.messages[-1]["content"]

    def encode(self, example: Example) -> tuple[list[Row], list[str]]:
        if "messages" not in example:
            written = Written(example.get("input_ids", []), example.get("labels", []))
        else:
            write, messages = self._with_template if self.chat_template else self._without_template, example["messages"]
            while len((written := write(messages)).ids) > self.max_length:
                answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
                if len(answers) < 2:
                    break
                messages = [m for index, m in enumerate(messages) if index > answers[0] or m["role"] == "system"]
            written = self._cut(written, limits_prompt=True)
        row = Row.from_aligned(written.ids, written.labels)
        return [row] if row.size else [], []

    def _render(self, messages: list[Message], *, open_answer: bool = False) -> str:
        assert self.chat_template is not None
        kept: list[Message] = [{key: m[key] for key in ("role", "content", "weight") if key in m} for m in messages]
        return self.chat_template.render(Conversation(kept), open_answer=open_answer)

    def _without_template(self, messages: list[Message]) -> Written:
        written, learned = Written(), Conversation(messages).learned
        for index, message in enumerate(messages):
            text = message["content"] + "\n\n" * (message["role"] == "system")
            if message["role"] == "user" and self.prompt_template:
                text = self.prompt_template.replace("{src}", text)
            ids = self.tokenizer.encode(text, special_tokens=index == 0)
            written.add(ids + [self.tokenizer.eos_id] * (message["role"] == "assistant"), learned=index in learned)
        return written

    def _with_template(self, messages: list[Message]) -> Written:
        ids = self.tokenizer.encode(self._render(messages))
        labels = [IGNORE] * len(ids)
        for index in Conversation(messages).learned:
            texts = self._render(messages[:index], open_answer=True), self._render(messages[: index + 1])
            start, end = (len(os.path.commonprefix([self.tokenizer.encode(text), ids])) for text in texts)
            labels[start:end] = ids[start:end]
        return Written(ids, labels)
