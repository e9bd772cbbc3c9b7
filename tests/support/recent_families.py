"""Toy pipelines of the families that diffusers added after 0.36. Some are modular."""

from pathlib import Path

import diffusers
import torch
import transformers

from tests.support.encoders import encoder
from tests.support.models import TOYS
from tests.support.pipelines import WORDS, t5_encoder, tokenizer, wan_pipeline, wan_vae
from tests.support.recent_models import H3
from tests.support.toy import WAN, WIDTH, build

Euler = diffusers.FlowMatchEulerDiscreteScheduler
VISION_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
IMAGE_PAD = len(WORDS) + 2
PATCHES = {"patch_size": 16, "temporal_patch_size": 2}


def vision_tokenizer():
    return tokenizer(extra_special_tokens=VISION_TOKENS)


class ImagesOnlyProcessor(transformers.ProcessorMixin):
    """Stands in for Qwen3VLProcessor, whose video half needs torchvision."""

    def __init__(self):
        size = {"shortest_edge": 32**2, "longest_edge": 64**2}
        self.image_processor = transformers.Qwen2VLImageProcessorPil(size=size, **PATCHES)

    def create_mm_token_type_ids(self, batch):
        return [[int(token == IMAGE_PAD) for token in ids] for ids in batch]

    def save_pretrained(self, folder):
        Path(folder).mkdir()

    @classmethod
    def from_pretrained(cls, *_, **__):
        return cls()

    def __repr__(self):
        return "ImagesOnlyProcessor()"


def qwen3_vl():
    """MiniMax H3 reads the state after the fiftieth layer."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    text = {"vocab_size": 20, "hidden_size": WIDTH, "intermediate_size": 8, "num_hidden_layers": 51, "head_dim": 8}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": WIDTH}
    vision |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0], **PATCHES}
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    tokens = {name: len(WORDS) + place for place, name in enumerate(names)}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **tokens)
    return transformers.Qwen3VLForConditionalGeneration(config)


def h3(processor=None):
    statistics = {"latent_channels": 4, "latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    halvings = {"spatial_downsample_factors": (2, 2, 2, 2), "temporal_downsample_factors": (2, 2, 1, 1)}
    decoder = {"decoder_num_layers": 1, "decoder_num_attention_heads": 1, "decoder_attention_head_dim": 8}
    video = {"block_out_channels": (4,) * 4, "layers_per_block": 1, "norm_num_groups": 2, **halvings, **decoder}
    # 40 latents a second, as the real one has.
    rates = {"encoder_rates": (10, 20), "decoder_rates": (20, 10), "decoder_kernel_sizes": (40, 20)}
    audio = {"encoder_dim": 2, "latent_dim": 16, "num_attention_heads": 2, "decoder_dim": 8, "sampling_rate": 8000}
    blocks = {"resblock_kernel_sizes": (3,), "resblock_dilation_sizes": ((1,),)}
    pipe = diffusers.MiniMaxH3Blocks().init_pipeline()
    pipe.update_components(
        transformer=build("MiniMaxH3", **H3),
        transformer_ref=build("MiniMaxH3", **H3 | {"num_layers": 3}),
        vae=diffusers.AutoencoderKLMiniMaxH3(**statistics, **video),
        audio_vae=diffusers.AutoencoderKLMiniMaxH3Audio(**statistics, **rates, **audio, **blocks),
        text_encoder=qwen3_vl(),
        tokenizer=vision_tokenizer(),
        processor=processor or ImagesOnlyProcessor(),
        scheduler=diffusers.MiniMaxH3Scheduler(shift=12.0),
        audio_scheduler=diffusers.MiniMaxH3Scheduler(shift=3.0),
        canvas_short_edge=64,
        canvas_max_pixels=64 * 128,
        reference_image_short_edge=64,
    )
    return pipe


def pan2():
    chat = "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }} {% endfor %}"
    pipe = diffusers.PAN2Blocks().init_pipeline()
    pipe.update_components(
        transformer=TOYS["pan2"]().model,
        vae=wan_vae(),
        text_encoder=encoder("LlamaModel", num_hidden_layers=3),
        tokenizer=tokenizer(chat_template=chat),
        scheduler=Euler(shift=9),
        enable_safety_checker=False,
    )
    return pipe


def wan_parts():
    return {"tokenizer": tokenizer(), "text_encoder": t5_encoder(), "vae": wan_vae()}


def anyflow():
    scheduler = diffusers.FlowMapEulerDiscreteScheduler(shift=5)
    return diffusers.AnyFlowPipeline(**wan_parts(), transformer=build("AnyFlow", **WAN), scheduler=scheduler)


def helios():
    scheduler = diffusers.HeliosScheduler(stages=1, stage_range=[0, 1], use_dynamic_shifting=True)
    return diffusers.HeliosPipeline(**wan_parts(), transformer=TOYS["helios"]().model, scheduler=scheduler)


def chronoedit():
    size = {"hidden_size": WIDTH, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
    return diffusers.ChronoEditPipeline(
        **wan_parts(),
        image_encoder=transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**size, image_size=32, patch_size=16)),
        image_processor=transformers.CLIPImageProcessor(size=32, crop_size=32),
        transformer=TOYS["chronoedit"]().model,
        scheduler=wan_pipeline().scheduler,
    )


def motif():
    words = tokenizer(padding_side="left")
    return diffusers.MotifVideoPipeline(
        **wan_parts() | {"tokenizer": words},
        transformer=TOYS["motif"]().model,
        scheduler=Euler(shift=15),
        guider=diffusers.ClassifierFreeGuidance(guidance_scale=2.0),
    )


def cosmos3():
    chat = "{% for m in messages %}{{ m['content'] }} {% endfor %}"
    return diffusers.Cosmos3OmniPipeline(
        transformer=TOYS["cosmos3"]().model,
        text_tokenizer=tokenizer(chat_template=chat, eos_token="</s>", extra_special_tokens=VISION_TOKENS),
        vae=wan_vae(),
        scheduler=wan_pipeline().scheduler,
        enable_safety_checker=False,
    )


RECENT_FAMILIES = {make.__name__: make for make in (h3, pan2, anyflow, helios, chronoedit, motif, cosmos3)}


def save_family(name, folder="model"):
    torch.manual_seed(0)
    pipe = RECENT_FAMILIES[name]()
    pipe.save_pretrained(str(folder))
    return pipe
