#!/usr/bin/env bash
# Submits a config in the current folder as a Ray job, and follows its log.
# Ray takes the address from RAY_API_SERVER_ADDRESS, and the token from ~/.ray/auth_token.
set -euo pipefail
if (($# < 3)); then
  echo "Usage: $0 JOB_NAME CONFIG OUTPUT_DIR [KEY=VALUE]..." >&2
  exit 2
fi

exec ray job submit --submission-id "$1" --working-dir . \
  --runtime-env "$(dirname "$0")/runtime_env.yaml" \
  -- cohort train "$2" "output_dir=$3" "${@:4}"
