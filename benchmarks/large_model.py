"""Peak memory from a first start to a few tokens, on a random model of Llama 3.1 8B's sizes.

python -m benchmarks.large_model [--dtype TYPE]...

It takes 15 GiB in the temporary folder, and more for the converted weights.
"""

import json
import os
import sys
import tempfile
from functools import cache
from pathlib import Path

import click
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from boolang.common.options import DEFAULT_MODEL, DTYPES

from .batch import peak_mib
from .workloads import WORKLOADS

CONFIG = LlamaConfig(intermediate_size=14336, num_key_value_heads=8, vocab_size=128256)


def _write_model(folder: Path) -> None:
    """A file for each weight, so that this process never holds the model either."""
    with torch.device("meta"):
        outline = LlamaForCausalLM(CONFIG)
    random = cache(lambda shape: torch.empty(shape, dtype=torch.bfloat16).normal_(0, 0.02))
    files = {}
    for name, weight in outline.named_parameters():
        files[name] = f"{name}.safetensors"
        save_file({name: random(weight.shape)}, folder / files[name])
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    CONFIG.save_pretrained(folder)
    AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(folder)
    count = outline.num_parameters()
    print(f"{count:,} parameters, {2 * count >> 20:,} MiB as stored", flush=True)


@click.command(help=__doc__)
@click.option(
    "--dtype", "dtypes", multiple=True, type=click.Choice(DTYPES), default=("int8", "int4")
)
def main(dtypes: tuple[str, ...]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["BOOLANG_CACHE"] = folder
        _write_model(Path(folder))
        run = [sys.executable, "-m", "boolang", "run", "-m", folder, "--device", "cpu"]
        run += ["-e", WORKLOADS["pair"], "--max-tokens", "4"]
        for dtype in dtypes:
            print(f"{dtype}: {peak_mib([*run, '--dtype', dtype]):,.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
