"""`loraga eval` scores a run's adapter, or its base model, as the run itself does. It trains and replaces nothing."""

from pathlib import Path

from loraga.config.distill import DistillConfig
from loraga.config.dpo import DPOConfig
from loraga.config.loading import read_arguments
from loraga.config.rl import PPOConfig, RLConfig
from loraga.config.schema import RunConfig
from loraga.errors import InputError
from loraga.job.any_config import check_any_config
from loraga.job.command import Command
from loraga.job.plan import Plan
from loraga.job.starting_adapter import StartingAdapter
from trainer.distill import DistillCommand
from trainer.dpo.command import DPOCommand
from trainer.rl.command import RLCommand
from trainer.sft import SFTCommand


class _EvalCommand(Command):
    module = "trainer.eval"

    def read_config(self, argv: list[str]) -> RunConfig:
        # A checkpoint that the config's file names is where the run started, and not its result.
        values = read_arguments(argv, PPOConfig, ignored_in_file=["resume_from_checkpoint", "do_eval"])
        if "model_name_or_path" not in values:
            raise InputError("eval needs the run's config for its model and data: loraga eval CONFIG [--adapter DIR]")
        values |= {"do_train": False, "overwrite_output_dir": False}
        adapter = values.pop("adapter", None)
        if adapter not in (None, "none"):
            folder = Path(str(adapter)).expanduser()
            values["resume_from_checkpoint"] = str(folder / "adapter" if (folder / "adapter").is_dir() else folder)
        config = check_any_config(values)
        if adapter == "none":
            if config.output_dir:  # A folder without an adapter gives the base model's scores.
                config = config.with_keys(output_dir=f"{config.output_dir}/base")
            # The base is prompted as the run is, perhaps with the template of init_adapter_path.
            config = StartingAdapter.open(config)[0].with_keys(init_adapter_path=None)
        return config

    def plan(self, config: RunConfig) -> Plan | None:
        return _training_command(config).plan(config)

    def run(self, plan: Plan) -> None:
        _training_command(plan.config).run(plan)


def _training_command(config: RunConfig) -> Command:
    if isinstance(config, DPOConfig):
        return DPOCommand()
    if isinstance(config, DistillConfig):
        return DistillCommand()
    return RLCommand() if isinstance(config, RLConfig) else SFTCommand()


main = _EvalCommand.main
