"""Which blocks to compute: token order, frame, block scores and `sabi`. Nothing here knows about diffusers."""

from .frame import Frame, auto_frame
from .select import select_sabi

__all__ = ["Frame", "auto_frame", "select_sabi"]
