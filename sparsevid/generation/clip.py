"""A video in memory, and writing it as MP4 or GIF."""

import wave
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import imageio.v2 as imageio
import imageio_ffmpeg
import numpy as np

from ..output.files import written_whole

SUFFIXES = (".mp4", ".gif")


@dataclass(frozen=True)
class Clip:
    frames: np.ndarray  # uint8 [frames, height, width, 3]
    fps: float
    sound: tuple[np.ndarray, int] | None = None  # [channels, samples] in -1..1, and the sample rate

    def save(self, path: Path) -> None:
        with written_whole(path) as draft:
            if draft.suffix == ".gif":
                imageio.mimwrite(draft, list(self.frames), duration=1000 / self.fps, loop=0)
            else:
                self._write_mp4(draft)

    def _write_mp4(self, path: Path) -> None:
        options: dict[str, Any] = {"fps": self.fps, "quality": 8, "macro_block_size": 2}
        if self.sound is not None:
            _write_wav(path.with_suffix(".wav"), *self.sound)
            options.update(audio_path=str(path.with_suffix(".wav")), audio_codec="aac")
        imageio.mimwrite(path, list(self.frames), **options)
        # imageio does not check how ffmpeg ended, so a full disk would pass for success.
        if imageio_ffmpeg.count_frames_and_secs(path)[0] < len(self.frames):
            raise OSError("ffmpeg wrote only part of the video: is the disk full?")


def side_by_side(*videos: np.ndarray) -> np.ndarray:
    return np.concatenate(videos, axis=2)


def _write_wav(path: Path, samples: np.ndarray, rate: int) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((len(samples), 2, rate, 0, "NONE", ""))
        file.writeframes((samples.T.clip(-1, 1) * 32767).astype("<i2").tobytes())
