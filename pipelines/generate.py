"""`sparsevid generate` as a script: python pipelines/generate.py "a red circle moving left"."""

import sys

from sparsevid.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["generate", *sys.argv[1:]]))
