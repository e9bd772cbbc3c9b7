"""Tells a lack of memory, which passes, from a fault in a kernel, which stays."""

import torch

# Drivers, Triton and the CPU allocator raise a plain RuntimeError.
_SIGNS = ("out of memory", "out_of_memory", "can't allocate memory", "alloc_failed")


def is_out_of_memory(error: Exception) -> bool:
    message = str(error).lower()
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in message for sign in _SIGNS)
