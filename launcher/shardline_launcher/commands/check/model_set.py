"""`shardline check --models`: the plan for the set's memory, and then each model's own check within its part."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from shardline_common.process.errors import LaunchError
from shardline_common.settings import Options
from shardline_launcher.commands.check.dry_run import dry_run
from shardline_launcher.commands.check.findings import Findings
from shardline_launcher.commands.check.memory import show
from shardline_launcher.config import host
from shardline_launcher.config.memory_plan import Demand, memory_for, plan_memory
from shardline_launcher.prepare import checks


def dry_run_set(settled: Sequence[Options], environment: Mapping[str, str], findings: Findings) -> None:
    options = settled[0]
    models = {model.model_names[0]: model for model in settled}
    demands = []
    for model in models.values():
        gpus = host.gpus_for(model, environment)
        # As in a launch, a model without files gets no memory. Its own check reports the cause.
        with host.runtime_directory(options.shard_uds_path) as directory, suppress(LaunchError):
            resolved = checks.resolve(model, directory, host.runs_on_cpu(model, gpus))
            demands.append(Demand.of(model, resolved.with_sizes(model), gpus))

    at_once = min(options.max_loaded_models or len(models), len(models))
    findings.facts["Models"] = f"{len(models)}, of which up to {at_once} are loaded at once"
    for on_cpu, label in ((True, "Memory"), (False, "GPU")):
        if any(demand.on_cpu == on_cpu for demand in demands):
            findings.facts[label] = f"{show(memory_for(demands, on_cpu))} for all of them"
    with findings.refusing():
        models |= {model.model_names[0]: model for model in plan_memory(demands)}

    for name, model in models.items():
        own = findings.models[name] = Findings(())
        with own.collecting_warnings(), own.refusing():
            dry_run(model, environment, own)
        own.facts.pop("Memory", None)
        if not own.refusals:
            own.facts["Loads"] = "on first use" if model.loads_on_demand else "at the start"
