"""What ComfyUI loads when this repository lies in its custom_nodes folder."""

import importlib
import importlib.util
import sys
from pathlib import Path

import torch

if torch.__version__ < "2.8":
    raise ImportError(f"sparsevid needs torch 2.8 or later, and this ComfyUI has {torch.__version__}")

# ComfyUI names this module by its path, and Triton names kernels by their module. So the package gets its own name.
if "sparsevid" not in sys.modules:
    _spec = importlib.util.spec_from_file_location("sparsevid", Path(__file__).parent / "sparsevid" / "__init__.py")
    sys.modules["sparsevid"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["sparsevid"])

_node = importlib.import_module("sparsevid.comfyui")
NODE_CLASS_MAPPINGS = _node.NODE_CLASS_MAPPINGS
NODE_DISPLAY_NAME_MAPPINGS = _node.NODE_DISPLAY_NAME_MAPPINGS
