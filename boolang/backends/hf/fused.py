"""Lean forward passes for GPT-2 and the Llama kind, on the weights of a transformers model.

Between two reads of the weights, a small model spends its time launching small ops. These do the
same arithmetic as the stock modules in far fewer of them, where the native kernel cannot: on a GPU,
or with no compiler. The model's own forward pass still works afterwards, on the same weights.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.nn import functional

from ..trie.attention import AttentionLayer, PackedPass
from . import families
from .layers import KernelEmbedding, KernelLinear, PackedLayer, make_linear
from .packing import is_hooked, is_stock_linear, weights_of

Layer = Callable[[Tensor], Tensor]
Splitter = Callable[[Tensor], tuple[Tensor, Tensor]]


def _own(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy, which the model takes too, so that a checkpoint's memory map can close."""
    weight.data = weight.data.clone()
    return weight.data.to(dtype)


class _Columns(PackedLayer):
    """Some of a joined layer's outputs, for the model's own forward pass."""

    def __init__(self, joined: Any, start: int, stock: Tensor) -> None:
        super().__init__(len(stock), stock.shape[1], stock.dtype, stock.device)
        self.joined, self.columns = joined, slice(start, start + len(stock))
        self.bias = None if joined.bias is None else joined.bias[self.columns]

    def forward(self, x: Tensor) -> Tensor:
        return self.joined(x)[..., self.columns].contiguous()

    def unpack(self) -> Tensor:
        return self.joined.weight[self.columns]


def _linear(dtype: torch.dtype, parent: nn.Module, *names: str) -> Layer:
    """One layer whose output is these children's outputs side by side. It replaces them."""
    weights, biases = zip(*(weights_of(getattr(parent, name)) for name in names), strict=True)
    weight = torch.cat(weights) if len(names) > 1 else weights[0]
    bias = None if biases[0] is None else torch.cat(biases)
    joined, start = make_linear(weight, bias, dtype, weight.dtype), 0
    for name, part in zip(names, weights, strict=True):
        setattr(parent, name, _Columns(joined, start, part) if len(names) > 1 else joined)
        start += len(part)
    return joined.forward


def _head(model: Any, dtype: torch.dtype) -> Layer:
    weight, bias = weights_of(model.lm_head)
    if is_shifted := dtype is not torch.float32:
        # Shifting all logits alike changes no probability, and near 0 they round least.
        weight = weight - weight.mean(dim=0)
    model.lm_head = make_linear(weight, bias, dtype, weight.dtype, is_copy=is_shifted)
    model.lm_head.is_shifted = is_shifted
    return model.lm_head.forward


def _activation_dtype(model: Any, dtype: torch.dtype) -> torch.dtype:
    """On a CPU, narrow activations would add rounding and no speed."""
    return torch.float32 if model.device.type == "cpu" else dtype


class _Block(NamedTuple):
    attention_norm: Layer
    qkv: Layer
    attention_out: Layer
    mlp_norm: Layer
    mlp: Layer
    scale: float


class _FusedModel(ABC):
    embedding: Tensor
    blocks: list[_Block]
    final_norm: Layer
    head: Layer

    def __call__(self, packed: PackedPass, reads: Tensor) -> Tensor:
        device = self.embedding.device
        positions = packed.positions.to(device)
        x = self.embed(packed.tokens.to(device), positions)  # [tokens, hidden]
        to_heads = self.head_splitter(x, positions)
        for index, block in enumerate(self.blocks):
            query, entries = to_heads(block.qkv(block.attention_norm(x)))
            mixed = packed.attend(index, query, entries, block.scale).flatten(1)
            if index == len(self.blocks) - 1:  # from here on, only the tokens that are read matter
                if not len(reads):
                    return x[:0]
                x, mixed = x[reads], mixed[reads]
            x = block.attention_out(mixed).add_(x)
            x = block.mlp(block.mlp_norm(x)).add_(x)
        return self.head(self.final_norm(x))

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.embedding[tokens]

    @abstractmethod
    def head_splitter(self, x: Tensor, positions: Tensor) -> Splitter:
        """A function from a layer's projections to its queries, and its keys and values."""


class _FusedGPT2(_FusedModel):
    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        body, wide = model.transformer, _activation_dtype(model, dtype)

        def norm(layer: Any) -> Layer:
            weight, bias, eps = _own(layer.weight, wide), _own(layer.bias, wide), layer.eps
            shape = weight.shape
            return lambda x: torch.layer_norm(x, shape, weight, bias, eps)

        def mlp(layer: Any) -> Layer:
            up, down = _linear(dtype, layer, "c_fc"), _linear(dtype, layer, "c_proj")
            return lambda x: down(functional.gelu(up(x), approximate="tanh"))

        self.heads = model.config.n_head
        self.blocks = []
        for layer in body.h:
            qkv, out = _linear(dtype, layer.attn, "c_attn"), _linear(dtype, layer.attn, "c_proj")
            scale = layer.attn.head_dim**-0.5
            self.blocks.append(
                _Block(norm(layer.ln_1), qkv, out, norm(layer.ln_2), mlp(layer.mlp), scale)
            )
        self.final_norm, self.head = norm(body.ln_f), _head(model, dtype)
        self.embedding, self.places = _own(body.wte.weight, wide), _own(body.wpe.weight, wide)

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.embedding[tokens] + self.places[positions]

    def head_splitter(self, x: Tensor, positions: Tensor) -> Splitter:
        shape = (len(x), 3, self.heads, -1)

        def split(qkv: Tensor) -> tuple[Tensor, Tensor]:
            qkv = qkv.view(shape)
            return qkv[:, 0], qkv[:, 1:]

        return split


