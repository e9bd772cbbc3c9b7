"""Whole pipelines at toy size, with random weights."""

import diffusers
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.support.toy import WAN, WIDTH, build

WORDS = ["<pad>", "<unk>", "a", "cat", "dog", "runs", "on", "the", "beach", "</s>"]
SIZE = {"height": 96, "width": 128, "num_frames": 13, "num_inference_steps": 4}


def tokenizer(**options):
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", len(WORDS) - 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", unk_token="<unk>", **options)


def t5_encoder(family="UMT5"):
    size = {"vocab_size": len(WORDS), "d_model": WIDTH, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    return getattr(transformers, f"{family}EncoderModel")(getattr(transformers, f"{family}Config")(**size)).eval()


def wan_vae():
    statistics = {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    return diffusers.AutoencoderKLWan(base_dim=3, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1, **statistics)


def wan_pipeline(experts=1, **options):
    torch.manual_seed(0)
    second = {"transformer_2": build("Wan", **WAN), "boundary_ratio": 0.8} if experts == 2 else {}
    pipe = diffusers.WanPipeline(
        tokenizer=tokenizer(),
        text_encoder=t5_encoder(),
        transformer=build("Wan", **WAN),
        vae=wan_vae(),
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3
        ),
        **second,
        **options,
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def denoise(pipe, prompt="a cat runs", **options):
    return pipe(prompt=prompt, **{**SIZE, **options}, output_type="latent", generator=torch.Generator().manual_seed(0))[
        0
    ]
