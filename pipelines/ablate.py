"""`sparsevid ablate` as a script: python pipelines/ablate.py --output results."""

import sys

from sparsevid.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["ablate", *sys.argv[1:]]))
