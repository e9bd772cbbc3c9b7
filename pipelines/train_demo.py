"""Train the demo model: a toy HunyuanVideo that draws prompted moving shapes.

    python pipelines/train_demo.py OUTPUT_FOLDER

Attention over a whole video is most of the cost, so early stages see a few of its frames, at their
true positions. The last stage sees whole videos: a model this small fails at lengths it has not seen.
Run it again with the same folder to resume.
"""

import argparse
import functools
import random
import time
from collections.abc import Callable
from pathlib import Path

import torch
from demo_training.components import FLOW_SHIFT, build_pipeline
from demo_training.matmul_attention import MatmulAttention
from demo_training.scenes import Scene
from diffusers import HunyuanVideoPipeline
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

LATENT_FRAMES, LATENT_SIDE, TEXT_TOKENS = 16, 64, 8
# (steps, frames seen of each video, videos per step)
STAGES = ((3000, 2, 8), (1200, 4, 4), (900, LATENT_FRAMES, 2))
SCHEDULE = [(frames, videos) for steps, frames, videos in STAGES for _ in range(steps)]
CHECKPOINT_EVERY = 100

Encode = Callable[[str], tuple[Tensor, Tensor, Tensor]]


def flow_matching_loss(transformer: nn.Module, encode: Encode, step: int) -> Tensor:
    rng, generator = random.Random(step), torch.Generator().manual_seed(step)
    frame_count, videos = SCHEDULE[step]
    frames = torch.tensor(sorted(rng.sample(range(LATENT_FRAMES), frame_count)))
    scenes = [Scene.sample(rng) for _ in range(videos)]
    clean = torch.stack([scene.render(frames / (LATENT_FRAMES - 1), LATENT_SIDE) for scene in scenes])
    text, pooled, mask = (torch.cat(part) for part in zip(*(encode(s.caption(rng)) for s in scenes), strict=True))
    # Noise levels follow the sampler's schedule, one from each stratum.
    level = (torch.arange(videos) + torch.rand(videos, generator=generator)) / videos
    level = FLOW_SHIFT * level / (1 + (FLOW_SHIFT - 1) * level)
    noise = torch.randn(clean.shape, generator=generator)
    noisy = torch.lerp(clean, noise, level.view(-1, 1, 1, 1, 1))

    def positions_of_frames(rope: nn.Module, *_: object) -> tuple[Tensor, ...]:
        tables = rope.forward(torch.empty(0, 0, LATENT_FRAMES, LATENT_SIDE, LATENT_SIDE))
        return tuple(table.unflatten(0, (LATENT_FRAMES, -1))[frames].flatten(0, 1) for table in tables)

    with (
        transformer.get_submodule("rope").register_forward_hook(positions_of_frames),
        torch.autocast("cpu", torch.bfloat16),
        MatmulAttention(),
    ):
        velocity = transformer(noisy, level * 1000, text, mask, pooled).sample
    return nn.functional.mse_loss(velocity.float(), noise - clean)


def build_optimizers(transformer: nn.Module) -> list[torch.optim.Optimizer]:
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for name, parameter in transformer.named_parameters():
        is_hidden_matrix = parameter.ndim == 2 and "blocks" in name and "norm" not in name
        (matrices if is_hidden_matrix else others).append(parameter)
    return [
        torch.optim.Muon(matrices, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, betas=(0.9, 0.98), weight_decay=0.0, fused=True),
    ]


def learning_rate(step: int) -> float:
    return 2.5e-3 * min((step + 1) / 50, 1 - step / len(SCHEDULE))


def train(pipe: HunyuanVideoPipeline, checkpoint: Path) -> None:
    @functools.cache
    @torch.no_grad()
    def encode(caption: str) -> tuple[Tensor, Tensor, Tensor]:
        text, pooled, mask = pipe.encode_prompt(caption, max_sequence_length=TEXT_TOKENS)
        return text, pooled, mask

    optimizers = build_optimizers(pipe.transformer)
    stateful, first_step = [pipe.transformer, *optimizers], 0
    if checkpoint.exists():
        first_step, states = torch.load(checkpoint)
        for part, state in zip(stateful, states, strict=True):
            part.load_state_dict(state)
    losses, start = [], time.monotonic()
    for step in range(first_step, len(SCHEDULE)):
        loss = flow_matching_loss(pipe.transformer, encode, step)
        loss.backward()
        nn.utils.clip_grad_norm_(pipe.transformer.parameters(), 0.5)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate(step)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
        if (step + 1) % CHECKPOINT_EVERY == 0:
            torch.save((step + 1, [part.state_dict() for part in stateful]), checkpoint.with_suffix(".part"))
            checkpoint.with_suffix(".part").replace(checkpoint)
            mean_loss, seconds = sum(losses) / len(losses), time.monotonic() - start
            print(f"step {step + 1}/{len(SCHEDULE)}  loss {mean_loss:.4f}  {seconds:.0f} s", flush=True)
            losses.clear()


def use_published_names(folder: Path) -> None:
    """transformers 5 saves names that transformers 4 cannot load. Both load those of the published checkpoints."""
    for config in [folder / "model_index.json", *folder.glob("tokenizer*/tokenizer_config.json")]:
        config.write_text(config.read_text().replace("TokenizersBackend", "PreTrainedTokenizerFast"))
    clip = folder / "text_encoder_2" / "model.safetensors"
    weights = {f"text_model.{name.removeprefix('text_model.')}": x.clone() for name, x in load_file(clip).items()}
    save_file(weights, clip, metadata={"format": "pt"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output", type=Path, help="folder for the pipeline; OUTPUT.ckpt holds the progress")
    output = parser.parse_args().output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    pipe = build_pipeline()
    train(pipe, output.with_name(output.name + ".ckpt"))
    pipe.transformer.half()  # halves the file; from_pretrained widens it again
    pipe.save_pretrained(output)
    use_published_names(output)


if __name__ == "__main__":
    main()
