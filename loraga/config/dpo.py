"""The keys that `loraga dpo` adds."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from loraga.config.method import Positive
from loraga.config.schema import Imitation, NotNegative, ReferencePolicy, RunConfig, SourceLoss, Text, key

_Metric = Literal["loss", "eval_loss", "accuracy", "eval_accuracy", "margin", "eval_margin"]
LOSS_KEYS = ("loss_type", "beta", "label_smoothing", "simpo_gamma", "sft_loss_ratio")
_SIMPO_BETA = 2.0  # SimPO's margin is a mean over tokens, and so far smaller than DPO's sum.


class DPOConfig(RunConfig):
    """Batch sizes, `eval_split` and `loraga_init_samples` count pairs."""

    sequences_in_a_row: ClassVar[int] = 2

    metric_for_best_model: _Metric | SourceLoss | None = key(None, "what makes a checkpoint the best; loss by default")

    loss_type: Literal["sigmoid", "ipo", "simpo", "orpo"] = key("sigmoid", "DPO's sigmoid loss, ipo, simpo or orpo")
    beta: Positive = key(0.1, f"weight of the margin in the loss; {_SIMPO_BETA:g} with simpo")
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = key(0.0, "share of the pairs that are taken to be swapped")
    simpo_gamma: NotNegative = key(0.5, "simpo: what beta x margin has to exceed")
    sft_loss_ratio: NotNegative = key(0.0, "weight of the chosen answers' cross-entropy; 1 with orpo")
    reference_policy: ReferencePolicy = key("start", "with init_adapter_path: that adapter, or the base model")
    rejected_field: Text | None = key(None, "column of the rejected answer, as tgt_field is the chosen one's; detected")

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        if self.loss_type == "simpo" and "beta" not in self.model_fields_set:
            self.__dict__["beta"] = _SIMPO_BETA
        if self.loss_type == "orpo" and "sft_loss_ratio" not in self.model_fields_set:
            self.__dict__["sft_loss_ratio"] = 1.0

    @property
    def imitation(self) -> Imitation:
        if not self.sft_loss_ratio:
            return "none"
        return "most" if self.loss_type == "orpo" else "some"

    @property
    def has_reference(self) -> bool:
        """Whether the loss compares the policy with a reference policy."""
        return self.loss_type in ("sigmoid", "ipo")

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.label_smoothing and self.loss_type not in ("sigmoid", "simpo"):
            yield f"loss_type: {self.loss_type} has no label_smoothing. Remove it, or use sigmoid or simpo."
        if self.text_field:
            yield "text_field is for rows without an answer. A pair's are named in tgt_field and rejected_field."
