"""Everything that needs a GPU, in one run from a bare checkout: the tests, the tile sweep and the benchmarks.

    python pipelines/gpu_check.py OUTPUT_FOLDER

It needs torch, triton and pytest. Each part writes its own file, and is stopped at its own time limit, so the
whole takes under eight minutes and a part that fails does not lose the others.
"""

import argparse
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
TESTS = ["-m", "pytest", "-q", "-m", "gpu", "tests/ops/test_triton.py", "tests/ops/test_varlen.py"]
TEST_SECONDS = 150
# (suite, tokens, seconds allowed)
BENCHMARKS = (
    ("kernel", 118806, 70),
    ("kernel", 32760, 55),
    ("attention", 118806, 40),
    ("attention", 32760, 35),
    ("tiles", 32760, 120),
)


def run(arguments: list[str], seconds: int) -> bool:
    print("$ python", *arguments, flush=True)
    try:
        return subprocess.run([sys.executable, *arguments], cwd=ROOT, timeout=seconds, check=False).returncode == 0
    except subprocess.TimeoutExpired:
        print(f"stopped after {seconds} s", flush=True)
        return False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output.resolve()
    import torch

    if not torch.cuda.is_available():
        parser.error("torch sees no CUDA GPU")
    output.mkdir(parents=True, exist_ok=True)
    passed = [run([*TESTS, f"--junitxml={output / 'tests.xml'}"], TEST_SECONDS)]
    for suite, tokens, seconds in BENCHMARKS:
        size = ["--tokens", str(tokens), "--sparsity", "0.5", "0.9", "--csv", str(output / f"{suite}-{tokens}.csv")]
        passed.append(run(["-m", "sparsevid", "bench", suite, "--device", "cuda", *size], seconds))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
