"""What a distillation knows, and checks, before any weights load."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from loraga.adapter.files import factors_digest
from loraga.adapter.token_rows import grown_vocab_size
from loraga.base.cache import converted
from loraga.base.checkpoint import Checkpoint
from loraga.config.distill import DistillConfig
from loraga.data.dataset import Dataset
from loraga.data.tokens.encoder import Encoder
from loraga.data.tokens.stored import Prompt
from loraga.errors import InputError, errors_at
from loraga.job.model_plan import identify
from loraga.job.teacher import TEACHER, Teacher
from loraga.rollout.vllm import VLLMEngine
from trainer.rl.plan import RolloutPlan, connect, short_digest

_CHECKED_PROMPTS = 64  # So many go through the teacher's template before the run starts.
_CHECKED_TOKENS = 128  # A server is asked to spell so many.


class DistillPlan(RolloutPlan):
    config: DistillConfig
    headline = "kl"

    def __init__(self, config: DistillConfig) -> None:
        self.teacher = Teacher.find(config)
        super().__init__(config)
        self.swapped_ends = _swapped_ends(self.encoder, self.teacher_encoder)
        first = [self.prompts[index] for index in range(min(_CHECKED_PROMPTS, len(self.prompts)))]
        pairs = [(prompt.tokens, self.teachers_prompt(self.train_data, prompt)) for prompt in first]
        self._extra_tokens = max(len(teachers) - len(students) for students, teachers in pairs)
        has_own_prompts = any(teachers != students for students, teachers in pairs)
        self._describe_prompts(has_own_prompts)

        # A server's weights can't be seen, so a run that changes between it and a loaded teacher compares the rest.
        shape = len(self.teacher.architecture.layers), self.teacher.architecture.hidden_size
        setup = repr([self.teacher_encoder.record(), self.swapped_ends, shape])
        self._identity = {"teacher_setup_digest": short_digest(setup)}
        if config.teacher_url:
            self._check_server()
        else:
            self._open_teachers_weights(has_own_prompts)
        self._check_stored_init(self.origin_of_rollouts() | self._identity)

    def _open_data(self) -> None:
        """The teacher's vocabulary and layout are checked before any row is tokenized or any weight is fetched."""
        super()._open_data()
        self.teacher_encoder = self.teacher.encoder(self.encoder)
        student = self.model.architecture
        self.teacher.check_size(student, grown_vocab_size(student, self.encoder.tokenizer))
        self.teacher_model = None if self.config.teacher_url else self.teacher.model_plan(self.model)

    def teachers_prompt(self, data: Dataset, prompt: Prompt) -> tuple[int, ...]:
        """The tokens with which the teacher is asked what `prompt`, one of `data`'s, asks the student."""
        place, example = data.example(prompt.row)
        with errors_at(f"{place}, in the teacher's template"):
            return tuple(self.teacher_encoder.split(example)[0])

    def _describe_prompts(self, has_own_prompts: bool) -> None:
        remedy = "To give it the student's, set teacher_chat_template to none."
        if has_own_prompts and self.config.prompt_template and not self.encoder.chat_template:
            self.notes.append(f"the teacher reads each prompt in its own template, without prompt_template. {remedy}")
        elif has_own_prompts:
            self.hints.append(f"the teacher reads each prompt in its own template. {remedy}")
        if self.swapped_ends:
            students, teachers = map(self.encoder.tokenizer.spelling, self.swapped_ends)
            self.hints.append(f"the student ends an answer with {students}, which the teacher scores as {teachers}.")

    # A teacher that this job loads

    def _open_teachers_weights(self, has_own_prompts: bool) -> None:
        assert self.teacher_model is not None
        folder, adapter = self.teacher.folder(weights=True), self.teacher.adapter
        with errors_at(TEACHER):
            self._teachers_files = Checkpoint(folder, algorithm=self.teacher.quantize_algo)
        self.teacher_model = replace(self.teacher_model, quantized=self._teachers_files.schemes)
        self.notes += self.teacher.architecture.notes
        spec = self._teachers_spec = identify(self._teachers_files, self.teacher_model.config)
        if adapter and adapter.spec.base_fingerprint and not adapter.spec.has_same_base(spec):
            raise InputError(
                f"{TEACHER} is an adapter of {self.teacher.name}, whose weights have changed since it was trained. "
                "Restore them, or name the adapter's merged export."
            )
        factors = adapter and factors_digest(adapter.tensors)
        self._identity["teacher_digest"] = short_digest(repr([spec.base_digest, str(spec.base_quantization), factors]))

        student = self.request.spec
        has_same_weights = student.has_same_base(spec) and student.base_quantization == spec.base_quantization
        if has_same_weights and not (adapter or self.config.init_adapter_path or has_own_prompts):
            self.notes.append(f"{TEACHER} is the very model that the student starts as, so there is nothing to learn.")

    @cached_property
    def teachers_weights(self) -> Checkpoint:
        """They are in the form that ranks load."""
        fingerprint = str(self._teachers_spec.base_fingerprint)
        return converted(self._teachers_files, fingerprint, hide_progress=self.config.disable_tqdm)

    def convert_model(self) -> Checkpoint:
        """The teacher is converted along with the student, before any ranks wait for it."""
        if self.teacher_model:
            _ = self.teachers_weights
        return super().convert_model()

    # A teacher on a server

    def connect_to_teacher(self) -> VLLMEngine:
        # The server also writes one token of its own, which is thrown away.
        needed = self.longest_rollout + self._extra_tokens + 1
        return connect("teacher_url", str(self.config.teacher_url), self.config.rollout_timeout, needed)

    def _check_server(self) -> None:
        """The teacher's files have the student's vocabulary, but the server may run another model than theirs."""
        client, tokenizer = self.connect_to_teacher(), self.encoder.tokenizer
        # Tokenizers differ in what they make of spaces, broken characters and special tokens, so only words are used.
        spread = np.linspace(0, len(tokenizer.vocabulary()) - 1, 8 * _CHECKED_TOKENS).astype(int).tolist()
        texts = {token: tokenizer.decode([token]).strip() for token in spread}
        words = [token for token, text in texts.items() if text.isascii() and text.isalnum()]
        words = words[:: len(words) // min(_CHECKED_TOKENS, client.longest or _CHECKED_TOKENS) + 1]
        if "".join(client.spell(words).split()) != "".join(texts[token] for token in words):
            raise InputError(
                f"the vLLM server at {client.url} runs {client.base_path}, which has another vocabulary than the "
                f"student. Start it with `vllm serve {self.teacher.name}`."
            )
        if max(client.score([words], at_once=1)[0]) > 0:
            raise InputError(f"the vLLM server at {client.url} gives logits. Start it without --logprobs-mode.")
        if client.base_path != self.teacher.name:
            self.hints.append(f"the server at {client.url} runs {client.base_path}, taken to be {self.teacher.name}.")

    def order(self) -> dict[str, Any]:
        return super().order() | {"algorithm": "distillation"} | self._identity


def _swapped_ends(student: Encoder, teacher: Encoder) -> tuple[int, ...]:
    """The student's end token and the teacher's, if they differ. The teacher reads each of them as the other."""
    students, teachers = (encoder.turn_end_ids or [encoder.tokenizer.eos_id] for encoder in (student, teacher))
    return () if set(students) & set(teachers) else (students[0], teachers[0])
