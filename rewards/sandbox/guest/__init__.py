"""The scripts that run inside a sandbox. They import only each other and the standard library.

A script starts for every program, so each avoids slow imports, such as those of `json` and `re`.
"""
