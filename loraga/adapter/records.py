"""The content of an init's manifest.json and of an adapter's loraga.json. docs/formats.md describes each key."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, PositiveFloat, PositiveInt, ValidationError

from loraga.adapter.migrations import migrate
from loraga.config.method import Estimator, Method, Optim, Scale, lora_scaling
from loraga.errors import InputError, abbreviate, errors_at
from loraga.spec.quantization import Quantization
from loraga.storage import read_json

FORMAT_VERSION = 1
WITH_TOKEN_ROWS = 2  # Only an adapter with rows of tokens has this version, so that no earlier release misreads it.
# Messages name these keys in words.
LABELS = {
    "global_batch_size": "the global batch size",
    "zero_padding_length": "the length of zero_padding",
    "data_digest": "the digest of the tokenized training data",
    "algorithm": "the algorithm",
    "init_adapter_digest": "the digest of init_adapter_path",
    "critic_targets_digest": "the digest of critic_target_modules",
    "teacher_digest": "the digest of the teacher's weights",
    "teacher_setup_digest": "the digest of the teacher's shape and templates",
    "last_step": "the step count",
}

AnyRecord = TypeVar("AnyRecord", bound="Record")


@dataclass(frozen=True)
class Spec:
    """What a set of factors means: the base that they belong to and how they are scaled."""

    base_name: str | None
    base_fingerprint: str | None
    method: str
    lora_rank: int
    lora_alpha: float
    rslora: bool
    base_revision: str | None = None  # If the run named a Hub revision, this is its commit.
    # The fingerprint and the digest are taken before this quantization, from the weights as they are stored.
    base_quantization: Quantization = field(default_factory=Quantization)
    # Not every record has a digest, so `==` leaves it out. `has_same_base` compares it.
    base_digest: str | None = field(default=None, compare=False)

    @property
    def scaling(self) -> float:
        return lora_scaling(self.lora_alpha, self.lora_rank, self.rslora)

    def has_same_base(self, other: "Spec") -> bool:
        """The digests of all the weights decide. If either is unknown, the fingerprints of a sample do."""
        if self.base_digest and other.base_digest:
            return self.base_digest == other.base_digest
        return self.base_fingerprint == other.base_fingerprint

    def record(self) -> dict[str, Any]:
        """The keys of a `Record`, with which every stored file begins."""
        base = {"name": self.base_name, "fingerprint": self.base_fingerprint}
        optional = {"digest": self.base_digest, "revision": self.base_revision, "quantization": self.base_quantization}
        base |= {key: str(value) for key, value in optional.items() if value}
        scale = {"lora_rank": self.lora_rank, "lora_alpha": self.lora_alpha, "rslora": self.rslora}
        return {"format_version": FORMAT_VERSION, "base": base, "settings": {"lora_init": self.method, **scale}}


class _Part(BaseModel):
    """A JSON object. It keeps the keys that it doesn't list, so a release may add some within a format version."""

    model_config = ConfigDict(strict=True, frozen=True, extra="allow", ser_json_inf_nan="constants")

    def stored(self) -> dict[str, Any]:
        """The content as a file holds it. Keys that were never given are left out."""
        return self.model_dump(mode="json", exclude_unset=True)


class Base(_Part):
    name: str | None
    fingerprint: str | None
    digest: str | None = None
    revision: str | None = None
    quantization: str = "none"


class Settings(_Part):
    """The config keys that decide the factors. An init has more of them than are listed here, and an adapter four."""

    lora_init: Method
    lora_rank: PositiveInt
    lora_alpha: FiniteFloat
    rslora: bool
    loraga_stable_gamma: PositiveFloat | None = None
    loraga_estimator: Estimator | None = None
    loraga_scale: Scale = "stable"
    keep_other_text: float = 0.0  # It decides only the whitening.


class DataSource(_Part):
    """By which release, and from which rows, the tokens were made."""

    version: str
    digest: str


class Record(_Part):
    """What manifests and adapters' records share. Only a command knows the last two, and a script leaves them out."""

    format_version: Literal[1, 2]
    base: Base
    settings: Settings
    base_config: dict[str, Any] | None = None
    data_source: DataSource | None = None

    @classmethod
    def read(cls: type[AnyRecord], path: Path) -> AnyRecord:
        """Open a file that this release or an earlier one wrote."""
        stored = read_json(path)
        version = stored.get("format_version")
        if isinstance(version, int) and version > WITH_TOKEN_ROWS:
            reads = f"and this release reads up to {WITH_TOKEN_ROWS}"
            raise InputError(f"{path} has format_version {version}, {reads}. Upgrade loraga.")
        migrate(stored)
        try:
            record = cls.model_validate(stored)
        except ValidationError as error:
            problems = [f"{'.'.join(map(str, found['loc']))} ({found['msg']})" for found in error.errors()]
            raise InputError(f"{path} is damaged at {abbreviate(problems)}. Restore or remove it.") from error
        with errors_at(f"{path}, base.quantization"):
            Quantization.parse(record.base.quantization)
        return record

    @property
    def spec(self) -> Spec:
        base, settings = self.base, self.settings
        scale = (settings.lora_rank, settings.lora_alpha, settings.rslora)
        quantization = Quantization.parse(base.quantization)
        return Spec(base.name, base.fingerprint, settings.lora_init, *scale, base.revision, quantization, base.digest)


