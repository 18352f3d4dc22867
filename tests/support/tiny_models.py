"""Checkpoints with random weights, small enough that a server's step takes milliseconds."""

VOCABULARY = 512
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 8192,
    # With the usual 0.02, the last token all but decides the next, and a wrong block goes unseen.
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "system", "user", "assistant", "tool"]
_CHAT = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)


def text_of(tokens):
    """Return the text that the tokenizer turns into `tokens`, none of which is below 8."""
    return " ".join(f"w{token}" for token in tokens)


def save(folder, model_type="llama", seed=0, **config):
    """Save a model and its tokenizer in `folder`, and return that. `config` overrides `SIZES`."""
    # These take seconds to import, which a caller can avoid by calling this in a fork.
    import torch
    import transformers

    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | config)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    _tokenizer(config.vocab_size).save_pretrained(folder)
    return folder


def save_with_vision(folder):
    """Save a BLIP-2, which needs no torchvision. Its last token is the placeholder of an image."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1, "initializer_range": 0.2}
    config = transformers.Blip2Config(
        text_config=SIZES | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
        vision_config=sizes | {"image_size": 32, "patch_size": 16},
        qformer_config=sizes,
        num_query_tokens=48,
        image_token_index=VOCABULARY - 1,
    )
    transformers.Blip2ForConditionalGeneration(config).save_pretrained(folder)
    images = transformers.BlipImageProcessorPil(size={"height": 32, "width": 32})
    transformers.Blip2Processor(images, _tokenizer(VOCABULARY - 1), 48).save_pretrained(folder)
    return folder


def _tokenizer(size):
    import tokenizers
    import transformers

    words = _SPECIAL + text_of(range(len(_SPECIAL), size)).split()
    vocabulary = {word: token for token, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=_CHAT,
    )
