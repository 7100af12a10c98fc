"""Models for the tests: real ones by name, tiny random ones, and made-up logits."""

import functools
import zlib

import torch

import boolang

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SNAKE = "Scientists recently discovered a new species of {}. Here is a description of it:"
SEVEN = "{Hello|Greetings}. {We&{I~They}} welcome you to|Welcome to"

EOS = 256
VOCABULARY = 259
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokenizer(chat=True):
    """A real transformers tokenizer whose token i is byte i, then EOS and two chat tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    core = Tokenizer(models.BPE({char: byte for byte, char in bytes_to_unicode().items()}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|end|>", "<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<|end|>",
        eos_token="<|end|>",
        chat_template=CHAT_TEMPLATE if chat else None,
    )


def tiny_model(family="gpt2", **settings):
    """A random model whose weights are large enough for a wrong mask to change its logits."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    if family != "gpt2":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
    ids = {"bos_token_id": EOS, "eos_token_id": EOS, "pad_token_id": EOS}
    rest = {"vocab_size": VOCABULARY, "max_position_embeddings": 256, "initializer_range": 0.2}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **(sizes | ids | rest | settings))
    return AutoModelForCausalLM.from_config(config).eval()


def tiny_folder(folder, family="gpt2", **settings):
    tiny_model(family, **settings).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@functools.cache
def stock(name):
    """A real model and its tokenizer, as transformers loads them."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    return model, AutoTokenizer.from_pretrained(name)


@torch.no_grad()
def uncached_logprobs(model, tokens):
    """The next token's log-probabilities from one plain pass: what every fast path must equal."""
    input_ids = torch.tensor([list(tokens)], device=model.device)
    return model(input_ids=input_ids).logits[0, -1].float().log_softmax(-1)


def toy_logits(tokens):
    generator = torch.Generator().manual_seed(zlib.crc32(repr(list(tokens)).encode()))
    return 2 * torch.randn(VOCABULARY, generator=generator)


class ToyBackend(boolang.Backend):
    """Logits from a function of the tokens. It notes its calls, and the rows not yet released."""

    def __init__(self, function, **settings):
        super().__init__(byte_tokenizer(), **settings)
        self.function = function
        self.calls = []
        self.live = set()

    def logits(self, rows):
        self.calls.append(len(rows))
        self.live.update(rows)
        return torch.stack([self.function(row.tokens) for row in rows])

    def release(self, rows):
        self.live.difference_update(rows)


def toy_backend(function=toy_logits, **settings):
    return ToyBackend(function, **settings)


def scripted_vm(text, **settings):
    """A VM that answers the empty program with this text, a byte a token, and then EOS."""
    script = [*text.encode(), EOS]

    def next_in_script(tokens):
        logits = torch.zeros(VOCABULARY)
        logits[script[min(len(tokens), len(script)) - 1]] = 50
        return logits

    return boolang.VM(toy_backend(next_in_script, **settings))