# An init


class SampleRecord(_Part):
    rows: list[int]
    tokens: int
    label_tokens: int
    digest: str


class TemplateDate(_Part):
    date: str | None  # It is None if the chat template prints no date.


class InitRecord(Record):
    """What is known of an init before its gradient is estimated."""

    sample: SampleRecord | None = None  # The standard init has none.
    code: str | None = None
    prompting: TemplateDate | None = None
    example: list[Annotated[tuple[str, bool], Field(strict=False)]] | None = None  # The flag marks learned text.
    gamma_for_auto_rate: bool = False

    def identity(self) -> "InitRecord":
        """The part that a checkpoint keeps, to tell which init it started from."""
        keys = {"format_version", "base", "settings", "sample", "data_source"}
        return InitRecord.model_validate(self.model_dump(include=keys, exclude_unset=True))


@dataclass(frozen=True)
class Findings:
    """What the estimate found for one module. For the whitened init, G is whitened."""

    __pydantic_config__ = ConfigDict(strict=False)  # Ranks exchange it, so it is a plain dataclass.
    shape: list[int]
    singular_values: Annotated[list[float], Field(min_length=1)]
    squared_norm: float  # This estimates ‖G‖².
    halves_cosine: float | None  # This compares the gradients of the sample's two halves.
    completed_directions: int  # The gradient had too few directions, so this many are seeded ones.
    tokens: int


class Phase(_Part):
    seconds: float
    peak_bytes: int


class Process(_Part):
    stage: int
    gradient_bytes: int
    phases: dict[str, Phase]


class MeasuredRate(_Part):
    """What `learning_rate: auto` chose, and why. `AutoRate` in loraga/config/rates.py explains the figures."""

    value: float
    optim: Optim
    rows: int
    steps: int
    change: float
    trial_rate: float
    batch_factor: float
    length_factor: float
    policy_factor: float
    init_factor: float
    prompt_factor: float


class Manifest(InitRecord):
    sample: SampleRecord
    loss: float
    modules: dict[str, Findings] = Field(min_length=1)
    processes: list[Process] = Field(min_length=1)
    learning_rate: MeasuredRate | None = None


# An adapter or a checkpoint


class Prompting(TemplateDate):
    """How training wrote its prompts, for whoever prompts the adapter later or resumes its run."""

    chat_template: str | dict[str, Any] | None
    prompt_template: str | None
    split_special_tokens: bool | None = None
    new_special_tokens: list[str] = []
    tokenizer: str | None = None
    src_field: str | None = None
    tgt_field: str | None = None
    # If this is false, the same config may give another `chat_template` today. It is never stored.
    is_template_comparable: bool = Field(default=True, exclude=True)

    def other_templates(self, now: "Prompting") -> list[str]:
        """The config keys of the templates that are known to differ from those of a run that prompts as `now`."""
        keys = ["chat_template", "prompt_template"] if self.is_template_comparable else ["prompt_template"]
        return [key for key in keys if getattr(self, key) != getattr(now, key)]


class Order(_Part):
    """What a resumed run must share with its checkpoint. GRPO and PPO add keys of their own."""

    seed: int
    global_batch_size: int
    zero_padding_length: int | bool
    dataloader_drop_last: bool
    data_digest: str
    optim: Optim
    keep_other_text: float


class RunRecord(_Part):
    """What is settled before a run's first step."""

    order: Order
    settings: dict[str, Any]  # These config keys change the result, but a run may change them when it resumes.
    last_step: PositiveInt
    origin: str | None = None  # This is the checkpoint that resume_from_checkpoint named.
    reward_code: str | None = None
    bf16: bool | None  # It is None on CPU.


class Best(_Part):
    """The best evaluation so far. It counts only against those with the same metric, direction and held-out data."""

    step: int = Field(ge=0)
    value: float
    metric_key: tuple[str, bool, str | None] = Field(strict=False)


class Progress(_Part):
    """Where a run stands. Only a checkpoint has the last three, and only one under fp16 has a loss scale."""

    step: int = Field(ge=0)
    learning_rate: FiniteFloat  # This is the peak rate, after any halving.
    auto_rate: MeasuredRate | None = None
    best: Best | None = None
    scheduler_step: int | None = None
    loss_scale: PositiveFloat | None = None
    steps_at_loss_scale: int = 0


class Training(Progress, RunRecord):
    """A checkpoint stores both in one object."""


class AdapterRecord(Record):
    """Only a command's adapter has the last two of these keys."""

    form: Literal["difference"] | None = None
    token_ids: list[Annotated[int, Field(ge=0)]] = []  # It holds rows of the embedding and the head for these tokens.
    prompting: Prompting | None = None
    init: InitRecord | None = None
    training: Training | None = None


def describe_changes(before: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    """One message for each value that differs. A key that only one side has is not compared."""
    changed = [key for key in now if key in before and before[key] != now[key]]
    return [f"{LABELS.get(key, key)} was {before[key]} and is now {now[key]}" for key in changed]
