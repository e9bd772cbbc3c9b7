import copy
import inspect
import pickle

import accelerate
import pytest
import torch
import transformers

import sparsevid
from tests.support.encoders import LENGTH, MASKS, TokenCounter, batch, encoder, needs_recent_transformers

pytestmark = needs_recent_transformers

BACKBONES = [
    "BertModel",
    "RobertaModel",
    "XLMRobertaModel",
    "T5EncoderModel",
    "UMT5EncoderModel",
    "LlamaModel",
    "Gemma3TextModel",
    "Gemma3ForConditionalGeneration",
    "Qwen2_5_VLTextModel",
    "Qwen2_5_VLForConditionalGeneration",
    "CLIPTextModel",
    "CLIPTextModelWithProjection",
    "BertForMaskedLM",
    "RobertaForMaskedLM",
]
POOLS_FIRST_TOKEN = ("BertModel", "RobertaModel", "XLMRobertaModel")


def close(value, expected):
    torch.testing.assert_close(value, expected, atol=1e-4, rtol=1e-4)


def twins(name, **changes):
    stock = encoder(name, **changes)
    model = sparsevid.unpad(copy.deepcopy(stock))
    return stock, model, TokenCounter(model)


def assert_same_at_real_positions(out, expected, real, packed=True):
    assert list(out) == list(expected)
    for hidden, stock in zip(out.hidden_states, expected.hidden_states, strict=True):
        close(hidden[real], stock[real])
        assert not packed or not hidden[~real].any()
    for name in out.keys() & {"last_hidden_state", "logits"}:
        close(out[name][real], expected[name][real])
    for name in out.keys() & {"pooler_output", "text_embeds"}:
        close(out[name], expected[name])


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize("name", BACKBONES)
def test_real_positions_match(name, kind):
    (stock, model, counter), inputs = twins(name), {**batch(kind), "output_hidden_states": True}
    real = inputs["attention_mask"].bool()
    if "ert" in name:
        inputs["token_type_ids"] = (torch.arange(LENGTH) > 3).long().expand(3, -1)
    pools_padding = (name in POOLS_FIRST_TOKEN and not real[:, 0].all()) or ("CLIP" in name and kind == "empty row")
    assert_same_at_real_positions(model(**inputs), stock(**inputs), real, packed=not pools_padding)
    assert counter.take() == (real.numel() if pools_padding else real.sum())


@pytest.mark.parametrize("name", ["RobertaModel", "LlamaModel", "T5EncoderModel"])
def test_embeddings_positions_and_tuples(name):
    (stock, model, counter), inputs = twins(name), batch("holes")
    real, embeds = inputs["attention_mask"].bool(), stock.get_input_embeddings()(inputs["input_ids"])
    calls = [((inputs["input_ids"], real.float()), {}), ((), {"inputs_embeds": embeds, "attention_mask": real})]
    if name != "T5EncoderModel":
        calls.append(((), {**inputs, "position_ids": torch.arange(LENGTH).flip(0)[None]}))
    for args, kwargs in calls:
        out, expected = (each(*args, **kwargs, return_dict=False) for each in (model, stock))
        assert (type(out), len(out), counter.take()) == (tuple, len(expected), real.sum())
        close(out[0][real], expected[0][real])


def labels_for(name, inputs):
    if "SequenceClassification" in name or "NextSentence" in name:
        return {"labels": torch.tensor([0, 1, 1])}
    if "QuestionAnswering" in name:
        return {"start_positions": torch.tensor([1, 2, 3]), "end_positions": torch.tensor([2, 3, 4])}
    labels = inputs["input_ids"] % 2 if "TokenClassification" in name else inputs["input_ids"]
    labels = {"labels": labels.where(inputs["attention_mask"].bool(), -100)}
    return {**labels, "next_sentence_label": torch.tensor([0, 1, 1])} if "PreTraining" in name else labels


