"""Creates, updates and deletes CloudFormation stacks idempotently, from any state."""

import logging
import time
from dataclasses import dataclass
from importlib.resources import files

from spits_infra.run_spec import POLL_SECONDS
from spits_optimizer.provider import ProviderError
from spits_optimizer.providers.aws.clients import (
    AwsClient,
    AwsError,
    paginate_items,
    translate_aws_errors,
)

_UNUSABLE_STATUSES = ("ROLLBACK_COMPLETE", "ROLLBACK_FAILED", "DELETE_FAILED")
_SUCCESS_STATUSES = ("CREATE_COMPLETE", "UPDATE_COMPLETE")
_log = logging.getLogger("spits")


@dataclass(frozen=True)
class StackDescription:
    id: str
    status: str
    parameters: dict[str, str]
    outputs: dict[str, str]


def read_template(name: str) -> str:
    return (files("spits_infra.aws") / "templates" / name).read_text(encoding="utf-8")


class StackClient:
    def __init__(self, cloudformation: AwsClient) -> None:
        self._client = cloudformation

    def find_stack(self, name: str) -> StackDescription | None:
        """Return the stack, or None if it does not exist or its creation or deletion failed."""
        stack = self.wait_until_stable(name)
        return None if stack is None or stack.status in _UNUSABLE_STATUSES else stack

    def list_stack_names(self) -> list[str]:
        with translate_aws_errors("cloudformation:DescribeStacks"):
            stacks = paginate_items(self._client, "describe_stacks", "Stacks")
            return [stack["StackName"] for stack in stacks]

    def apply_template(
        self, name: str, template_name: str, parameters: dict[str, str]
    ) -> StackDescription:
        """Create or update the stack `name`, unless it is up to date, and wait for the result."""
        stack, body = self.wait_until_stable(name), read_template(template_name)
        if stack and stack.status in _UNUSABLE_STATUSES:
            self.delete_stack(name)
            stack = None
        if stack and stack.parameters == parameters and self._get_template_body(name) == body:
            return stack
        _log.info("%s the stack %s ...", "Updating" if stack else "Creating", name)
        create_or_update = self._client.update_stack if stack else self._client.create_stack
        try:
            with translate_aws_errors(f"cloudformation:{'Update' if stack else 'Create'}Stack"):
                create_or_update(
                    StackName=name,
                    TemplateBody=body,
                    Parameters=[
                        {"ParameterKey": key, "ParameterValue": value}
                        for key, value in parameters.items()
                    ],
                    Capabilities=["CAPABILITY_IAM"],
                )
        except AwsError as error:
            if stack and "No updates" in error.text:
                return stack
            raise
        stack = self.wait_until_stable(name)
        if stack is None or stack.status not in _SUCCESS_STATUSES:
            raise self._build_stack_error(name)
        return stack

    def delete_stack(self, name: str) -> None:
        if self.wait_until_stable(name):
            _log.info("Deleting the stack %s ...", name)
            with translate_aws_errors("cloudformation:DeleteStack"):
                self._client.delete_stack(StackName=name)
            if self.wait_until_stable(name):
                raise self._build_stack_error(name)

    def wait_until_stable(self, name: str) -> StackDescription | None:
        """Return the stack once no operation is in progress, or None if it does not exist."""
        while (stack := self._describe_stack(name)) and stack.status.endswith("_IN_PROGRESS"):
            time.sleep(POLL_SECONDS)
        return stack

    def _describe_stack(self, name: str) -> StackDescription | None:
        try:
            with translate_aws_errors("cloudformation:DescribeStacks"):
                [stack] = self._client.describe_stacks(StackName=name)["Stacks"]
        except AwsError as error:
            if "does not exist" in error.text:
                return None
            raise
        return StackDescription(
            id=stack["StackId"],
            status=stack["StackStatus"],
            parameters={
                parameter["ParameterKey"]: parameter.get("ParameterValue", "")
                for parameter in stack.get("Parameters", ())
            },
            outputs={
                output["OutputKey"]: output["OutputValue"] for output in stack.get("Outputs", ())
            },
        )

    def _get_template_body(self, name: str) -> object:
        with translate_aws_errors("cloudformation:GetTemplate"):
            return self._client.get_template(StackName=name)["TemplateBody"]

    def _build_stack_error(self, name: str) -> ProviderError:
        """Report the first failure of the latest operation. Later failures are its consequences."""
        cause = "CloudFormation reports no cause"
        with translate_aws_errors("cloudformation:DescribeStackEvents"):
            for event in paginate_items(  # newest first
                self._client, "describe_stack_events", "StackEvents", StackName=name
            ):
                reason = event.get("ResourceStatusReason", "")
                if event["ResourceStatus"].endswith("_FAILED"):
                    cause = f"{event['LogicalResourceId']}: {reason.rstrip('.')}"
                elif reason == "User Initiated":
                    break
        return ProviderError(f"The stack {name} failed. {cause}.")
