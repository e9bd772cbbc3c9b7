"""Whether a call reads a padded position, and so has to keep its padding."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

IGNORED_LABEL = -100
_IMAGES = ("pixel_values", "pixel_values_videos", "mm_encoder_outputs")
_FIRST_TOKEN_HEADS = ("SequenceClassification", "MultipleChoice", "NextSentencePrediction", "PreTraining")
_NEXT_TOKEN_HEADS = ("CausalLM", "LMHeadModel", "ConditionalGeneration")
BERT_LIKE = ("bert", "roberta", "xlm-roberta")


def head_needs_padding(model: Any, given: Mapping[str, Any]) -> bool:
    mask, labels = given.get("attention_mask"), given.get("labels")
    names = [ancestor.__name__ for ancestor in type(model).__mro__]

    def has_head(*kinds: str) -> bool:
        return any(name.endswith(kinds) for name in names)

    if has_head("QuestionAnswering") or any(given.get(name) is not None for name in _IMAGES):
        return True
    if not isinstance(mask, Tensor) or mask.ndim not in (2, 3):
        return False
    padded = mask.flatten(0, -2) == 0
    if has_head("ForConditionalGeneration", "T5Model", "SequenceClassification") and model.config.is_encoder_decoder:
        return bool(padded.all(1).any())  # with no real key, the decoder attends to the padding
    if has_head(*_FIRST_TOKEN_HEADS) and model.config.model_type in BERT_LIKE and padded[:, 0].any():
        return True
    if has_head("SequenceClassification", "MultipleChoice", "NextSentencePrediction"):
        return model.config.model_type not in BERT_LIKE and reads(padded, _last_token(model, given, padded))
    if isinstance(kept := given.get("logits_to_keep", 0), Tensor) or (kept and padded[:, -kept:].any()):
        return True
    if given.get("shift_labels") is not None:
        labels = given["shift_labels"]
    elif labels is not None and has_head(*_NEXT_TOKEN_HEADS):
        labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=IGNORED_LABEL)
    if labels is None or labels.numel() != padded.numel():
        return False
    return bool((padded & (labels.reshape(padded.shape).to(padded.device) != IGNORED_LABEL)).any())


def reads(padded: Tensor, positions: Tensor) -> bool:
    return bool(padded.gather(1, positions[:, None].to(padded.device)).any())


def _last_token(model: Any, given: Mapping[str, Any], padded: Tensor) -> Tensor:
    """Where a decoder's classifier pools. It goes by the pad token, not by the mask."""
    ids, pad_token = given.get("input_ids"), model.config.get_text_config().pad_token_id
    if ids is None or pad_token is None:
        return torch.full(padded.shape[:1], padded.shape[1] - 1)
    return ((ids != pad_token) * torch.arange(ids.shape[1], device=ids.device)).argmax(1)
