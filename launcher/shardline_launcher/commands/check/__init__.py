"""`shardline check`: how a launch would go, from its flags, its variables and the model's small files."""

import os
from collections.abc import Sequence

from shardline_common.process.errors import LaunchError
from shardline_common.settings import Options
from shardline_launcher.commands.check.findings import Findings
from shardline_launcher.config import host
from shardline_launcher.config.model_set import settle_models
from shardline_launcher.config.plan import child_environment


def run(options: Options, notices: Sequence[str]) -> int:
    # The Hub's client reads its variables when it is imported.
    os.environ.update(child_environment(options, os.environ), HF_HUB_DISABLE_PROGRESS_BARS="1")
    findings = Findings(notices)
    try:
        from shardline_launcher.commands.check.dry_run import dry_run
        from shardline_launcher.commands.check.model_set import dry_run_set

        with findings.collecting_warnings(), findings.refusing():
            models = settle_models(options, os.environ)
            if models[0].node_rank == 0:
                _check_port(options, findings)
            if options.models:
                dry_run_set(models, os.environ, findings)
            else:
                dry_run(models[0], os.environ, findings)
    except KeyboardInterrupt:
        return 130
    print(findings.to_json() if options.json_output else findings.to_text())
    return 1 if findings.refusals or findings.failing_models else 0


def _check_port(options: Options, findings: Findings) -> None:
    try:
        host.check_port(options.hostname, options.port, "--port")
    except LaunchError as error:  # Only a notice, since the server that is being replaced may hold the port.
        findings.notices.append(str(error))
