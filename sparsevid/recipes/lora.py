"""One LoRA, as `SOURCE[:SCALE][@EXPERT]`."""

import os
import re
from typing import NamedTuple

EXPERTS = {"high": "transformer", "low": "transformer_2"}  # by the noise levels that each serves


class Lora(NamedTuple):
    source: str
    scale: float = 1.0
    expert: str | None = None  # None is every one

    def __str__(self) -> str:
        return self.source + (f":{self.scale}" if self.scale != 1 else "") + (f"@{self.expert}" if self.expert else "")


def parse_lora(text: str) -> Lora:
    if os.path.exists(text):  # whatever its name holds
        return Lora(text)
    match = re.fullmatch(rf"(.+?)(?::(-?\d*\.?\d+(?:e-?\d+)?))?(?:@({'|'.join(EXPERTS)}))?", text, re.IGNORECASE)
    if not match:
        raise ValueError("lora must name a file, a folder or a hub id")
    return Lora(match[1], float(match[2] or 1), match[3] and match[3].lower())
