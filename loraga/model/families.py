"""The model families, as data."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ExpertKeys:
    """Where a mixture of experts keeps its block, and its sizes in config.json."""

    block: str
    count: str
    ffn_size: str
    shared_ffn_size: str | None = None
    normalize: str | None = None  # without this switch, the chosen experts' weights always sum to 1

    @property
    def sizes(self) -> list[str]:
        return [key for key in (self.count, "num_experts_per_tok", self.ffn_size, self.shared_ffn_size) if key]


@dataclass(frozen=True)
class Family:
    """What PaddleNLP's classes for one `model_type` can do."""

    model_type: str  # also the first part of PaddleNLP's tensor names
    class_prefix: str
    pipeline: bool = True
    sequence_parallel: bool = True
    fusion: bool = False
    keeps_fusion: bool = False  # whether PaddleNLP reads the fusion keys from config.json
    tied_head: bool = True
    qkv_bias: bool = False
    sliding_window: bool = False  # whether `sliding_window` applies without a switch
    gemma: bool = False  # GELU, norm weights stored minus one, scaled embeddings, a free head_dim
    mlp: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    experts: ExpertKeys | None = None
    defaults: dict[str, Any] = field(default_factory=dict)  # where Transformers' differ from those for Llama


FAMILIES = {
    family.model_type: family
    for family in (
        Family("llama", "Llama", fusion=True),
        Family("qwen2", "Qwen2", fusion=True, keeps_fusion=True, qkv_bias=True),
        Family("gemma", "Gemma", gemma=True, defaults={"head_dim": 256, "tie_word_embeddings": True}),
        Family(
            "mistral",
            "Mistral",
            pipeline=False,
            sequence_parallel=False,
            tied_head=False,
            sliding_window=True,
            defaults={"sliding_window": 4096},
        ),
        Family(
            "qwen2_moe",
            "Qwen2Moe",
            sequence_parallel=False,
            tied_head=False,
            qkv_bias=True,
            experts=ExpertKeys(
                "mlp", "num_experts", "moe_intermediate_size", "shared_expert_intermediate_size", "norm_topk_prob"
            ),
        ),
        Family(
            "mixtral",
            "Mixtral",
            pipeline=False,
            sequence_parallel=False,
            tied_head=False,
            sliding_window=True,
            mlp=("w1", "w3", "w2"),
            experts=ExpertKeys("block_sparse_moe", "num_local_experts", "intermediate_size"),
            defaults={"rope_theta": 1e6, "rms_norm_eps": 1e-5},
        ),
    )
}
