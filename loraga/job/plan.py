"""Everything about a run that is known, and checked, before any weights load."""

import os
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from pathlib import Path

from loraga import console
from loraga.adapter.files import Spec
from loraga.adapter.request import InitRequest
from loraga.base.cache import converted
from loraga.base.checkpoint import Checkpoint
from loraga.base.fingerprint import checkpoint_fingerprint
from loraga.base.hub import locate, portable_name
from loraga.config.schema import RunConfig
from loraga.data.chat import ChatTemplate, choose_template
from loraga.data.columns import Fields
from loraga.data.dataset import DataFile, find_files
from loraga.data.encoder import Encoder
from loraga.data.sample import Sample
from loraga.data.tokenizer import Tokenizer
from loraga.errors import InputError, raise_problems
from loraga.families import open_architecture
from loraga.job.degrees import Degrees, launched_processes
from loraga.spec.architecture import Architecture
from loraga.spec.fusion import GATE_UP, PARTS, Fusion
from loraga.spec.targets import match_targets
from loraga.spec.tensors import linear_modules
from loraga.tensor_file import Shape

# Sharding stage 3 slices every parameter above this size, and checkpoints need whole factors.
_STAGE3_WHOLE = 2**20


@dataclass(frozen=True)
class ModelPlan:
    """What follows from the config and the model's config.json alone."""

    config: RunConfig
    architecture: Architecture
    degrees: Degrees
    device: str
    fusion: Fusion
    targets: dict[str, Shape]

    @classmethod
    def make(cls, config: RunConfig, device: str) -> "ModelPlan":
        architecture = open_architecture(locate(config.model_name_or_path, weights=False))
        degrees = Degrees.from_config(config)
        problems = degrees.problems(config, architecture, device)
        asked = (config.fuse_attention_qkv, config.fuse_attention_ffn)
        fusion = Fusion(*(own if key is None else key for key, own in zip(asked, architecture.fusion, strict=True)))
        if fusion.ffn and any(mlp.names[:2] != PARTS[GATE_UP] for layer in architecture.layers for mlp in layer.mlps):
            problems.append(f"fuse_attention_ffn is not supported for {architecture.model_type}")
        targets: dict[str, Shape] = {}
        try:
            targets = match_targets(linear_modules(architecture, fusion), config.target_modules)
        except InputError as error:
            problems.append(str(error))
        if config.estimates:
            problems += config.loraga_config().shape_problems(targets, config.lora_rank)
        longest = max(map(max, targets.values()), default=1)
        if config.sharding == "stage3" and degrees.sharding > 1 and longest * config.lora_rank > _STAGE3_WHOLE:
            problems.append(f"with sharding stage3, lora_rank can be at most {_STAGE3_WHOLE // longest} for this model")
        raise_problems(problems)
        return cls(config, architecture, degrees, device, fusion, targets)

    @property
    def amp_dtype(self) -> str | None:
        wanted = "bfloat16" if self.config.bf16 else "float16" if self.config.fp16 else None
        return None if self.device == "cpu" else wanted

    @property
    def weight_dtype(self) -> str:
        return self.amp_dtype if self.amp_dtype and self.config.fp16_opt_level == "O2" else "float32"


