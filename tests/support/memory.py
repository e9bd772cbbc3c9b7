import os
import subprocess
import sys

import pytest

SCRIPT = """
import pathlib, re, torch, sparsevid
def status(field):
    return int(re.search(field + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) * 1024
torch.manual_seed(0)
{setup}
before = status("VmRSS")
{call}
print(status("VmHWM") - before)
"""


def peak_growth(setup, call):
    """Bytes by which a new process's peak exceeds what it holds between `setup` and `call`."""
    if sys.platform != "linux":
        pytest.skip("reads the peak from /proc")
    # Unless this is set, glibc raises it and keeps freed tensors, tens of MB more in one run than in the next.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(2**17)}
    return int(subprocess.check_output([sys.executable, "-c", SCRIPT.format(setup=setup, call=call)], env=environment))
