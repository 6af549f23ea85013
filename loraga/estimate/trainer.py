"""The Trainer that estimates gradients and has no optimizer."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import paddle
from paddle.distributed import fleet
from paddlenlp.trainer import Trainer

from loraga import console
from loraga.adapter.files import Init, write_init
from loraga.adapter.inspect import describe_model
from loraga.adapter.live import apply, keep_base_under, keeps_base
from loraga.adapter.request import InitRequest
from loraga.compat.routing import repair_stock_routing
from loraga.config.method import LoRAGAConfig
from loraga.data.examples import IGNORE
from loraga.data.sample import Sample
from loraga.errors import InputError, LoRAGAError, abbreviate, raise_problems
from loraga.estimate.gradients import ExactGradient, Gradient, SketchedGradient, TestMatrices
from loraga.estimate.measure import Phases
from loraga.estimate.solve import solve_module
from loraga.estimate.stock_batches import StockBatches
from loraga.estimate.taps import Tap, random_state_kept, tapped
from loraga.factors import methods
from loraga.model.names import expert_index
from loraga.parallel.assemble import assemble
from loraga.parallel.layout import Layout
from loraga.parallel.passes import Batch, Passes
from loraga.parallel.placement import FACTORS, Placement, Target, find_targets, unwrap


class LoRAGATrainer(Trainer):
    """Initializes a `LoRAModel` from the gradient of a sample, in whatever layout `args` sets up.

    It takes `Trainer`'s arguments and the batches that a `Trainer` would, so the collator's labels are
    already shifted. The loss is the cross-entropy summed over the sample's labels, over their count.
    """

    _routes_padding = True  # as a model's own forward pass does

    def __init__(self, *args: Any, loraga_config: LoRAGAConfig | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.criterion is not None:
            raise InputError("LoRAGATrainer takes no criterion: it estimates the gradient of the cross-entropy")
        self.loraga_config = loraga_config or LoRAGAConfig()
        self._layout = Layout.current()
        self._phases = Phases()

    def initialize(self) -> Init:
        """Set the factors, write `<output_dir>/init/` and return the init. Call it on every rank.

        If that folder holds the init for the same model, tokens and settings, it is applied instead. If
        it holds another, this raises `InputError` unless `args.overwrite_output_dir` is set.
        """
        folder = Path(self.args.output_dir) / "init"
        keep_base = keep_base_under(self.args, self.loraga_config.keep_base)
        with random_state_kept():
            self._layout.require_shared(folder.parent)
            request = self._request()
            with self._layout.all_or_raise():
                init = self._stored(request, folder)
                keeps_base(self.model, (init or request).spec.method, keep_base)
            repair_stock_routing(self.model)
            init = init or self._create(request, folder)
            apply(self.model, init, keep_base, self._layout)
        if init.spec.method == "lora_ga":
            self._remind()
        return init

    def _remind(self) -> None:
        console.say(
            "LoRA-GA is applied. A stock Trainer's checkpoints and save_pretrained() hold factors that are wrong "
            "without init/. Use loraga.save_adapter(), or convert them with python -m loraga.export."
        )

    def train(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise LoRAGAError("LoRAGATrainer has no optimizer. Call initialize(), then train with a Trainer.")

    create_optimizer = create_optimizer_and_scheduler = train

    def _request(self) -> InitRequest:
        spec, modules = describe_model(self.model, self.loraga_config.method, self._layout)
        config, args = self.loraga_config, self.args
        with self._layout.all_or_raise():
            sample = None
            if config.init_path is None and config.method != "standard":
                size = config.sample_size(args.per_device_train_batch_size, self._layout.replicas)
                sample = self._data.sample(size, args.seed)
            return InitRequest(spec, modules, config, args.seed, sample)

    def _stored(self, request: InitRequest, folder: Path) -> Init | None:
        return request.find_stored(folder, overwrite=self.args.overwrite_output_dir)

    @cached_property
    def _data(self) -> StockBatches:
        dataset = self.train_dataset
        if hasattr(dataset, "remove_columns") and hasattr(dataset, "__len__"):  # from the `datasets` library
            dataset = self._remove_unused_columns(dataset)
        return StockBatches(dataset, self.data_collator, self.args.per_device_train_batch_size, self._layout)

    def _batches(self, sample: Sample, parts: Sequence[slice]) -> list[list[Batch]]:
        """This replica's micro-batches for each part of the sample."""
        return [self._data.batches(part) for part in parts]

    def _summed_loss(self, logits: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
        with paddle.amp.auto_cast(False):
            logits, labels = logits.astype("float32"), labels.astype("int64").unsqueeze(-1)
            if self._layout.tp_degree > 1 and logits.shape[-1] != self.model.config.vocab_size:
                return fleet.meta_parallel.ParallelCrossEntropy(ignore_index=IGNORE)(logits, labels).sum()
            return paddle.nn.functional.cross_entropy(logits, labels, ignore_index=IGNORE, reduction="sum")

    def _create(self, request: InitRequest, folder: Path) -> Init:
        if request.sample is None:  # the standard init needs no gradient, and the seed is all there is to store
            return Init(request.spec, methods.standard_factors(request.modules, request.spec.lora_rank, request.seed))

        layout = self._layout
        passes = Passes(unwrap(self.model), self.autocast_smart_context_manager)
        # Float16 gradients underflow without a loss scale, and overflow with too large a one.
        loss_scale = float(self.args.scale_loss) if self.do_grad_scaling else 1.0
        with self._phases.measure("estimate"):
            while (estimate := self._estimate(request, passes, loss_scale)) is None:
                loss_scale = max(1.0, loss_scale / 16)
                console.say(f"The gradient overflowed. Estimating again with loss scale {loss_scale:g}.")
        taps, halves, findings = estimate
        tokens = findings.pop("tokens")

        pieces, modules = [], {}
        hidden = self.args.disable_tqdm
        with self._phases.measure("svd"), console.progress("SVD", len(taps), "module", hidden=hidden) as bar:
            while taps:  # each gradient is freed once it is solved
                tap = taps.pop(0)
                name = tap.target.name
                pair, module = solve_module(name, tap.gradient, halves.pop(0), request)
                if layout.tp_rank == 0 and layout.has_first_copy(tap.target.weight):
                    modules[name] = module | {"tokens": tokens[name]}
                    pieces += [(Placement(f"{name}.{w}", f.shape), f) for w, f in zip(FACTORS, pair, strict=True)]
                bar.update()
        for others in layout.gather(modules):
            modules |= others
        _check_ranks(modules)

        findings |= {"modules": {name: modules[name] for name in request.modules}}
        findings["processes"] = layout.gather(
            {"stage": layout.stage, **findings.pop("state"), "phases": dict(self._phases)}
        )
        factors = assemble(pieces, layout, folder)
        with layout.all_or_raise():
            if layout.is_first:
                write_init(folder, factors, request.manifest() | findings)
        return Init.load(folder)

    def _estimate(
        self, request: InitRequest, passes: Passes, loss_scale: float
    ) -> tuple[list[Tap], list[paddle.Tensor], dict[str, Any]] | None:
        """The filled taps, each one's probe after half the sample, and figures. None after an overflow."""
        assert request.sample is not None
        layout, label_count, middle = self._layout, request.sample.label_count, len(request.sample.rows) // 2
        matrices = TestMatrices(request.seed)
        taps = []
        for target in find_targets(self.model):
            padded = self._routes_padding and expert_index(target.name) is not None
            taps.append(Tap(target, self._gradient(target, matrices), loss_scale, padded=padded))
        with layout.all_or_raise():
            first, second = self._batches(request.sample, [slice(middle), slice(middle, None)])
        losses = []

        def loss(output: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
            share = self._summed_loss(output, labels) / label_count
            losses.append(share.detach())
            return share * loss_scale

        bar = console.progress("Estimating gradients", len(first + second), "batch", hidden=self.args.disable_tqdm)
        with bar, tapped(self.model, taps):
            halves = passes.run_around(first, lambda: [tap.gradient.probe() for tap in taps], second, loss, bar.update)

        tokens: Counter[str] = Counter()
        broken: set[str] = set()
        own = [(tap.target.name, tap.tokens if layout.tp_rank == 0 else 0, tap.gradient.is_finite()) for tap in taps]
        for report in layout.gather(own):
            tokens.update({name: count for name, count, _ in report})
            broken.update(name for name, _, finite in report if not finite)
        if idle := [name for name in request.modules if not tokens[name] and expert_index(name) is None]:
            raise InputError(
                f"no gradient reached {abbreviate(idle)}: the loss never calls them. Leave them out of target_modules."
            )
        if broken and loss_scale > 1:
            return None
        if broken:
            names = [name for name in request.modules if name in broken]
            raise LoRAGAError(
                f"the gradient is NaN or infinite in {abbreviate(names)}. Check the weights and the data."
            )
        (mean,) = layout.sum_over_world([float(sum(losses)) if layout.tp_rank == 0 else 0.0])
        kept = [*halves, *(tensor for tap in taps for tensor in tap.gradient.state)]
        state = matrices.byte_count + 4 * sum(int(tensor.size) for tensor in kept)
        return taps, halves, {"loss": mean, "tokens": tokens, "state": {"gradient_bytes": state}}

    def _gradient(self, target: Target, matrices: TestMatrices) -> Gradient:
        config, weight = self.loraga_config, target.weight
        partial = weight.axis is not None or bool(getattr(self.model.config, "sequence_parallel", False))
        if config.estimator == "sketch":
            width = config.sketch_columns(target.layer.r)
            return SketchedGradient(weight, self._layout, matrices, partial=partial, width=width)
        return ExactGradient(weight, self._layout, matrices, partial=partial, offload=config.gradient_offload)


def _check_ranks(modules: dict[str, dict[str, Any]]) -> None:
    """An expert may go short of tokens, which the summary reports. Any other module should not."""
    modules = {name: module for name, module in modules.items() if expert_index(name) is None}
    zero = [name for name, module in modules.items() if not np.any(module["singular_values"])]
    raise_problems([f"the gradient of {abbreviate(zero)} is zero. Leave them out of target_modules."] if zero else [])
    if short := [name for name, module in modules.items() if module["completed_directions"]]:
        console.warn(
            f"the sample gives too few gradient directions for {abbreviate(short)}, so seeded ones complete them. "
            "Raise loraga_init_samples."
        )
