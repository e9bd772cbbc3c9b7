"""A video in memory, and writing it as MP4 or GIF."""

import subprocess
import wave
from dataclasses import dataclass
from pathlib import Path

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
            self.write(draft)

    def write(self, path: Path) -> None:
        if path.suffix == ".gif":
            path.write_bytes(imageio.mimwrite("<bytes>", list(self.frames), "GIF", duration=1000 / self.fps, loop=0))
        else:
            self._write_mp4(path)

    def _write_mp4(self, path: Path) -> None:
        """Not through imageio, which does not check how ffmpeg ended, so that a full disk passes for success."""
        _, height, width, _ = self.frames.shape
        inputs = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{width}x{height}", "-r", str(self.fps), "-i", "-"]
        if self.sound is not None:
            _write_wav(path.with_suffix(".wav"), *self.sound)
            inputs += ["-i", str(path.with_suffix(".wav")), "-c:a", "aac"]
        encoding = ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-c:v", "libx264", "-crf", "10", "-pix_fmt", "yuv420p"]
        command = [imageio_ffmpeg.get_ffmpeg_exe(), "-y", "-v", "error", *inputs, *encoding, str(path)]
        ended = subprocess.run(command, input=self.frames.tobytes(), capture_output=True)
        if ended.returncode or ended.stderr:
            cause = ended.stderr.decode(errors="replace").strip().partition("\n")[0] or f"status {ended.returncode}"
            raise OSError(f"ffmpeg could not write the whole video ({cause}): is the disk full?")


def side_by_side(*videos: np.ndarray) -> np.ndarray:
    return np.concatenate(videos, axis=2)


def _write_wav(path: Path, samples: np.ndarray, rate: int) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((len(samples), 2, rate, 0, "NONE", ""))
        file.writeframes((samples.T.clip(-1, 1) * 32767).astype("<i2").tobytes())
