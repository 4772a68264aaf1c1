"""Runs the agent of one instance. When it exits, for any reason, the boot script powers off."""

import logging
import os
from pathlib import Path

import cyclopts

from spits.errors import SpitsError
from spits_infra.agent.context import AgentContext
from spits_infra.agent.head import run_head_agent
from spits_infra.agent.worker import run_worker_agent
from spits_infra.run_spec import InstanceRole, ObjectKeys


def main(
    *,
    role: InstanceRole,
    bucket_name: str,
    run_id: str,
    attempt: int,
    root: Path,
    metadata_url: str,
) -> None:
    logging.basicConfig(format="%(asctime)s agent: %(message)s")
    logging.getLogger("spits").setLevel(logging.INFO)
    try:
        context = AgentContext(role, bucket_name, ObjectKeys(run_id, attempt), root, metadata_url)
        if role == "head":
            run_head_agent(context)
        else:
            run_worker_agent(context)
    except SpitsError as error:
        logging.getLogger("spits").error("%s", error)
        os._exit(1)
    os._exit(0)  # a download thread must not keep the instance running


cyclopts.run(main)
