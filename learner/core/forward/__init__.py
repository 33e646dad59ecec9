"""From a micro-batch to log-probs, on a prefix tree. Imports `objective` and `samples`."""
