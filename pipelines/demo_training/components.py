"""The untrained demo pipeline: stock classes at toy size."""

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, HunyuanVideoPipeline, HunyuanVideoTransformer3DModel
from diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video import DEFAULT_PROMPT_TEMPLATE
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import CLIPTextConfig, CLIPTextModel, LlamaConfig, LlamaModel, PreTrainedTokenizerFast

from .resampler import build_resampler
from .scenes import WORDS

PAD, UNKNOWN, START, END = "<pad>", "<unk>", "<s>", "<|eot_id|>"
VOCABULARY = {word: index for index, word in enumerate((PAD, UNKNOWN, START, END, *WORDS))}
TEXT_WIDTH = 32
FLOW_SHIFT = 5.0


def build_pipeline() -> HunyuanVideoPipeline:
    transformer = HunyuanVideoTransformer3DModel(
        in_channels=3,
        out_channels=3,
        num_attention_heads=2,
        attention_head_dim=64,
        num_layers=1,
        num_single_layers=4,
        num_refiner_layers=1,
        mlp_ratio=3.0,
        patch_size=4,
        guidance_embeds=False,
        text_embed_dim=TEXT_WIDTH,
        pooled_projection_dim=TEXT_WIDTH,
        rope_theta=64.0,
        rope_axes_dim=(16, 24, 24),
    )
    # Blocks start as the identity and the output as zero, as in DiT.
    for name, parameter in transformer.named_parameters():
        if name.startswith("proj_out") or ("norm" in name and ".linear." in name):
            torch.nn.init.zeros_(parameter)
    return HunyuanVideoPipeline(
        transformer=transformer,
        vae=build_resampler(),
        scheduler=FlowMatchEulerDiscreteScheduler(shift=FLOW_SHIFT),
        text_encoder=LlamaModel(LlamaConfig(**_encoder_size(layers=2), initializer_range=1.0)),
        text_encoder_2=_pooled_encoder(),
        tokenizer=_tokenizer(start_tokens=_start_tokens_to_fill_template()),
        tokenizer_2=_tokenizer(start_tokens=1),
    )


def _encoder_size(layers: int) -> dict[str, int]:
    return {
        "vocab_size": len(VOCABULARY),
        "hidden_size": TEXT_WIDTH,
        "intermediate_size": TEXT_WIDTH,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "pad_token_id": VOCABULARY[PAD],
        "bos_token_id": VOCABULARY[START],
        "eos_token_id": VOCABULARY[END],
    }


@torch.no_grad()
def _pooled_encoder() -> CLIPTextModel:
    """A CLIP whose pooled output is the mean of orthogonal word vectors, so that no word is lost."""
    encoder = CLIPTextModel(CLIPTextConfig(**_encoder_size(layers=1)))
    for name, parameter in encoder.named_parameters():
        if name.endswith(("token_embedding.weight", "v_proj.weight", "out_proj.weight")):
            torch.nn.init.orthogonal_(parameter)
        elif "norm" not in name:
            parameter.zero_()
    return encoder


def _tokenizer(start_tokens: int) -> PreTrainedTokenizerFast:
    words = Tokenizer(models.WordLevel(VOCABULARY, unk_token=UNKNOWN))
    words.normalizer = normalizers.Lowercase()
    words.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Punctuation("removed")]
    )
    words.post_processor = processors.TemplateProcessing(
        single=[*[START] * start_tokens, "$A", END],
        special_tokens=[(START, VOCABULARY[START]), (END, VOCABULARY[END])],
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token=PAD, unk_token=UNKNOWN, bos_token=START, eos_token=END
    )


def _start_tokens_to_fill_template() -> int:
    """The pipeline crops a fixed count of tokens, so its default template must come to exactly that."""
    preamble = DEFAULT_PROMPT_TEMPLATE["template"].split("{}")[0]
    return int(DEFAULT_PROMPT_TEMPLATE["crop_start"]) - len(_tokenizer(start_tokens=0).tokenize(preamble))
