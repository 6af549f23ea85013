"""Tells a row's format from the names of its columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from loraga.errors import InputError, abbreviate

# For each format, in order of precedence: its columns by role, the required ones first, and their count.
_FORMATS: list[tuple[dict[str, str], int]] = [
    ({"input_ids": "input_ids", "labels": "labels", "attention_mask": "attention_mask"}, 2),
    ({"messages": "messages", "system": "system", "tools": "tools"}, 1),
    ({"messages": "conversations", "system": "system", "tools": "tools"}, 1),
    ({"src": "src", "tgt": "tgt", "system": "system", "context": "context"}, 2),
    ({"src": "instruction", "tgt": "output", "input": "input", "system": "system", "history": "history"}, 2),
    ({"src": "instruction", "tgt": "response", "input": "input", "passage": "context", "system": "system"}, 2),
    ({"src": "prompt", "tgt": "completion", "system": "system"}, 2),
    ({"src": "prompt", "tgt": "response", "system": "system"}, 2),
    ({"src": "prompt", "tgt": "answer", "system": "system"}, 2),
    ({"src": "problem", "tgt": "answer", "system": "system"}, 2),
    ({"src": "question", "tgt": "answer", "system": "system"}, 2),
    ({"src": "input", "tgt": "output", "system": "system"}, 2),
    ({"src": "text", "tgt": "category"}, 2),
    ({"src": "text", "tgt": "label"}, 2),
]


_PROMPT_PARTS = ("input", "context", "instruction", "history")


@lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    return "_".join(name.replace("\ufeff", "").casefold().split())


@dataclass(frozen=True)
class Fields:
    """The columns that the user named."""

    src: str | None = None
    tgt: str | None = None
    needs_answer: bool = True

    def roles(self, names: Sequence[str]) -> dict[str, str]:
        """The column for each role. Case and surrounding spaces make no difference."""
        roles = _roles(self, tuple(names))
        if not roles:
            wanted = [f"{key} {name!r}" for key, name in (("src_field", self.src), ("tgt_field", self.tgt)) if name]
            advice = f"Check {' and '.join(wanted)}." if wanted else "Set src_field and tgt_field."
            raise InputError(
                f"no prompt and answer among the columns {abbreviate([*map(repr, names)], 12) or '(none)'}. {advice}"
            )
        for name in roles.values():
            if len(twins := [other for other in names if _plain(other) == _plain(name)]) > 1:
                raise InputError(f"the columns {abbreviate([*map(repr, twins)])} mean the same. Keep one.")
        return roles

    def unread_prompt_parts(self, names: Sequence[str]) -> list[str]:
        """Columns that look like part of the prompt, but that the detected format has no place for."""
        used = _roles(self, tuple(names)).values()
        named = self.src and self.tgt
        return [name for name in names if _plain(name) in _PROMPT_PARTS and name not in used and not named]

    def unread_answers(self, names: Sequence[str]) -> list[str]:
        """In a row that has a prompt but no known answer, the columns that might hold one."""
        roles = _roles(self, tuple(names))
        return [name for name in names if name not in roles.values()] if "src" in roles and "tgt" not in roles else []

    def used_columns(self, names: list[str]) -> list[str]:
        used = list(_roles(self, tuple(names)).values())
        return used and list(dict.fromkeys(used + self.unread_prompt_parts(names) + self.unread_answers(names)))


@lru_cache(maxsize=64)
def _roles(fields: Fields, names: tuple[str, ...]) -> dict[str, str]:
    by_plain = {_plain(name): name for name in names}
    named = {role: name for role, name in (("src", fields.src), ("tgt", fields.tgt)) if name}
    unanswered: dict[str, str] = {}
    for columns, required in _FORMATS:
        if named:
            if "src" not in columns:
                continue
            # Another prompt column takes no part of this format's other columns.
            own = _plain(named.get("src", columns["src"])) == columns["src"]
            columns = (columns if own else {"src": "", "tgt": columns["tgt"]}) | named
        found = {role: by_plain[_plain(name)] for role, name in columns.items() if _plain(name) in by_plain}
        if list(found)[:required] == list(columns)[:required]:
            return {role: found[role] for role in named} if len(named) == 2 else found
        if "src" in found and not fields.needs_answer and not fields.tgt:
            unanswered = unanswered or found
    return unanswered
