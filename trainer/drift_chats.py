"""The requests with which `eval_drift` watches what a chat model does within its template."""

from loraga.adapter.token_rows import grown_vocab_size
from loraga.data.examples.messages import Conversation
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
    if not _start_knows_template(plan):
        return [], []
    try:
        prompts = [plan.encoder.prompt(Conversation([{"role": "user", "content": text}])) for text in REQUESTS]
    except InputError as error:  # The template may need something that only the data's rows have.
        return [], [f"eval_drift covers no chats, as a plain request can't be written: {error}"]
    if max(map(max, prompts)) >= grown_vocab_size(plan.model.architecture, plan.encoder.tokenizer):
        return [], ["eval_drift covers no chats, as the model lacks some of their tokens."]
    return prompts, []


def _start_knows_template(plan: Plan) -> bool:
    """The run's chat template is the model's own, or that of the adapter which it goes on from."""
    config, template = plan.config, plan.encoder.chat_template
    if template is None:
        return False
    trained = plan.start.adapter.prompting if plan.start else None
    if trained and trained.chat_template == template.source:
        return True
    return {config.chat_template, config.tokenizer_name_or_path} <= {None, config.model_name_or_path}
