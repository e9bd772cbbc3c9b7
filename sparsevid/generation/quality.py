"""How far a video is from its dense twin. Videos are uint8 [frames, height, width, 3]."""

import numpy as np
import torch
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

PERCEPTUAL_MODEL = "facebook/dinov2-small"
PERCEPTUAL_FRAMES = 8
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def psnr(dense: np.ndarray, sparse: np.ndarray) -> float:
    """Over the whole video, in dB; infinite for equal videos."""
    with np.errstate(divide="ignore"):
        return float(peak_signal_noise_ratio(dense, sparse, data_range=255))


def ssim(dense: np.ndarray, sparse: np.ndarray) -> float:
    pairs = zip(dense, sparse, strict=True)
    return float(np.mean([structural_similarity(a, b, data_range=255, channel_axis=2) for a, b in pairs]))


def flicker(dense: np.ndarray, sparse: np.ndarray) -> float:
    """The mean change from frame to frame of the difference from dense, in levels of 255."""
    if len(dense) < 2:
        return 0.0
    return float(np.abs(np.diff(sparse.astype(np.int16) - dense, axis=0)).mean())


class PerceptualDistance:
    """One minus the cosine between DINOv2 features, patch by patch."""

    def __init__(self) -> None:
        from transformers import AutoModel

        self.model = AutoModel.from_pretrained(PERCEPTUAL_MODEL).eval()

    @torch.no_grad()
    def __call__(self, dense: np.ndarray, sparse: np.ndarray) -> float:
        picked = np.unique(np.linspace(0, len(dense) - 1, PERCEPTUAL_FRAMES).round().astype(int))
        a, b = self._features(dense[picked]), self._features(sparse[picked])
        return float(1 - torch.cosine_similarity(a, b, dim=-1).mean())

    def _features(self, frames: np.ndarray) -> torch.Tensor:
        return self.model(pixel_values=imagenet_pixels(torch.from_numpy(frames), (224, 224))).last_hidden_state


def imagenet_pixels(frames: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
    pixels = torch.nn.functional.interpolate(frames.permute(0, 3, 1, 2) / 255, size, mode="bilinear", antialias=True)
    return (pixels - torch.tensor(IMAGENET_MEAN)[:, None, None]) / torch.tensor(IMAGENET_STD)[:, None, None]
