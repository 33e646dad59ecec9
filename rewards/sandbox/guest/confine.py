"""Runs first under bubblewrap: gives up root, sets the limits, and stays as the init process."""

import os
import resource
import sys

if __name__ == "__main__":
    user, processes, memory, file_size = map(int, sys.argv[1:])
    del sys.argv[1:]
    # Changing the user would clear the signal that ends this process with its parent.
    if script := os.fork():
        while (ended := os.wait())[0] != script:
            pass
        os._exit(abs(os.waitstatus_to_exitcode(ended[1])))
    if user:
        os.setgroups([])
        os.setresgid(user, user, user)
        os.setresuid(user, user, user)
    for limit, value in {
        resource.RLIMIT_NPROC: processes,
        resource.RLIMIT_AS: memory,
        resource.RLIMIT_FSIZE: file_size,
        resource.RLIMIT_NOFILE: 128,
        resource.RLIMIT_CORE: 0,
    }.items():
        hard = resource.getrlimit(limit)[1]
        allowed = value if hard == resource.RLIM_INFINITY else min(value, hard)
        resource.setrlimit(limit, (allowed, allowed))
