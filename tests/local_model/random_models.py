"""Small models with random weights and a byte tokenizer, which need no download."""

import tokenizers
import torch
import transformers

# Like SmolLM3's template, it reasons unless `enable_thinking` is false.
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "<s>assistant\n{% if enable_thinking is false %}<think></think>{% endif %}"
)
ARCHITECTURE_OPTIONS = {
    "llama": {},
    "mistral": {"sliding_window": 8},  # Shorter than any prompt.
    "smollm3": {"no_rope_layer_interval": 2},
}


def create_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate(["<pad>", "<s>", "</s>", *alphabet])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def save_random_model(directory, architecture, model_class=transformers.AutoModelForCausalLM, **options):
    tokenizer = create_tokenizer()
    config = transformers.AutoConfig.for_model(
        architecture,
        **{
            "vocab_size": len(tokenizer),
            "num_hidden_layers": 2,
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": 1024,
            "initializer_range": 0.3,
            "pad_token_id": tokenizer.pad_token_id,
            "bos_token_id": tokenizer.bos_token_id,
            "eos_token_id": tokenizer.eos_token_id,
            "tie_word_embeddings": False,
            **ARCHITECTURE_OPTIONS.get(architecture, {}),
            **options,
        },
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model_class.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)
