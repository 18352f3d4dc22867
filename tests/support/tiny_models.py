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
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | config)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)

    words = _SPECIAL + text_of(range(len(_SPECIAL), config.vocab_size)).split()
    vocabulary = {word: token for token, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=_CHAT,
    ).save_pretrained(folder)
    return folder
