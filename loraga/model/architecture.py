"""A model's config.json, from Transformers 4 or 5 or from PaddleNLP, as one checked description."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from loraga.errors import InputError, raise_problems
from loraga.model.families import FAMILIES, ExpertKeys, Family
from loraga.model.fusion import fused_name
from loraga.model.names import HEAD, is_router
from loraga.storage import read_json
from loraga.tensor_file import Shape

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_LLAMA3_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
# Settings that change the function, each with the only value (besides null) that is implemented.
_FIXED: dict[str, Any] = {
    "alibi": False,
    "attention_bias": False,
    "attention_dropout": 0,
    "attn_logit_softcapping": None,
    "decoder_sparse_step": 1,
    "final_logit_softcapping": None,
    "mlp_only_layers": [],
    "router_jitter_noise": 0,
    "mlp_bias": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "rope_scaling_type": None,
    "use_bidirectional_attention": False,
    "use_long_sequence_strategies": False,
    "use_sliding_window": False,
}


@dataclass(frozen=True)
class Experts:
    """The block that stands for the MLP in each layer of a mixture of experts."""

    block: str
    count: int
    top_k: int
    ffn_size: int
    shared_ffn_size: int | None
    normalize: bool  # whether the chosen experts' weights are scaled to a sum of 1

    @classmethod
    def from_config(cls, config: dict[str, Any], keys: ExpertKeys) -> "Experts":
        return cls(
            block=keys.block,
            count=config[keys.count],
            top_k=config["num_experts_per_tok"],
            ffn_size=config[keys.ffn_size],
            shared_ffn_size=config[keys.shared_ffn_size] if keys.shared_ffn_size else None,
            normalize=bool(config.get(keys.normalize)) if keys.normalize else True,
        )


@dataclass(frozen=True)
class Architecture:
    """The function that a model computes. Tensors go by PaddleNLP's names, and weights are [in, out]."""

    family: Family
    vocab_size: int
    hidden_size: int
    ffn_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    tied: bool
    rope_theta: float
    llama3_rope: dict[str, float] | None
    sliding_window: int | None
    experts: Experts | None
    config: dict[str, Any]  # as it stands in the file

    @classmethod
    def from_folder(cls, folder: Path) -> "Architecture":
        path = folder / "config.json"
        if not path.is_file():
            raise InputError(f"{folder} is not a model folder: it has no config.json")
        stored = read_json(path)
        family = FAMILIES.get(str(stored.get("model_type")))
        if family is None:
            raise InputError(
                f"{path}: model_type {stored.get('model_type')!r} is not supported. "
                f"The supported ones are {', '.join(FAMILIES)}."
            )
        config, keys = family.defaults | stored, family.experts
        sizes = [
            *_SIZES,
            *(keys.sizes if keys else ()),
            *(key for key in ("num_key_value_heads", "head_dim") if config.get(key) is not None),
        ]
        bad = [key for key in sizes if type(config.get(key)) is not int or config[key] < 1]
        raise_problems([f"{key} must be a whole number above 0" for key in bad], str(path))
        rope = _rope(config)
        heads = config["num_attention_heads"]
        is_llama3 = rope["rope_type"] == "llama3" and all(key in rope for key in _LLAMA3_KEYS)
        architecture = cls(
            family=family,
            vocab_size=config["vocab_size"],
            hidden_size=config["hidden_size"],
            ffn_size=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=config.get("head_dim") or config["hidden_size"] // heads,
            norm_eps=config.get("rms_norm_eps", 1e-6),
            tied=config.get("tie_word_embeddings", False),
            rope_theta=float(rope["rope_theta"]),
            llama3_rope={key: rope[key] for key in _LLAMA3_KEYS} if is_llama3 else None,
            sliding_window=config.get("sliding_window") or None if family.sliding_window else None,
            experts=Experts.from_config(config, keys) if keys else None,
            config=stored,
        )
        raise_problems(architecture._unsupported(rope), str(path))
        return architecture

    def _unsupported(self, rope: dict[str, Any]) -> list[str]:
        config, family = self.config, self.family
        settings = config | {key: value for key, value in rope.items() if key in _FIXED}
        found = {key: settings[key] for key, only in _FIXED.items() if settings.get(key) not in (None, only)}
        if rope["rope_type"] != "default" and not (self.llama3_rope and family.model_type == "llama"):
            found["rope_scaling" if config.get("rope_scaling") else "rope_parameters"] = rope
        # Gemma's first configs say "gelu" and mean the tanh form, which is how Transformers reads them.
        for key in ("hidden_act", "hidden_activation"):
            if config.get(key) not in (None, *(("gelu", "gelu_pytorch_tanh") if family.gemma else ("silu",))):
                found[key] = config[key]
        if not family.gemma and self.head_dim * self.heads != self.hidden_size:
            found["head_dim"] = self.head_dim
        if self.heads % self.kv_heads:
            found["num_key_value_heads"] = self.kv_heads
        if config.get("qkv_bias", family.qkv_bias) != family.qkv_bias:
            found["qkv_bias"] = config["qkv_bias"]
        if self.experts and self.experts.top_k > self.experts.count:
            found["num_experts_per_tok"] = self.experts.top_k
        if self.tied and not family.tied_head:
            found["tie_word_embeddings"] = True
        if other_layers := set(config.get("layer_types") or []) - {"full_attention"}:
            found["layer_types"] = sorted(other_layers)
        problems = [f"{key} = {value!r} is not supported for {family.model_type}" for key, value in found.items()]
        quantization = config.get("quantization_config") or {}
        if any(quantization.get(key) for key in ("quant_method", "weight_quantize_algo", "quant_type", "bits")):
            problems.append("quantization_config: a quantized base is not supported. Use the float model.")
        return problems

    @property
    def embedding(self) -> str:
        return f"{self.family.model_type}.embed_tokens.weight"

    def shapes(self, *, fuse_qkv: bool = False, fuse_ffn: bool = False) -> dict[str, Shape]:
        """Every tensor, in the order of use. A tied head is not a tensor of its own."""
        prefix, hidden = self.family.model_type, self.hidden_size
        q_size, kv_size = self.heads * self.head_dim, self.kv_heads * self.head_dim
        layer: dict[str, Shape] = {"input_layernorm.weight": (hidden,)}
        for part, size in (("q", q_size), ("k", kv_size), ("v", kv_size)):
            layer[f"self_attn.{part}_proj.weight"] = (hidden, size)
            if self.family.qkv_bias:
                layer[f"self_attn.{part}_proj.bias"] = (size,)
        layer["self_attn.o_proj.weight"] = (q_size, hidden)
        layer["post_attention_layernorm.weight"] = (hidden,)
        layer |= self._feed_forward_shapes()

        shapes: dict[str, Shape] = {self.embedding: (self.vocab_size, hidden)}
        for index in range(self.layers):
            for local_name, shape in layer.items():
                name = fused_name(f"{prefix}.layers.{index}.{local_name}", qkv=fuse_qkv, gate_up=fuse_ffn)
                shapes[name] = (*shape[:-1], shape[-1] + shapes.get(name, (0,))[-1])
        shapes[f"{prefix}.norm.weight"] = (hidden,)
        if not self.tied:
            shapes[HEAD] = (hidden, self.vocab_size)
        return shapes

    def _feed_forward_shapes(self) -> dict[str, Shape]:
        def mlp(name: str, size: int) -> dict[str, Shape]:
            shapes = ((self.hidden_size, size), (self.hidden_size, size), (size, self.hidden_size))
            return {f"{name}.{part}.weight": shape for part, shape in zip(self.family.mlp, shapes, strict=True)}

        if (experts := self.experts) is None:
            return mlp("mlp", self.ffn_size)
        shapes: dict[str, Shape] = {f"{experts.block}.gate.weight": (self.hidden_size, experts.count)}
        for index in range(experts.count):
            shapes |= mlp(f"{experts.block}.experts.{index}", experts.ffn_size)
        if experts.shared_ffn_size:
            shapes |= mlp(f"{experts.block}.shared_expert", experts.shared_ffn_size)
            shapes[f"{experts.block}.shared_expert_gate.weight"] = (self.hidden_size, 1)
        return shapes

    def linear_modules(self, *, fuse_qkv: bool, fuse_ffn: bool) -> dict[str, Shape]:
        """The modules that can take an adapter."""
        return {
            name.removesuffix(".weight"): shape
            for name, shape in self.shapes(fuse_qkv=fuse_qkv, fuse_ffn=fuse_ffn).items()
            if ".layers." in name and len(shape) == 2 and not is_router(name)
        }

    def stage_layers(self, stages: int, virtual: int = 1) -> list[list[int]]:
        """The decoder layers of each pipeline stage. The last takes fewer where the head outweighs a layer."""
        if virtual > 1:
            chunk = self.layers // (stages * virtual)
            return [[i for i in range(self.layers) if i // chunk % stages == stage] for stage in range(stages)]
        layer_size = sum(map(math.prod, self.linear_modules(fuse_qkv=False, fuse_ffn=False).values())) / self.layers
        # The head takes two matrix products where a layer takes three, and only for tokens with a label.
        head = int(0.4 * self.vocab_size * self.hidden_size / layer_size)
        last = max(1, (self.layers + head) // stages - head)
        earlier = np.array_split(np.arange(self.layers - last), stages - 1) if stages > 1 else []
        return [
            *(part.tolist() for part in earlier),
            list(range(self.layers - last if earlier else 0, self.layers)),
        ]

    def rotary_frequencies(self) -> np.ndarray:
        """[head_dim / 2] angles per position."""
        exponents = np.arange(0, self.head_dim, 2, dtype=np.float32) / np.float32(self.head_dim)
        frequencies = 1 / np.float32(self.rope_theta) ** exponents
        if self.llama3_rope:  # slow waves are stretched by `factor`, fast ones kept, the rest blended
            factor, low, high, context = (self.llama3_rope[key] for key in _LLAMA3_KEYS)
            kept = np.clip((context * frequencies / (2 * math.pi) - low) / (high - low), 0, 1)
            frequencies = frequencies * (kept + (1 - kept) / factor)
        return frequencies.astype(np.float32)

    def paddlenlp_config(self) -> dict[str, Any]:
        """The config.json from which PaddleNLP builds this model, unfused."""
        copied = (
            "model_type",
            *_SIZES,
            *(self.family.experts.sizes if self.family.experts else ()),
            "norm_topk_prob",
            "max_position_embeddings",
            "bos_token_id",
            "eos_token_id",
            "pad_token_id",
        )
        config = {key: self.config[key] for key in copied if self.config.get(key) is not None}
        config |= {
            "architectures": [f"{self.family.class_prefix}ForCausalLM"],
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "rms_norm_eps": self.norm_eps,
            "tie_word_embeddings": self.tied,
            "rope_theta": self.rope_theta,
        }
        if self.llama3_rope:
            config["rope_scaling"] = {"rope_type": "llama3", **self.llama3_rope}
        if self.family.sliding_window:
            config["sliding_window"] = self.sliding_window
        return config


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    """The rotary settings in the form of Transformers 5, wherever the file keeps them."""
    rope = {"rope_theta": config.get("rope_theta", 10000.0)}
    rope |= config.get("rope_parameters") or {}
    rope |= config.get("rope_scaling") or {}
    rope.setdefault("rope_type", rope.get("type", "default"))
    return rope
