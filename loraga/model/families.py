"""The model families, as data."""

from dataclasses import dataclass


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


FAMILIES = {
    family.model_type: family
    for family in (
        Family("llama", "Llama", fusion=True),
        Family("qwen2", "Qwen2", fusion=True, keeps_fusion=True, qkv_bias=True),
        Family("gemma", "Gemma", gemma=True),
        Family(
            "mistral",
            "Mistral",
            pipeline=False,
            sequence_parallel=False,
            tied_head=False,
            sliding_window=True,
        ),
    )
}
