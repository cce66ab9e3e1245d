"""Fine-tune a GPT-2 with its own output layer as a head after every block.

    python examples/language_model.py book.txt

TensorBoard then shows each block's perplexity as ``val/perplexity/<block>``. No head's logits are held in training.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from bs4 import UnicodeDammit
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.text import Perplexity
from transformers import AutoTokenizer, GPT2LMHeadModel

from deepsup import DeepSupervisionLoss, DeepSupervisionModule, Deferred


class EveryBlock(nn.Module):
    def __init__(self, gpt: GPT2LMHeadModel) -> None:
        super().__init__()
        self.gpt = gpt

    def forward(self, tokens: Tensor) -> list[Deferred]:
        body = self.gpt.transformer
        _, *states, last = body(tokens, output_hidden_states=True, use_cache=False).hidden_states
        return [Deferred(self.gpt.lm_head, x) for x in (*map(body.ln_f, states), last)]  # the last has had its norm


def make_criterion() -> DeepSupervisionLoss:
    return DeepSupervisionLoss(nn.CrossEntropyLoss(), class_dim=-1, main=-1, side_share=1.0)


def loaders(path: Path, tokenizer: Any, length: int, batch_size: int) -> tuple[DataLoader[Any], DataLoader[Any]]:
    """Each token with the next as its label. The last tenth of the text is for validation."""
    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    tokens = torch.tensor(tokenizer("\n".join(text.splitlines()), verbose=False).input_ids)
    if len(tokens) <= 2 * length:
        raise SystemExit(f"{path} has {len(tokens)} tokens, and needs over {2 * length}. Lower --length.")
    windows = tokens.unfold(0, length + 1, length)
    parts = windows.tensor_split([len(windows) * 9 // 10])
    train, val = (TensorDataset(part[:, :-1], part[:, 1:]) for part in parts)
    return DataLoader(train, batch_size, shuffle=True), DataLoader(val, batch_size)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2, by name or folder")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--length", type=int, default=128, help="tokens in a sample")
    parser.add_argument("--batch-size", type=int, default=4)
    options = parser.parse_args()

    pl.seed_everything(0)
    train, val = loaders(options.text, AutoTokenizer.from_pretrained(options.model), options.length, options.batch_size)
    module = DeepSupervisionModule(
        make_criterion(),
        EveryBlock(GPT2LMHeadModel.from_pretrained(options.model)).train(),
        optimizer=partial(torch.optim.AdamW, lr=5e-5),
        metrics={"perplexity": Perplexity()},
        metric_heads="*",
    )
    trainer = pl.Trainer(
        max_steps=options.steps,
        max_epochs=options.steps // len(train) + 1,
        val_check_interval=max(options.steps // 4, 1),
        check_val_every_n_epoch=None,
        limit_val_batches=25,
        num_sanity_val_steps=0,
        log_every_n_steps=1,
    )
    trainer.validate(module, val)
    trainer.fit(module, train, val)
