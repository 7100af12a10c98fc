"""Every causal family in the installed transformers: its path, and whether it is right on it.

    python -m benchmarks.families [FAMILY ...] [--markdown]

It exits with 1 if a family is wrong or crashes. docs/models.md has the table of --markdown.
"""

import sys
import warnings
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import click
import torch
import transformers
from transformers.models.auto import modeling_auto

import boolang
from boolang import Row
from boolang.testing import check_backend
from tests.backends.hf.families import check_long_rows
from tests.backends.hf.shrinking import shrunk_model
from tests.backends.reference import separate_pass
from tests.models import byte_tokenizer

_CACHED = ("trie", "padded", "padded, one length a batch", "padded, encoder-decoder")
_FAULTS = ("wrong", "crashes")


class Finding(NamedTuple):
    outcome: str  # a path, "refused", "does not build", or one of the faults
    detail: str = ""


def examine(family: str) -> Finding:
    try:
        model = shrunk_model(family)
        for length in (1, 30):
            if not separate_pass(model, Row(tuple(range(1, length + 1)), [])).isfinite().any():
                raise ValueError("its own predictions are not numbers")
    except Exception as error:
        return Finding("does not build", _brief(error))
    try:
        backend = boolang.TransformersBackend(model, byte_tokenizer())
    except boolang.ModelError as error:
        return Finding("refused", error.message)
    except Exception as error:
        return Finding("crashes", _brief(error))
    path, detail = _describe(backend)
    try:
        check_backend(backend, partial(separate_pass, model))
        check_long_rows(backend, model)
    except AssertionError as error:
        return Finding("wrong", f"{path}: {_brief(error)}")
    except Exception as error:
        return Finding("crashes", f"{path}: {_brief(error)}")
    return Finding(path, detail)


def _describe(backend: Any) -> tuple[str, str]:
    if not (can := getattr(backend._runner, "can", None)):
        return backend.path, ""
    if backend.encoder_decoder:
        return _CACHED[3], ""
    return _CACHED[1 if can.pads else 2], "" if can.resumes else "resumes a token at a time"


def _brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:200]


@click.command(help=__doc__)
@click.argument("names", nargs=-1)
@click.option("--multimodal", is_flag=True, help="Instead, those that read images or sound too.")
@click.option("--markdown", is_flag=True, help="End with the table for the docs.")
def main(names: tuple[str, ...], multimodal: bool, markdown: bool) -> None:
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    every = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()
    if multimodal:
        every = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.keys() - every
    groups: dict[str, list[str]] = defaultdict(list)
    for family in names or sorted(every):
        outcome, detail = examine(family)
        print(f"{family:26}{outcome:28}{detail}".rstrip(), flush=True)
        groups[outcome].append(f"`{family}`" + "†" * (outcome in _CACHED and bool(detail)))

    total = sum(map(len, groups.values()))
    built, cached = total - len(groups["does not build"]), sum(len(groups[p]) for p in _CACHED)
    print(
        f"\ntransformers {transformers.__version__}: {built} of {total} families build, "
        f"{cached} of them on a cached path ({cached / max(1, built):.1%}); "
        f"{len(groups['wrong'])} wrong, {len(groups['crashes'])} crashing"
    )
    if markdown:
        print("\n| Path | Families | `model_type` |\n| --- | --- | --- |")
        for outcome in (*_CACHED, "uncached", "refused", *_FAULTS, "does not build"):
            if members := groups[outcome]:
                print(f"| {outcome} | {len(members)} | {', '.join(members)} |")
    sys.exit(any(groups[fault] for fault in _FAULTS))


if __name__ == "__main__":
    main()
