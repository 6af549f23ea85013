"""`loraga init CONFIG` estimates the gradient and writes `<output_dir>/init/`."""

import sys

from loraga import console
from loraga.compat.imports import import_frameworks
from loraga.config.schema import RunConfig
from loraga.job.command import Command
from loraga.job.plan import Plan


class _InitCommand(Command):
    module = "loraga.init"

    def plan(self, config: RunConfig) -> Plan | None:
        if config.init_adapter_path:
            console.say("A run that goes on from init_adapter_path needs no init. Go on with `loraga sft`.")
            return None
        plan = Plan(config)
        stored = plan.request.find_stored(plan.output_dir / "init", overwrite=config.overwrite_output_dir)
        estimates = plan.request.sample is not None and (stored is None or config.overwrite_output_dir)
        if estimates or config.learning_rate == "auto":
            return plan
        plan.announce()
        if stored is None:
            console.say("lora_init is standard, so there is nothing to estimate. Go on with `loraga sft`.")
        else:
            console.say(f"Reusing {stored.path}: it already holds this init.")
        return None

    def run(self, plan: Plan) -> None:
        import_frameworks(mute=not plan.config.verbose)
        from loraga.job.run import started
        from loraga.job.start import initialize, tune

        with started(plan) as run:
            console.warn(*plan.sample_notes)
            run.start_rows()
            afresh = plan.config.overwrite_output_dir and plan.request.sample is not None
            initialize(run, plan.output_dir, afresh=afresh)
            if plan.config.learning_rate == "auto":
                tune(run, plan.output_dir, plan.sample)


main = _InitCommand.main

if __name__ == "__main__":
    sys.exit(main())
