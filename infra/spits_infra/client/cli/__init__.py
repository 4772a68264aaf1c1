"""`spits cloud`. Each command imports boto3, and the modules that need it, only when it runs."""

from collections.abc import Callable

from cyclopts import App

from spits_infra.client.cli import deploy_commands, run_commands, submit_commands

_COMMANDS: dict[str, Callable[..., None]] = {
    "deploy": deploy_commands.deploy_infrastructure,
    "run": submit_commands.run_job,
    "list": run_commands.list_runs,
    "status": run_commands.show_status,
    "logs": run_commands.show_logs,
    "fetch": run_commands.fetch_results,
    "resume": submit_commands.resume_run,
    "stop": run_commands.stop_run,
    "destroy": deploy_commands.destroy_infrastructure,
}

app = App(name="cloud", help="Run a job on EC2 spot instances, and download its outputs.")
for index, (name, command) in enumerate(_COMMANDS.items()):
    app.command(command, name=name, sort_key=index)
