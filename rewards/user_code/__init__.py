"""Loading users' files, and sending their code by value. Imports only `rewards.errors`."""
