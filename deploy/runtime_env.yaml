# For a cluster whose nodes have Cohort installed. Keep tokens out: anyone who can list jobs
# can read this.
env_vars:
  # `ray job stop` would kill after 3 s, too soon to end an update and save.
  RAY_JOB_STOP_WAIT_TIME_S: "600"
  VLLM_NO_USAGE_STATS: "1"
excludes: [runs/]
