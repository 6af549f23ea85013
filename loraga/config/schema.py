"""Every config key, with its type, default and meaning."""

import codecs
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from loraga.config.method import (
    AUTO_RATE_GAMMA,
    IMITATION_GAMMA,
    WHITENED_BETAS,
    Count,
    Direction,
    Estimator,
    LoRAGAConfig,
    Method,
    Optim,
    Positive,
    Scale,
    lora_scaling,
)

MAX_NEW_TOKENS = 256  # This is the default wherever text is generated.
# `--help` lists the keys in their order here, with a heading before each of these.
HEADINGS = {
    "seed": "training",
    "model_name_or_path": "model",
    "dataset_name_or_path": "data",
    "output_dir": "results",
    "lora_init": "adapter and init",
    "do_train": "evaluation",
    "device": "devices and layout",
    "loss_type": "preferences",
    "num_generations": "rollouts",
    "reward": "rewards",
    "teacher_model_name_or_path": "teacher",
    "gae_gamma": "critic",
}

NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
Targets = Text | Annotated[list[Text], Field(min_length=1)]
Interval = Literal["no", "steps", "epoch"]
Files = Targets
ForEachSource = Text | list[Text | None]  # A list has a value for each source of dataset_weights.
ReferencePolicy = Literal["start", "base"]
Imitation = Literal["all", "most", "some", "none"]
QuantizeAlgo = Literal["nf4", "weight_only_int8"]
Config = TypeVar("Config", bound="RunConfig")


def _text_encoding(name: str) -> str:
    try:
        "".encode(codecs.lookup(name).name)
    except LookupError:
        raise ValueError("Python knows no such text encoding. Try gbk, gb18030, big5, shift_jis or cp1252.") from None
    return name


Encoding = Annotated[str, AfterValidator(_text_encoding)]
SourceLoss = Annotated[str, Field(pattern=r"^.+_loss$")]  # The plan checks the source's name.


def _distinct_tokens(tokens: list[str]) -> list[str]:
    if len(set(tokens)) < len(tokens) or not all(map(str.strip, tokens)):
        raise ValueError("each token must be listed once, and have more than white space")
    return tokens


Tokens = Annotated[list[str], AfterValidator(_distinct_tokens)]


def key(default: Any, meaning: str) -> Any:
    return Field(default, description=meaning)


class TrainerKeys(BaseModel):
    """The keys that go to PaddleNLP's `TrainingArguments` as they are."""

    model_config = ConfigDict(
        strict=True, extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=(), defer_build=True
    )

    seed: Annotated[int, Field(ge=0, lt=2**31)] = key(42, "decides the sample, the init and the row order")
    per_device_train_batch_size: Count = key(8, "rows in a micro-batch")
    num_train_epochs: Positive = key(1.0, "passes over the data")
    max_steps: Annotated[int, Field(ge=-1)] = key(-1, "steps to train; above 0 it replaces num_train_epochs")
    learning_rate: NotNegative | Literal["auto"] = key("auto", "peak learning rate, or auto to measure one")
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup", "polynomial"] = key(
        "linear", "learning-rate schedule"
    )
    warmup_steps: Annotated[int, Field(ge=0)] = key(0, "warm-up length in steps")
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = key(0.0, "warm-up length as a share of all steps")
    num_cycles: Positive = key(0.5, "cosine schedule: number of waves")
    lr_end: NotNegative = key(1e-7, "polynomial schedule: final rate")
    power: Positive = key(1.0, "polynomial schedule: exponent")
    weight_decay: NotNegative = key(0.0, "decoupled weight decay")
    adam_beta1: Fraction = key(0.9, f"momentum; {WHITENED_BETAS[0]} with optim: whitened")
    adam_beta2: Fraction = key(0.999, f"decay of the squared gradient's mean; {WHITENED_BETAS[1]} with optim: whitened")
    adam_epsilon: Positive = key(1e-8, "added to the root of the squared gradient's mean")
    max_grad_norm: float = key(1.0, "gradient clipping threshold; 0 or less turns it off")
    logging_strategy: Interval = key("steps", "when to add a line to metrics.jsonl")
    logging_steps: Count = key(1, "steps between lines of metrics.jsonl")
    logging_first_step: bool = key(False, "also log step 1")
    logging_dir: Text | None = key(None, "folder for report_to; under output_dir by default")
    run_name: Text | None = key(None, "name of the run for report_to")
    eval_steps: Count | None = key(None, "steps between evaluations")
    save_strategy: Interval = key("steps", "when to write a checkpoint")
    save_steps: Count = key(500, "steps between checkpoints")
    save_total_limit: Count | None = key(None, "checkpoints to keep, besides the best one")
    load_best_model_at_end: bool = key(False, "make adapter/ from the best checkpoint")
    metric_for_best_model: Literal["loss", "eval_loss", "accuracy", "eval_accuracy"] | SourceLoss | None = key(
        None, "what makes a checkpoint the best, also a source's eval_NAME_loss; loss by default"
    )
    greater_is_better: bool | None = key(None, "direction of metric_for_best_model; detected")
    fp16_opt_level: Literal["O1", "O2"] = key("O2", "in mixed precision, O1 keeps the base weights in float32")
    scale_loss: Annotated[float, Field(ge=1)] = key(32768.0, "initial loss scale under fp16")
    amp_custom_black_list: list[str] | None = key(None, "operators to keep in float32")
    amp_custom_white_list: list[str] | None = key(None, "operators to run in 16 bits")
    hybrid_parallel_topo_order: Literal["pp_first", "sharding_first"] | None = key(None, "order of fleet's ranks")