class Plan:
    """A `ModelPlan` with the run's files opened and checked."""

    needs_answers = True

    def __init__(self, config: RunConfig) -> None:
        missing = [key for key in ("dataset_name_or_path", "output_dir") if getattr(config, key) is None]
        raise_problems(
            [f"{key} is required: {RunConfig.model_fields[key].description}" for key in missing],
            "invalid config",
        )
        self.config = config
        self.output_dir = Path(str(config.output_dir)).expanduser()
        if blocker := next((path for path in (self.output_dir, *self.output_dir.parents) if path.is_file()), None):
            raise InputError(f"output_dir: {blocker} is a file, not a folder")
        train_file, self.eval_file = find_files(str(config.dataset_name_or_path))
        if config.eval_dataset_name_or_path:
            self.eval_file = Path(config.eval_dataset_name_or_path).expanduser()
            if not self.eval_file.is_file():
                raise InputError(f"eval_dataset_name_or_path: the file {self.eval_file} does not exist")
        self.model = ModelPlan.make(config, _choose_device(config))
        self.encoder = self._encoder()
        self.train_data = self.read(train_file)

        loraga_config = config.loraga_config()
        self.sample_notes: list[str] = []
        sample = self._sample(
            loraga_config.sample_size(config.per_device_train_batch_size, self.model.degrees.replicas)
        )
        self._source = Checkpoint(locate(config.model_name_or_path))
        base = (portable_name(config.model_name_or_path), checkpoint_fingerprint(self._source))
        spec = Spec(*base, config.lora_init, config.lora_rank, config.alpha, config.rslora)
        self.request = InitRequest(spec, self.model.targets, loraga_config, config.seed, sample)

    def _sample(self, size: int) -> Sample | None:
        """The rows to estimate on, if there is to be an estimate."""
        if not self.config.estimates:
            return None
        sample, self.sample_notes = self.train_data.sample(size, self.config.seed)
        return sample

    @property
    def evaluates(self) -> bool:
        return self.eval_file is not None and self.config.do_eval is not False

    def read(self, path: Path) -> DataFile:
        fields = Fields(self.config.src_field, self.config.tgt_field, self.needs_answers)
        return DataFile(path, fields, self.encoder, self.model.architecture.vocab_size)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """The weights to load, converted on first use."""
        fingerprint = str(self.request.spec.base_fingerprint)
        checkpoint = converted(self._source, fingerprint, hide_progress=self.config.disable_tqdm)
        del self._source
        return checkpoint

    def _encoder(self) -> Encoder:
        config = self.config
        key = "tokenizer_name_or_path" if config.tokenizer_name_or_path else "model_name_or_path"
        tokenizer = Tokenizer(locate(getattr(config, key), weights=False, key=key))
        source = choose_template(config.chat_template, config.model_name_or_path, tokenizer)
        template = ChatTemplate(source, tokenizer.special_tokens) if source else None
        return Encoder(tokenizer, template, config.prompt_template, config.src_length, config.max_length)

    def announce(self) -> None:
        config, model = self.config, self.model
        gpu_only = [key for key in ("bf16", "fp16", "use_flash_attention") if getattr(config, key)]
        if gpu_only and model.device == "cpu":
            console.say(f"On CPU, {' and '.join(gpu_only)} can't be used: this run is plain float32.")
        elif config.use_flash_attention and not all(x.attention.fits_fused_kernel for x in model.architecture.layers):
            console.warn("use_flash_attention has no effect: the fused kernel lacks this model's sinks or score cap.")
        console.warn(*model.architecture.notes)
        if config.prompt_template and self.encoder.chat_template:
            console.warn("prompt_template is not used, because there is a chat template. Set chat_template to none.")
        console.say(
            f"{config.model_name_or_path} on {model.device}, {model.degrees}: {self.request.spec.method} on "
            f"{len(model.targets)} modules, r = {config.lora_rank}, alpha = {config.alpha:g}, "
            f"s = {config.scaling:.4g}"
        )


def _choose_device(config: RunConfig) -> str:
    """Imports Paddle only if its GPU build is installed, since the import takes seconds."""
    gpus = 0
    if config.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif _is_installed("paddlepaddle-gpu"):
        import paddle

        gpus = paddle.device.cuda.device_count()
    if config.device == "gpu" and not gpus:
        raise InputError("device is gpu, but Paddle sees none. Install the gpu extra, or remove the device key.")
    needed = Degrees.from_config(config).processes
    if launched_processes() is None and 0 < gpus < needed:
        raise InputError(f"the parallel degrees need {needed} GPUs and this host has {gpus}. See docs/distributed.md.")
    return "gpu" if gpus else "cpu"


def _is_installed(distribution: str) -> bool:
    try:
        return bool(metadata.version(distribution))
    except metadata.PackageNotFoundError:
        return False
