"""Keeps a vLLM server's weights those of the policy. The first process writes them where the server can read them."""

import shutil
from http import HTTPStatus
from pathlib import Path
from secrets import token_hex

from loraga import console
from loraga.adapter.files import Adapter
from loraga.adapter.layers import applied_init
from loraga.adapter.live import collect_adapter
from loraga.base.checkpoint import Checkpoint
from loraga.errors import InputError, LoRAGAError
from loraga.export.formats import LEAST_KEPT, write_merged_weights
from loraga.export.peft import VLLM_RANKS, vllm_rank, write_peft_factors
from loraga.factors.methods import standard_factors
from loraga.job.engines import holds_engine
from loraga.job.run import Run
from loraga.rollout.vllm import ServerError, VLLMEngine, Weights
from loraga.storage import writing
from loraga.tensor_file import FLOAT_DTYPES
from trainer.rl.plan import RLPlan


class SharedServer:
    """One server answers all data replicas, each of which has a client on its first process."""

    def __init__(self, run: Run, plan: RLPlan) -> None:
        """Call it on every rank. The server then holds the base model, and nothing of an earlier run."""
        self._run, self._plan, self._layout = run, plan, run.layout
        self._sends_adapter = plan.config.rollout_refit == "adapter"
        self._folder = plan.output_dir.resolve() / ".rollout"
        self._name, self._refits = f"loraga-{self._layout.gather(token_hex(4))[0]}", 0
        self.client: VLLMEngine | None = None
        with self._layout.all_or_raise():
            if holds_engine(self._layout):
                self.client = plan.connect()
            if self._layout.is_first:
                self._base = Checkpoint(plan.base_folder, algorithm=plan.config.weight_quantize_algo)
                try:
                    self._clear()
                    self._merged_dtype = None if self._sends_adapter else self._server_dtype()
                except ServerError as error:
                    raise self._explained(error) from None

    def _server_dtype(self) -> str:
        """Merging in the server's own dtype rounds once, and here, where the loss can be measured."""
        assert self.client is not None
        dtype = self.client.weight_dtype()
        if dtype is None:
            console.warn(
                "the vLLM server doesn't tell its dtype at /server_info, so it gets float32. If it runs in 16 bits, "
                "only gen_kl_error will show what it rounds away."
            )
        return dtype or "float32"

    def refit(self) -> None:
        """Send the present policy. Call it on every rank, once that rank's own rollouts have come back.

        Collecting the adapter involves every rank, so no replica is still sampling when the weights are replaced.
        """
        self._refits += 1
        name = f"{self._name}-{self._refits}"
        weights = Weights(name, str(self._folder / name), self._sends_adapter)
        has_started = applied_init(self._run.model) is not None
        adapter = collect_adapter(self._run.model, self._layout, self._folder) if has_started else self._no_update()
        with self._layout.all_or_raise():
            if self._layout.is_first:
                self._send(adapter, weights)
        if self.client:
            self.client.weights = weights

    def repeat_refit(self) -> None:
        """Have the server read the last refit's files again, since a restart loses them. Call it on every rank."""
        with self._layout.all_or_raise():
            if self._layout.is_first and (client := self.client) and (weights := client.weights):
                client.retrying(lambda: client.load(weights))

    def _no_update(self) -> Adapter:
        """An adapter that changes nothing, with the modules and the rank of those to come."""
        spec, modules = self._plan.request.spec, self._plan.request.modules if self._layout.is_first else {}
        factors = standard_factors(modules, spec.lora_rank, seed=0)
        return Adapter(spec, factors, factors if spec.method == "lora_ga" else None)

    def _send(self, adapter: Adapter, weights: Weights) -> None:
        client, folder, lora_rank = self.client, Path(weights.path), 0
        assert client is not None
        with writing(folder):
            folder.mkdir(parents=True)
        if self._merged_dtype:
            self._write_merged(adapter, folder, self._merged_dtype)
        else:
            lora_rank = write_peft_factors(adapter, self._base, folder, None)["r"]

        def replace_weights() -> None:
            client.load(weights)
            client.unload_adapters(self._folder, keep=weights.name)

        client.weights = None  # A retry has no use for the earlier ones.
        if self._refits > 1:
            client.retrying(replace_weights)
        else:  # A refusal of the first is a mistake in how the server was started.
            try:
                replace_weights()
            except ServerError as error:
                raise self._explained(error, lora_rank) from None
        for old in set(self._folder.iterdir()) - {folder}:
            shutil.rmtree(old, ignore_errors=True)

    def _write_merged(self, adapter: Adapter, folder: Path, dtype: str) -> None:
        _, rounding = write_merged_weights(adapter, self._base, folder, FLOAT_DTYPES[dtype], quiet=True)
        # What float32 loses is too small for the trainer's own arithmetic as well.
        if dtype != "float32" and rounding.survived < LEAST_KEPT:
            raise InputError(
                f"the vLLM server's {dtype} weights would keep only {rounding.survived:.0%} of the policy's update. "
                "Set rollout_refit: adapter, or start the server with --dtype float32."
            )

    def _explained(self, error: ServerError, lora_rank: int = 0) -> LoRAGAError:
        """`error`, with what to change about the server."""
        text = str(error)
        fitting = vllm_rank(lora_rank)
        lora_flags = f"--enable-lora --max-lora-rank {fitting}"
        if error.status is None:
            return error
        if fitting is None:
            remedy = (
                f"The adapter that it gets has rank {lora_rank}, and it takes {VLLM_RANKS[-1]} at most. "
                "Lower lora_rank, or set rollout_refit: merged."
            )
        elif error.status == HTTPStatus.NOT_FOUND and str(self._folder) not in text:
            needed = f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and {lora_flags}"
            remedy = f"Start it with {needed if self._sends_adapter else 'VLLM_SERVER_DEV_MODE=1'}."
        elif "max_lora_rank" in text or "LoRA is not enabled" in text:
            remedy = f"Start it with {lora_flags}."
        elif "target modules" in text:
            remedy = "It can't adapt some of target_modules. Leave those out, or set rollout_refit: merged."
        else:
            remedy = f"It must run the same model, and see {self._folder} under that path."
            remedy += f" It also needs {lora_flags}." if lora_rank else ""
        return InputError(f"the vLLM server can't take this run's weights. {remedy}\n{text}")

    def _clear(self) -> None:
        """Remove this run's weights from the server and the disk, and those that a killed run left in `output_dir`."""
        assert self.client is not None
        try:
            self.client.unload_adapters(self._folder)
            if not self._sends_adapter:
                self.client.restore_base()
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)

    def close(self) -> None:
        """Leave the server as it was found. This involves no other rank."""
        if self.client:
            self.client.close()
        if self._layout.is_first:
            try:
                self._clear()
            except LoRAGAError as error:
                console.warn(f"the vLLM server may still hold this run's weights, since {error}")
