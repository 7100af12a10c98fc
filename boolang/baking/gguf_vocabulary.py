"""A transformers tokenizer as llama.cpp reads it from a GGUF file."""

import json
import re
from collections.abc import Sequence
from typing import Any

_SHORT_FORMS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BY_CASE = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_WORDS = _SHORT_FORMS, _LEAD + r"\p{L}+"


def _pattern(words: Sequence[str], digits: str, after_signs: str = "") -> str:
    signs = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_signs}]*"
    return "|".join([*words, r"\p{N}" + digits, signs, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])


# A file cannot hold the rule that cuts a text into words, but only its name in llama.cpp.
_SPLITS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_pattern(_WORDS, ""),): "qwen2",
    (_pattern(_WORDS, "{1,3}"),): "dbrx",
    (_pattern(_BY_CASE, "", "/"),): "tekken",
    (_pattern([f"{each}{_SHORT_FORMS}?" for each in _BY_CASE], "{1,3}", "/"),): "gpt-4o",
}
_SPACE = "▁"  # SentencePiece's
_BYTE = re.compile("<0x[0-9A-F]{2}>")


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        core = getattr(tokenizer, "backend_tokenizer", None)
        layout = json.loads(core.to_str()) if core else {"model": {}}
        self._model = model = layout["model"]
        self._is_sentencepiece = bool(model.get("byte_fallback"))
        self._split = _SPLITS.get(tuple(_steps(layout.get("pre_tokenizer"))))
        if self._split == "dbrx" and model.get("ignore_merges"):
            self._split = "llama-bpe"
        self.is_known = model.get("type") == "BPE" and bool(self._is_sentencepiece or self._split)

    def add_to(self, writer: Any, size: int, end_ids: Sequence[int], opening: str) -> None:
        """`size` is the model's, and `opening` is how the text of a prompt starts."""
        tokenizer = self._tokenizer
        tokens, kinds = zip(*self._tokens(size), strict=True)
        writer.add_token_list(tokens)
        writer.add_token_types(kinds)
        merges = [
            each.split(" ") if isinstance(each, str) else each for each in self._model["merges"]
        ]
        if self._is_sentencepiece:
            writer.add_tokenizer_model("llama")
            writer.add_tokenizer_pre("default")
            # llama.cpp joins first the pair that makes the token of the highest score.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
            writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
            writer.add_add_space_prefix(self._adds_space(opening))
        else:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self._split)
            # It needs one merge at the least, and no text has this byte.
            writer.add_token_merges([" ".join(pair) for pair in merges] or ["ÿ ÿ"])

        ids = {name: getattr(tokenizer, f"{name}_token_id") for name in ("bos", "unk", "pad")}
        ends = dict.fromkeys(
            each for each in [tokenizer.eos_token_id, *end_ids] if each is not None
        )
        for name, token in (ids | dict(zip(("eos", "eot", "eom"), ends, strict=False))).items():
            if token is not None and token < size:
                getattr(writer, f"add_{name}_token_id")(token)
        writer.add_add_bos_token(adds_start(tokenizer) and opening.startswith(tokenizer.bos_token))
        writer.add_add_eos_token(False)
        # Only by this name does llama.cpp know to drop the white space after a special token.
        strips = any(each.rstrip for each in tokenizer.added_tokens_decoder.values())
        is_phi = writer.arch == "phi3" and self._is_sentencepiece and strips
        is_phi &= "<|endoftext|>" in tokens  # which it then looks up
        writer.add_name("Baked by boolang" + " from Phi-3" * is_phi)

    def _tokens(self, size: int) -> list[tuple[str, int]]:
        from gguf import TokenType

        tokens = [(f"[PAD{index}]", TokenType.UNUSED) for index in range(size)]
        known = {index: (text, TokenType.NORMAL) for text, index in self._model["vocab"].items()}
        for index, added in self._tokenizer.added_tokens_decoder.items():
            plain = added.content.replace(_SPACE, " "), TokenType.USER_DEFINED
            known[index] = (added.content, TokenType.CONTROL) if added.special else plain
        for index, (text, kind) in known.items():
            if index < size:
                is_byte = self._is_sentencepiece and _BYTE.fullmatch(text)
                tokens[index] = text, TokenType.BYTE if is_byte else kind
        return [(text, int(kind)) for text, kind in tokens]

    def _adds_space(self, opening: str) -> bool:
        """llama.cpp adds one after every special token too, or else nowhere."""
        tokenizer = self._tokenizer
        specials = (each.content for each in tokenizer.added_tokens_decoder.values())
        lead = max((each for each in specials if opening.startswith(each)), key=len, default="")
        return any(token.startswith(_SPACE) for token in tokenizer.tokenize(lead + "a"))


def adds_start(tokenizer: Any) -> bool:
    """Whether the tokenizer puts its BOS before a text, as an engine then does too."""
    return tokenizer.encode("a")[0] == tokenizer.bos_token_id


def _steps(step: dict[str, Any] | None) -> list[str]:
    """How a pre-tokenizer cuts a text."""
    if step is None or step["type"] == "ByteLevel" and not step.get("use_regex", True):
        return []
    if step["type"] == "Sequence":
        return [name for each in step["pretokenizers"] for name in _steps(each)]
    if step["type"] == "Split":
        return [step["pattern"].get("Regex", "")]
    is_usual = not step.get("add_prefix_space") and step.get("individual_digits", True)
    return [step["type"] if is_usual else ""]
