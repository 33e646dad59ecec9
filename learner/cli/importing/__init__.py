"""`cohort import`: other trainers' configs in Cohort's keys. Nothing in them is ever run."""
