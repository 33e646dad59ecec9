"""The processes that run reward functions. They import the records, specs and `user_code`."""
