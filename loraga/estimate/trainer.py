"""The Trainer that estimates gradients and has no optimizer."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import paddle
from paddlenlp.trainer import Trainer

from loraga import console
from loraga.adapter.files import MANIFEST, Init
from loraga.adapter.inspect import describe_model
from loraga.adapter.live import apply, keep_base_under, keeps_base
from loraga.adapter.model import AdaptedModel
from loraga.adapter.records import Manifest
from loraga.adapter.request import InitRequest
from loraga.adapter.stock_repairs import repair_stock_routing
from loraga.config.method import LoRAGAConfig
from loraga.data.batches.rows import Sample
from loraga.errors import InputError, LoRAGAError
from loraga.estimate.accumulate import random_state_kept
from loraga.estimate.script_objective import ScriptObjective
from loraga.estimate.setup import Phases, Setup
from loraga.estimate.steps import create_init
from loraga.factors.methods import standard_factors
from loraga.objective import Objective
from loraga.parallel.layout import Layout
from loraga.parallel.passes import Passes
from loraga.parallel.placement import unwrap
from loraga.report.summary import describe_narrow


class LoRAGATrainer(Trainer):
    """Initializes a `LoRAModel` from the gradient of a sample, in whatever layout `args` sets up.

    It takes `Trainer`'s arguments and the batches that a `Trainer` would, so a language model's labels are
    already shifted. The loss is the mean over all of the sample's labels.
    """

    def __init__(self, *args: Any, loraga_config: LoRAGAConfig | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        keys = self.model.init_keys if isinstance(self.model, AdaptedModel) else {}
        self.loraga_config = loraga_config or LoRAGAConfig(**keys)
        if differing := [name for name, value in keys.items() if getattr(self.loraga_config, name) != value]:
            raise InputError(f"load_model() and loraga_config give different values for {differing[0]}. Keep one.")
        self._layout = Layout.current()

    def initialize(self) -> Init:
        """Set the factors, write `<output_dir>/init/` and return the init. Call it on every rank.

        If that folder holds the init for the same model, tokens, loss and settings, it is applied instead.
        If it holds another, this raises `InputError` unless `args.overwrite_output_dir` is set.
        """
        config, args, layout = self.loraga_config, self.args, self._layout
        with random_state_kept():
            objective = ScriptObjective(self, layout)
            objective.align_weights()
            spec, modules = describe_model(self.model, config.method, layout)
            with layout.all_or_raise():
                sample, code = None, None
                if config.init_path is None and config.method != "standard":
                    sample, code = objective.draw(self._sample_size(), args.seed), objective.code_digest()
            code = layout.gather(code)[0]  # A loss may hold its rank's number, but all ranks must decide alike.
            with layout.all_or_raise():
                request = InitRequest(spec, modules, config, args.seed, sample, code=code)
            narrow = describe_narrow(modules, spec.lora_rank, config.directions_needed(spec.lora_rank))
            if narrow:
                console.hint(f"{narrow}.")
            repair_stock_routing(self.model)
            return self.initialize_from(request, partial(self._setup, objective), lambda sample: objective)

    def _sample_size(self) -> int:
        """A command takes fewer rows than the default for a short run, and its init must serve a script too."""
        config, args, path = self.loraga_config, self.args, Path(self.args.output_dir, "init", MANIFEST)
        size = config.sample_size(args.per_device_train_batch_size, self._layout.replicas)
        stored = Manifest.read(path) if path.exists() and not args.overwrite_output_dir else None
        is_default = size == LoRAGAConfig.init_samples
        return min(size, len(stored.sample.rows)) if is_default and stored and stored.data_source else size

    def initialize_from(
        self,
        request: InitRequest,
        setup: Callable[[], Setup],
        objective_on: Callable[[Sample], Objective],
        *,
        afresh: bool = False,
    ) -> Init:
        """`initialize` for the commands, which bring their own batches and objective. It is no public API.

        `objective_on` gives the loss on the rows that were drawn, or on rollouts of them. It and `setup` are called
        only if there is a gradient to estimate. With `afresh`, a stored init is replaced even if it would fit.
        """
        args, layout, folder = self.args, self._layout, Path(self.args.output_dir) / "init"
        keep_base = keep_base_under(args, request.config.keep_base)
        layout.require_shared(folder.parent)
        with layout.all_or_raise():
            init = None if afresh else request.find_stored(folder, overwrite=args.overwrite_output_dir)
            keeps_base(self.model, (init or request).spec.method, keep_base)  # A bad setting fails before the work.
        if init is None and request.sample is not None:
            with random_state_kept():
                init = create_init(setup(), request, objective_on(request.sample), folder)
        elif init is None:  # The standard init follows from the seed alone.
            init = Init(request.spec, standard_factors(request.modules, request.spec.lora_rank, request.seed))
        apply(self.model, init, keep_base, layout)
        return init

    def _setup(self, objective: ScriptObjective) -> Setup:
        passes = Passes(unwrap(self.model), self._layout, self.autocast_smart_context_manager, objective.call)
        loss_scale = float(self.args.scale_loss) if self.do_grad_scaling else 1.0
        is_mixed = self.enable_autocast_context_manager and paddle.get_device() != "cpu"
        product_dtype = self.amp_dtype if is_mixed else "float32"
        return Setup(self.model, passes, objective.batcher, product_dtype, loss_scale, Phases(), self.args.disable_tqdm)

    def train(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise LoRAGAError("LoRAGATrainer has no optimizer. Call initialize(), then train with a Trainer.")

    create_optimizer = create_optimizer_and_scheduler = train
