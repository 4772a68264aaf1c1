#!/bin/bash
shutdown -P +10 --no-wall # only the agent postpones this, while its run lease is renewed
set -euo pipefail

# Each @NAME@ is replaced by a quoted value. Anyone who can describe the instance can read them.
role=@ROLE@ region=@REGION@ bucket=@BUCKET@ run_id=@RUN@ attempt=@ATTEMPT@
python=@PYTHON@ wheel=@WHEEL@

root=${SPITS_ROOT:-}
state_directory=$root/var/lib/spits
metadata_url=${AWS_EC2_METADATA_SERVICE_ENDPOINT:-http://169.254.169.254}
instance_id=unknown
export HOME=$root/root AWS_DEFAULT_REGION=$region
# By default the role's credentials get one request with a 1 s timeout, too little under load.
export AWS_METADATA_SERVICE_NUM_ATTEMPTS=5 AWS_METADATA_SERVICE_TIMEOUT=5

power_off() {
  echo "The boot script has ended with status $?. Powering off." || true
  tail -c 1000000 "$state_directory/log" |
    timeout 20 aws s3 cp --only-show-errors - "s3://$bucket/logs/$run_id/$attempt-$role-$instance_id.log" || true
  shutdown -P now --no-wall
}
trap power_off EXIT

mkdir -p "$state_directory" "$HOME" "$root/var/lib/cloud/scripts/per-boot"
cd "$state_directory"
exec >>log 2>&1

# A reboot cancels the shutdown timer, and does not run this script again.
printf '#!/bin/sh\nshutdown -P now\n' >"$root/var/lib/cloud/scripts/per-boot/spits.sh"
chmod +x "$root/var/lib/cloud/scripts/per-boot/spits.sh"

token=$(curl -fsS --retry 5 -m 5 -X PUT -H 'X-aws-ec2-metadata-token-ttl-seconds: 60' \
  "${metadata_url%/}/latest/api/token")
instance_id=$(curl -fsS --retry 5 -m 5 -H "X-aws-ec2-metadata-token: $token" \
  "${metadata_url%/}/latest/meta-data/instance-id")

for file in "$wheel" agent.txt constraints.txt; do
  aws s3 cp --only-show-errors "s3://$bucket/start/$run_id/$attempt/$file" "$file"
done
if ! command -v uv >/dev/null; then
  python3 -m venv installer
  installer/bin/pip install --quiet --no-compile uv==0.14.0
  PATH=$PATH:$state_directory/installer/bin
fi
uv venv --quiet --python "$python" venv
export VIRTUAL_ENV=$state_directory/venv PATH=$state_directory/venv/bin:$PATH
uv pip install --quiet --requirement agent.txt --constraint constraints.txt
uv pip install --quiet --no-deps "./$wheel"

python -P -m spits_infra.agent --role "$role" --bucket-name "$bucket" --run-id "$run_id" \
  --attempt "$attempt" --root "$root/" --metadata-url "${metadata_url%/}"