class _FusedLlama(_FusedModel):
    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        body, wide = model.model, _activation_dtype(model, dtype)

        def norm(layer: Any) -> Layer:
            weight, eps = _own(layer.weight, wide), layer.variance_epsilon
            shape = weight.shape
            if not weight.is_cpu:
                return lambda x: torch.rms_norm(x, shape, weight, eps)
            # On a CPU, rms_norm is made of twice as many ops as this.
            weight, floor = weight * len(weight) ** 0.5, torch.tensor((eps * len(weight)) ** 0.5)
            return lambda x: (x * weight).div_(vector_norm(x, 2, 1, True).hypot_(floor))

        def mlp(layer: Any) -> Layer:
            both = _linear(dtype, layer, "gate_proj", "up_proj")
            down = _linear(dtype, layer, "down_proj")

            def forward(x: Tensor) -> Tensor:
                gate, up = both(x).chunk(2, dim=1)
                return down(functional.silu(gate).mul_(up))

            return forward

        self.heads = model.config.num_attention_heads
        self.kv_heads = model.config.num_key_value_heads
        self.rotary = body.rotary_emb
        self.blocks = []
        for layer in body.layers:
            attention = layer.self_attn
            self.blocks.append(
                _Block(
                    norm(layer.input_layernorm),
                    _linear(dtype, attention, "q_proj", "k_proj", "v_proj"),
                    _linear(dtype, attention, "o_proj"),
                    norm(layer.post_attention_layernorm),
                    mlp(layer.mlp),
                    attention.scaling,
                )
            )
        self.final_norm, self.head = norm(body.norm), _head(model, dtype)
        self.embedding = _own(body.embed_tokens.weight, wide)

    def head_splitter(self, x: Tensor, positions: Tensor) -> Splitter:
        cos, sin = (table[0, :, None] for table in self.rotary(x, positions[None]))
        tokens, _, width = cos.shape
        half = width // 2
        sin = torch.cat([-sin[..., :half], sin[..., half:]], dim=-1)
        heads, kv_heads = self.heads, self.kv_heads

        def split(qkv: Tensor) -> tuple[Tensor, Tensor]:
            qkv = qkv.view(tokens, -1, width)
            turning = qkv[:, : heads + kv_heads]  # queries and keys are rotated together, in place
            swapped = turning.roll(half, -1)
            turning.mul_(cos).addcmul_(swapped, sin)
            return qkv[:, :heads], qkv[:, heads:].view(tokens, 2, kv_heads, width)

        return split


def fused_forward(model: Any, dtype: torch.dtype) -> _FusedModel:
    """Packs the weights as `dtype`. The model must have a fused pass, and not be Qwen3."""
    return (_FusedGPT2 if model.config.model_type == "gpt2" else _FusedLlama)(model, dtype)


def attention_layers(model: Any) -> list[AttentionLayer]:
    """For a model with a fused pass: each layer's window and cache, as its class applies them.

    A config may hold `sliding_window` and `layer_types` that its class never reads.
    """
    config = model.config
    windows: list[int | None] = [None] * config.num_hidden_layers
    if config.model_type == "mistral":
        windows = [config.sliding_window] * len(windows)
    elif config.model_type in ("qwen2", "qwen3"):
        windows = [layer.self_attn.sliding_window for layer in model.model.layers]
    if config.model_type == "gpt2":
        width = config.hidden_size
    else:
        width = config.num_key_value_heads * model.model.layers[0].self_attn.head_dim
    itemsize = _activation_dtype(model, model.dtype).itemsize
    return [AttentionLayer(window, 2 * width * itemsize) for window in windows]


def has_fused_pass(model: Any) -> bool:
    """Whether the native pass, or a fused one, computes what the model's own modules do."""
    if not all(map(_is_stock, model.modules())) or getattr(model, "is_quantized", False):
        return False
    if not families.is_proven(model, families.TRIE_FAMILIES):
        return False
    if families.short_rope_length(model.config.get_text_config()):
        return False
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return False
    config = model.config
    match type(model).__name__:
        case "GPT2LMHeadModel":
            return (
                config.activation_function in ("gelu_new", "gelu_pytorch_tanh")
                and config.scale_attn_weights
                and not config.scale_attn_by_inverse_layer_idx
            )
        case "LlamaForCausalLM" | "MistralForCausalLM" | "Qwen2ForCausalLM" | "Qwen3ForCausalLM":
            return config.hidden_act == "silu"
    return False


def _is_stock(module: nn.Module) -> bool:
    if isinstance(module, KernelLinear | KernelEmbedding):  # shared with a model beside it
        return True
    if isinstance(module, nn.Linear):
        return is_stock_linear(module)
    is_known = type(module).__module__.startswith(("torch.nn.", "transformers."))
    is_plain = all(type(each) is nn.Parameter for each in module.parameters(recurse=False))
    return is_known and is_plain and not is_hooked(module)