@pytest.mark.parametrize(
    ("name", "kind", "packed"),
    [
        ("BertForMaskedLM", "left", True),
        ("BertForPreTraining", "right", True),
        ("BertForNextSentencePrediction", "right", True),
        ("BertForSequenceClassification", "holes", True),
        ("BertForSequenceClassification", "left", False),
        ("BertForTokenClassification", "empty row", True),
        ("BertForQuestionAnswering", "right", False),
        ("RobertaForSequenceClassification", "right", True),
        ("XLMRobertaForSequenceClassification", "left", False),
        ("T5ForConditionalGeneration", "holes", True),
        ("T5ForConditionalGeneration", "empty row", False),
        ("T5ForSequenceClassification", "right", True),
        ("UMT5ForTokenClassification", "left", True),
        ("LlamaForCausalLM", "right", True),
        ("LlamaForCausalLM", "left", False),
        ("LlamaForCausalLM", "holes", False),
        ("LlamaForSequenceClassification", "left", True),
        ("LlamaForSequenceClassification", "empty row", False),
        ("LlamaForQuestionAnswering", "right", False),
        ("Gemma3ForCausalLM", "right", True),
        ("Qwen2_5_VLForConditionalGeneration", "right", True),
    ],
)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_loss_and_gradients_match(name, kind, packed, checkpointing):
    (stock, model, counter), inputs, results = twins(name), batch(kind), []
    for each in (stock, model):
        if checkpointing:
            each.train().gradient_checkpointing_enable()
        with torch.enable_grad():
            torch.manual_seed(0)
            loss = each(**inputs, **labels_for(name, inputs)).loss
            loss.backward()
        results.append((loss, {key: value.grad for key, value in each.named_parameters() if value.grad is not None}))
    close(*results)
    packed = packed and not (checkpointing and name.startswith("T5"))
    assert counter.take() == (inputs["attention_mask"].sum() if packed else 3 * LENGTH)


def test_labels_on_padding_keep_it():
    (stock, model, _), inputs = twins("BertForMaskedLM"), batch("right")
    close(model(**inputs, labels=inputs["input_ids"]).loss, stock(**inputs, labels=inputs["input_ids"]).loss)


def test_multiple_choice():
    stock, model, counter = twins("RobertaForMultipleChoice")
    inputs = {name: value[None] for name, value in batch("right").items()}
    close(model(**inputs).logits, stock(**inputs).logits)
    assert counter.take() == inputs["attention_mask"].sum()


@pytest.mark.parametrize("kind", ["left", "right"])
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "Gemma3ForCausalLM", "T5ForConditionalGeneration"])
def test_decoding_goes_on_from_the_cache(name, kind):
    stock, model, _ = twins(name)
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    close(*(each.generate(**batch(kind), **options).logits for each in (model, stock)))


@pytest.mark.parametrize("keyword", ["cache", "past_key_values"])
@pytest.mark.parametrize(
    "name",
    ["LlamaModel", "LlamaForCausalLM", "Gemma3TextModel", "Gemma3ForConditionalGeneration", "Qwen2_5_VLTextModel"],
)
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_the_callers_cache_is_filled_and_read(name, keyword):
    (stock, model, counter), inputs, steps = twins(name), batch("left"), []
    longer_mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 2), value=1)
    for each in (stock, model):
        cache = transformers.DynamicCache()
        assert each(**inputs, **{keyword: cache}).cache is cache
        assert cache.get_seq_length() == LENGTH
        steps.append(each(inputs["input_ids"][:, -2:], attention_mask=longer_mask, **{keyword: cache})[0])
    close(*steps)
    assert counter.take() == inputs["attention_mask"].sum()


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_chunk_after_a_cached_one_sees_it():
    (stock, model, _), inputs, outputs = twins("LlamaModel"), batch("right"), []
    for each in (stock, model):
        cache = each(inputs["input_ids"][:, :2]).cache
        outputs.append(each(**inputs, past_key_values=cache)[0])
    close(*outputs)


