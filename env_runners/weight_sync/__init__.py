"""Loading a model, and moving its tensors between processes. Imports only `rewards.base.errors`."""
