"""Shared architectures, environments, and input and output. Losses and updates are in the scripts.

PyTorch reads these variables as it loads, so every module imports `common` before `torch`.
"""

import ctypes
import os
import platform

# Shorten the spin-wait of idle OpenMP threads, which otherwise takes cores from the environments.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")
# A batch of frames is megabytes of new memory. On Linux, huge pages avoid most of its page faults.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
# glibc returns each freed batch to the kernel, which must zero it again: 7% of an Atari iteration.
if platform.libc_ver()[0] == "glibc":
    ctypes.CDLL(None).mallopt(-1, 2**30)  # M_TRIM_THRESHOLD
    ctypes.CDLL(None).mallopt(-3, 2**27)  # M_MMAP_THRESHOLD
