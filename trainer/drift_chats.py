"""The requests with which `eval_drift` watches what a chat model does within its template."""

from loraga.adapter.token_rows import grown_vocab_size
from loraga.data.examples.messages import Conversation
from loraga.data.tokens.chat import choose_template
from loraga.errors import InputError
from loraga.job.plan import Plan

# These are model-written. Each asks for another kind of skill.
REQUESTS = (
    "Why is the sky blue?",
    "Write a haiku about rain.",
    "Reverse a string in JavaScript.",
    "How much is 15% of 80?",
    "Translate into German: good night.",
    "Give me a tip for sleeping better.",
)


def chat_prompts(plan: Plan) -> tuple[list[list[int]], list[str]]:
    """Each request's tokens up to its answer, and notes. There are none if the run teaches a new format."""
    try:
        if not _start_knows_template(plan):
            return [], []
        prompts = [plan.encoder.prompt(Conversation([{"role": "user", "content": text}])) for text in REQUESTS]
    except InputError as error:  # The template may need something that only the data's rows have.
        return [], [f"eval_drift covers no chats, as a plain request can't be written: {error}"]
    if max(map(max, prompts)) >= grown_vocab_size(plan.model.architecture, plan.encoder.tokenizer):
        return [], ["eval_drift covers no chats, as the model lacks some of their tokens."]
    return prompts, []


def _start_knows_template(plan: Plan) -> bool:
    """The run's chat template is that of the adapter which it goes on from, or the model's own."""
    template, start = plan.encoder.chat_template, plan.start
    if template is None:
        return False
    if start:  # Other trainers save their tokenizer beside the adapter.
        trained = start.adapter.prompting
        if template.source == (trained.chat_template if trained else choose_template(None, "", start.folder)):
            return True
    return template.source == choose_template(None, "", plan.base_folder)