class RunConfig(TrainerKeys):
    """The flat config of `loraga init` and `loraga sft`."""

    sequences_in_a_row: ClassVar[int] = 1  # A pair of answers counts as one row, and has two.

    model_name_or_path: Text = key(..., "Hugging Face id, Hugging Face folder or PaddleNLP folder")
    revision: Text | None = key(None, "branch, tag or commit of the model on the Hugging Face Hub")
    tokenizer_name_or_path: Text | None = key(None, "where the tokenizer is, if not with the model")
    fuse_attention_qkv: bool | None = key(None, "one layer for q, k and v; as in the model's config by default")
    fuse_attention_ffn: bool | None = key(None, "one layer for gate and up; as in the model's config by default")
    weight_quantize_algo: QuantizeAlgo | None = key(None, "nf4 or weight_only_int8: quantize the frozen base")

    dataset_name_or_path: Files | None = key(None, "training data: files, a glob, a folder or a Hub data set")
    dataset_weights: list[float] | None = key(None, "for each entry of the data, its share of the rows drawn")
    dataset_config_name: ForEachSource | None = key(None, "subset of the Hub data set")
    dataset_split: ForEachSource | None = key(None, "split of the Hub data set to train on; train by default")
    eval_dataset_split: ForEachSource | None = key(None, "split of the Hub data set to hold out; validation by default")
    eval_dataset_name_or_path: Files | None = key(None, "held-out data: a file, a glob or a list of them")
    eval_split: Positive | None = key(None, "hold out this share (below 1) or count of the training rows")
    dataset_encoding: Encoding | None = key(None, "encoding of all text files, such as gbk; Unicode by default")
    src_field: Text | None = key(None, "column of the prompt; detected")
    tgt_field: Text | None = key(None, "column of the answer; detected")
    text_field: Text | None = key(None, "column of plain text that is learned whole; text by default")
    prompt_template: Text | None = key(None, "text around {src}, used when there is no chat template")
    chat_template: Text | None = key(None, "a template's file, folder or model, chatml or none; the model's by default")
    split_special_tokens: bool | None = key(None, "true keeps special tokens in the data as text, false as tokens")
    new_special_tokens: Tokens = key(
        [], "tokens to add to the tokenizer, whose rows of the embedding and head are trained"
    )
    zero_padding: bool = key(False, "batch sizes count sequences of up to max_length tokens, not rows")
    max_length: Annotated[int, Field(ge=2)] = key(2048, "most tokens in a row of text; answers lose their end")
    src_length: Count | None = key(None, "most tokens in a prompt; by default what max_length leaves it")

    output_dir: Text | None = key(None, "folder for all results")
    overwrite_output_dir: bool = key(False, "replace the results in output_dir, once the new ones are complete")
    resume_from_checkpoint: Text | None = key(None, "checkpoint to resume; the newest in output_dir by default")

    lora_init: Method = key("lora_ga", "how the adapter starts: lora_ga, lora_one, whitened or standard")
    optim: Optim = key("whitened", "the optimizer; adamw with a numeric learning_rate, unless lora_init is whitened")
    lora_rank: Count = key(8, "the adapter's rank r")
    lora_alpha: Positive | None = key(None, "alpha; 2 x lora_rank by default")
    rslora: bool = key(True, "scale by alpha / sqrt(r), not alpha / r")
    lora_dropout: Fraction = key(0.0, "dropout on the adapter's input")
    lora_plus_scale: Positive = key(1.0, "learning rate of B over that of A")
    target_modules: Targets = key("all-linear", "all-linear, or module names or patterns")
    init_adapter_path: Text | None = key(None, "an adapter to go on from: ours, PEFT's or PaddleNLP's")
    train_unlearned_tokens: bool = key(True, "also train the rows of labels that the base model never learned")

    loraga_init_samples: Count = key(64, "rows in the estimate, over all processes; a short run takes fewer by default")
    loraga_init_iters: Count | None = key(None, "the sample's size instead, in micro-batches for each data replica")
    loraga_init_path: Text | None = key(None, "an existing init/ folder to start from")
    loraga_stable_gamma: Positive | None = key(None, "gamma; by default it follows lora_init and learning_rate")
    loraga_direction: Direction = key("ArB2r", "which singular vectors go to A and to B")
    loraga_scale: Scale = key("stable", "how the factors are scaled")
    loraga_estimator: Literal["auto"] | Estimator = key("auto", "auto is exact where that fits, and else sketch")
    loraga_sketch_width: Count | None = key(None, "columns of the sketch; max(160, 20 x lora_rank) by default")
    loraga_gradient_offload: bool = key(False, "accumulate the exact gradient in host memory")
    loraga_keep_base: bool | Literal["auto"] = key("auto", "never write to the base weights")
    keep_other_text: NotNegative = key(0.25, "weight of other text in the whitening; more forgets less and learns less")

    do_train: bool = key(True, "false only evaluates")
    do_eval: bool | None = key(None, "evaluate; on by default when there is evaluation data")
    evaluation_strategy: Interval | None = key(None, "when to evaluate between start and end; a few times by default")
    eval_with_do_generation: bool = key(False, "each evaluation also generates answers and scores them")
    eval_drift: bool = key(True, "each evaluation also measures how far the model has moved on other text")
    drift_dataset_name_or_path: Files | None = key(None, "that other text; the starting model's own by default")
    do_predict: bool = key(False, "at the end, answer test.* or the held-out rows into predictions.jsonl")
    max_new_tokens: Count = key(MAX_NEW_TOKENS, "most tokens in a generated answer")
    gradient_accumulation_steps: Count = key(1, "micro-batches in a step, on each data replica")
    per_device_eval_batch_size: Count = key(8, "rows in an evaluation micro-batch")
    dataloader_drop_last: bool = key(False, "drop an epoch's last step if it is short of rows")
    report_to: list[Literal["visualdl", "tensorboard", "wandb"]] = key([], "further loggers")

    device: Text | None = key(None, "cpu, gpu or a custom device such as npu; by default a GPU if there is one")
    bf16: bool | None = key(None, "mixed precision in bfloat16; on by default on an accelerator that has it")
    fp16: bool = key(False, "mixed precision in float16, on an accelerator")
    use_flash_attention: bool | None = key(None, "fused attention; on by default under bf16 or fp16")
    recompute: bool = key(False, "recompute each layer's activations in the backward pass")
    pipeline_parallel_degree: Count = key(1, "pipeline stages")
    virtual_pp_degree: Count = key(1, "chunks of layers on each stage")
    tensor_parallel_degree: Count = key(1, "tensor shards")
    sequence_parallel: bool = key(False, "split the tokens between tensor shards too")
    data_parallel_degree: Count | None = key(None, "data replicas; by default they fill the launched processes")
    use_expert_parallel: bool = key(False, "each data replica holds only its share of the experts")
    sharding: Literal["stage1", "stage2", "stage3"] | None = key(None, "optimizer sharding")
    sharding_parallel_degree: Count | None = key(None, "replicas that share one optimizer state")
    peer_timeout: Annotated[float, Field(ge=1)] = key(120.0, "a rank that is silent for so many seconds ends the job")

    dry_run: bool = key(False, "only print each stage's modules and each process's memory")
    disable_tqdm: bool = key(False, "hide progress bars")
    verbose: bool = key(False, "show the logs of Paddle and PaddleNLP")

    def model_post_init(self, context: Any) -> None:
        """Set the defaults that depend on other keys. `model_fields_set` still tells which keys were given."""
        values, given = self.__dict__, self.model_fields_set
        # People who give a rate have chosen it for AdamW.
        if "optim" not in given and self.learning_rate != "auto" and self.lora_init != "whitened":
            values["optim"] = "adamw"
        for name, beta in zip(("adam_beta1", "adam_beta2"), WHITENED_BETAS, strict=True):
            if name not in given and self.optim == "whitened":
                values[name] = beta

    def with_keys(self: Config, **keys: Any) -> Config:
        """The config that the user would have by giving these keys too."""
        return self.model_validate(self.model_dump(exclude_unset=True) | keys)

    @classmethod
    def meaning(cls, name: str) -> str:
        return str(cls.model_fields[name].description)

    @property
    def alpha(self) -> float:
        return self.lora_alpha or 2.0 * self.lora_rank

    @property
    def scaling(self) -> float:
        return lora_scaling(self.alpha, self.lora_rank, self.rslora)

    @property
    def estimates(self) -> bool:
        """Whether the start comes from a gradient."""
        return self.lora_init != "standard" and self.loraga_init_path is None and self.init_adapter_path is None

    @property
    def imitation(self) -> Imitation:
        """How much of the loss teaches given answers, as opposed to comparing or scoring answers."""
        return "all"

    @property
    def adjusts_policy(self) -> bool:
        return self.imitation in ("some", "none")

    @property
    def whitens(self) -> bool:
        return "whitened" in (self.lora_init, self.optim)

    @property
    def other_text_weight(self) -> float | None:
        """A run that whitens nothing has none."""
        return self.keep_other_text if self.whitens else None

    @property
    def has_auto_rate_gamma(self) -> bool:
        return self.learning_rate == "auto" and self.loraga_stable_gamma is None and self.lora_init in AUTO_RATE_GAMMA

    def loraga_config(self) -> LoRAGAConfig:
        prefix = "loraga_"
        keys = {name.removeprefix(prefix): value for name, value in self if name.startswith(prefix)}
        if self.loraga_estimator == "auto":  # The plan changes this where the exact gradient wouldn't fit.
            keys["estimator"] = "exact"
        if self.has_auto_rate_gamma:
            outgrows_init = (self.imitation, self.lora_init, self.optim) == ("all", "lora_ga", "whitened")
            keys["stable_gamma"] = IMITATION_GAMMA if outgrows_init else AUTO_RATE_GAMMA[self.lora_init]
        return LoRAGAConfig(method=self.lora_init, **keys)

    def conflicts(self) -> Iterator[str]:
        """The combinations of keys that make no sense."""
        if self.bf16 and self.fp16:
            yield "bf16 and fp16 are both on. Choose one."
        if "loraga_init_samples" in self.model_fields_set and self.loraga_init_iters:
            yield "loraga_init_samples and loraga_init_iters both set the sample size. Keep one."
        if self.lora_init == "lora_ga" and self.loraga_keep_base is False and self.lora_dropout > 0:
            yield (
                "lora_dropout would stop the adapter from cancelling the offset in the base weights. "
                "Set loraga_keep_base to true or auto, or lora_dropout to 0."
            )
        if self.init_adapter_path and self.loraga_init_path:
            yield "init_adapter_path and loraga_init_path both say where to start. Keep one."
        if self.prompt_template and "{src}" not in self.prompt_template:
            yield "prompt_template must contain {src}"
        yield from self._conflicts_of_mixing()
        if self.eval_split and self.eval_dataset_name_or_path:
            yield "eval_split and eval_dataset_name_or_path both give the held-out rows. Keep one."
        if self.eval_dataset_split and (self.eval_split or self.eval_dataset_name_or_path):
            yield "eval_dataset_split gives the held-out rows, so remove eval_split and eval_dataset_name_or_path"
        if self.eval_split and self.eval_split > 1 and self.eval_split % 1 != 0:
            yield "eval_split must be a share below 1, or a whole number of rows"
        if self.text_field and (self.src_field or self.tgt_field):
            yield "text_field is for rows without a prompt, so it can't be combined with src_field or tgt_field"
        if self.max_steps == 0:
            yield "max_steps is 0. Use a number above 0, or -1 for num_train_epochs."
        rate = self.learning_rate
        if self.lr_scheduler_type == "polynomial" and rate != "auto" and self.lr_end >= rate:
            yield "lr_end must be below learning_rate"
        if self.load_best_model_at_end:
            if self.save_strategy == "no" or self.interval != self.save_strategy:
                yield "load_best_model_at_end needs evaluation_strategy and save_strategy both steps or both epoch"
            if self.interval == "steps" and self.save_steps % (self.eval_steps or self.logging_steps) != 0:
                yield "load_best_model_at_end needs save_steps to be a multiple of eval_steps"

    def _conflicts_of_mixing(self) -> Iterator[str]:
        entries, weights = self.dataset_name_or_path, self.dataset_weights
        count = len(entries) if isinstance(entries, list) else 1
        for name in ("dataset_weights", "dataset_config_name", "dataset_split", "eval_dataset_split"):
            values = getattr(self, name)
            if isinstance(values, list) and weights is None:
                yield f"{name} takes one value, or with dataset_weights a list"
            elif isinstance(values, list) and entries and len(values) != count:
                yield (
                    f"{name} needs one value for each entry of dataset_name_or_path, which has {count}, but it has "
                    f"{len(values)}. A folder or a glob is one entry."
                )
        if weights and min(weights) < 0:
            yield f"dataset_weights has {min(weights):g}, but a share of the rows can't be negative. Use 0 or more."
        elif weights and not any(weights):
            yield "dataset_weights are all 0, which leaves nothing to train on. Make one larger."

    @property
    def interval(self) -> str:
        """When to evaluate during training."""
        return self.evaluation_strategy or ("steps" if self.eval_steps else "no")
