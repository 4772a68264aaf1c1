"""Cloud runs of an app with S3 inputs, and of a script that uses the Python API and EFS."""

import pickle
from pathlib import Path

import pytest

from spits_apps.ncrs.synthetic import Plane, Survey
from tests.cloud.fake_region import poll_until, wait_for_exit
from tests.optimizer.aws_mock import REGION

SCRIPT = """
# /// script
# dependencies = ["spits", "jinja2>=3"]
# ///
import dataclasses, os
import jinja2, spits

@dataclasses.dataclass
class Greeting:
    text: str

names = spits.Input("names.txt")

def greet(number):
    name = names.read_text().split()[number]
    return Greeting(jinja2.Template("{{ a }} {{ b }}").render(a=os.environ["WORD"], b=name))

greetings = list(spits.map(greet, range(3), fleet="fleet.toml"))
assert greetings == [Greeting(f"hello {name}") for name in ("ant", "bee", "cat")], greetings

class Sizes(spits.Job):
    def __init__(self, directory: spits.Input):
        self.files = sorted(directory.iterdir())
    def tasks(self):
        return self.files
    def work(self, file):
        return file.name, len(file.read_text()), open(os.environ["VIRTUAL_ENV"] + "/marker").read()
    def begin(self):
        self.sizes = set()
    def commit(self, file, size):
        self.sizes.add(size)
    def finish(self):
        return spits.Report(f"In {os.getcwd()}", {"sizes": self.sizes})

report = spits.run(Sizes("efs://data"), fleet="fleet.toml")
assert report == spits.Report(f"In {os.getcwd()}", {"sizes": {("a.txt", 5, "by setup")}}), report
"""


@pytest.mark.long
def test_ncrs_with_s3_input_matches_local_run(client):
    Survey(events=(Plane(300, 6),), midpoint_count=7, sample_count=120).write_segy(Path("line.sgy"))
    s3 = client.aws.create_client("s3")
    s3.create_bucket(Bucket="surveys")
    s3.upload_file("line.sgy", "surveys", "north sea/line.sgy")
    job = ("ncrs", "s3://surveys/north sea/line.sgy", "-o", "out")
    client.sandbox.start_spits(*job).assert_usage_error("is a URL")
    client.deploy_stacks(s3_read="s3://surveys/north sea")
    client.region.start_lambda()
    summary = wait_for_exit(client.start_job(*job, "--json")).summary
    assert summary["result"]["picture"] == str(Path("out/sections.png").absolute())
    finish_value = pickle.loads(Path("spits-runs", summary["run"], "finish.pickle").read_bytes())
    assert finish_value.keys() == summary["result"].keys()
    [worker] = client.region.list_launched("worker")
    poll_until(lambda: worker.ended_by)
    assert "numba" in worker.packages and "matplotlib" not in worker.packages
    client.sandbox.start_spits("ncrs", "line.sgy", "-o", "local").assert_exit_status()
    for name in ("stack", "coherence", "velocity", "angle", "curvature"):
        assert Path(f"out/{name}.sgy").read_bytes() == Path(f"local/{name}.sgy").read_bytes()
    assert not client.aws.list_running_instances()


@pytest.mark.long
def test_python_api_with_inline_dependencies_setup_and_efs(client):
    ec2, efs = client.aws.ec2, client.aws.create_client("efs")
    zone_filter = {"Name": "availability-zone", "Values": [f"{REGION}b"]}
    efs_id = efs.create_file_system(CreationToken="t")["FileSystemId"]
    group_id = ec2.create_security_group(GroupName="nfs", Description="nfs")["GroupId"]
    subnet_id = ec2.describe_subnets(Filters=[zone_filter])["Subnets"][0]["SubnetId"]
    efs.create_mount_target(FileSystemId=efs_id, SubnetId=subnet_id, SecurityGroups=[group_id])
    client.sandbox.write_file(client.region.directory / "efs" / efs_id / "data/a.txt", "12345")
    client.deploy_stacks(
        efs=efs_id, env={"WORD": "hello"}, setup=["printf 'by setup' > venv/marker"]
    )
    [rule] = ec2.describe_security_groups(GroupIds=[group_id])["SecurityGroups"][0]["IpPermissions"]
    assert rule["FromPort"] == 2049 and not rule["IpRanges"]

    client.region.start_lambda()
    client.sandbox.write_file("names.txt", "ant bee cat")
    client.sandbox.write_file("script.py", SCRIPT)
    command = client.sandbox.start_python("script.py", env=client.environment)
    wait_for_exit(command)
    assert not client.aws.list_running_instances()
    launches = [fields for action, fields in client.aws.requests if action == "RunInstances"]
    assert {fields["NetworkInterface.1.SubnetId"] for fields in launches} == {subnet_id}