def test_an_encoders_cache_is_filled_as_on_stock():
    (stock, model, _), caches = twins("BertModel"), (transformers.DynamicCache(), transformers.DynamicCache())
    for each, cache in zip((stock, model), caches, strict=True):
        each(**batch("right"), cache=cache)
    close(*([layer.keys for layer in cache.layers] for cache in caches))


@pytest.mark.parametrize("unpad_first", [True, False])
@pytest.mark.parametrize("name", BACKBONES)
def test_offloaded_weights(name, unpad_first):
    stock, model, inputs = encoder(name), encoder(name), {**batch("holes"), "output_hidden_states": True}
    steps = [sparsevid.unpad, lambda model: accelerate.cpu_offload(model, torch.device("cpu"))]
    for step in steps if unpad_first else reversed(steps):
        step(model)
    assert_same_at_real_positions(model(**inputs), stock(**inputs), inputs["attention_mask"].bool())


def test_uneven_batches_can_keep_their_padding():
    stock, model, counter = twins("LlamaModel")
    sparsevid.unpad(model, uneven_batches=False)
    close(model(**batch("left"))[0], stock(**batch("left"))[0])
    assert counter.take() == 3 * LENGTH
    even = {name: value[[1, 1]] for name, value in batch("left").items()}
    model(**even)
    assert counter.take() == even["attention_mask"].sum()


def test_calls_without_a_mask_or_with_images_are_left_alone():
    (stock, model, _), inputs = twins("Gemma3ForConditionalGeneration"), batch("right")
    close(model(inputs["input_ids"]).logits, stock(inputs["input_ids"]).logits)
    inputs["input_ids"][0, 1:5], inputs["pixel_values"] = 2, torch.ones(1, 3, 8, 8)
    close(model(**inputs).logits, stock(**inputs).logits)


def test_attention_weights_are_still_given():
    stock, model, _ = twins("BertModel", attn_implementation="eager")
    close(*(each(**batch("right"), output_attentions=True).attentions for each in (model, stock)))


def test_keeps_its_identity_can_be_copied_and_is_undone():
    model, inputs = encoder("T5EncoderModel"), batch("right")
    stock, keys, signature = model(**inputs)[0], list(model.state_dict()), inspect.signature(model.forward)
    assert sparsevid.unpad(sparsevid.unpad(model)) is model
    assert (type(model), list(model.state_dict()), inspect.signature(model.forward)) == (
        transformers.T5EncoderModel,
        keys,
        signature,
    )
    unpadded = model(**inputs)[0]
    twin = pickle.loads(pickle.dumps(model))
    assert torch.equal(sparsevid.repad(model)(**inputs)[0], stock)
    assert model.config._attn_implementation == "sdpa"
    assert torch.equal(twin(**inputs)[0], unpadded)
    assert torch.equal(sparsevid.repad(twin)(**inputs)[0], stock)


def test_an_unknown_family_is_refused():
    with pytest.raises(ValueError, match="cannot unpad GPT2Model"):
        sparsevid.unpad(transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1)))


@pytest.mark.parametrize(
    ("name", "model_class", "side"),
    [
        ("google-bert/bert-base-uncased", transformers.AutoModel, "right"),
        ("FacebookAI/roberta-base", transformers.AutoModelForMaskedLM, "left"),
        ("google/flan-t5-small", transformers.T5EncoderModel, "right"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM, "left"),
    ],
)
@pytest.mark.downloads
def test_real_weights(name, model_class, side):
    texts = ["A cat walks on the grass.", "Rain.", "Two astronauts ride horses across a red desert at dawn."]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    inputs = tokenizer(texts, padding="max_length", max_length=32, return_tensors="pt")
    model, real = model_class.from_pretrained(name, dtype=torch.float32), inputs.attention_mask.bool()
    expected, out = (each(model)(**inputs, output_hidden_states=True) for each in (sparsevid.repad, sparsevid.unpad))
    for value, stock in zip((out[0], *out.hidden_states), (expected[0], *expected.hidden_states), strict=True):
        assert (value[real] - stock[real]).abs().max() < 1e-4 * stock[real].abs().max()
    assert not out.hidden_states[-1][~real].any()
