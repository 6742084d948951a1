"""How far a language model's predictions move when its weights are rounded to fewer bits.

    python examples/weight_rounding.py [PLOT.png]

This downloads distilbert/distilgpt2 (353 MB) from huggingface.co, and runs it in NumPy.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from pathlib import Path

import ml_dtypes
import numpy as np
import scipy.special
from huggingface_hub import hf_hub_download
from matplotlib.figure import Figure
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import numkern as nk

MODEL, LAYERS, HEADS = "distilbert/distilgpt2", 6, 12
TEXT = (
    "The ferry left the harbour an hour late, because the fog had come in overnight and the captain would "
    "not move until he could see the far end of the pier. Most of the passengers stayed below with their "
    "coffee. A few of us stood at the rail and watched the town fade, first the church, then the fish "
    "market, and last the red light on the breakwater. By noon the sun had burned through, and the island "
    "lay ahead of us, much closer than anyone had expected."
)

Weights = dict[str, np.ndarray]


def to_int8(matrix: np.ndarray) -> np.ndarray:
    """Round to 255 levels, with a scale for each column."""
    step = np.abs(matrix).max(0) / 127
    return np.asarray(np.round(matrix / step) * step)


ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "float16": lambda matrix: matrix.astype(np.float16).astype(np.float32),
    "bfloat16": lambda matrix: matrix.astype(ml_dtypes.bfloat16).astype(np.float32),
    "int8": to_int8,
}


def predict(weights: Weights, tokens: list[int]) -> np.ndarray:
    """GPT-2's logits for the token after each of `tokens`."""

    def linear(name: str, x: np.ndarray) -> np.ndarray:
        return np.asarray(x @ weights[f"{name}.weight"] + weights[f"{name}.bias"])

    def normalised(name: str, x: np.ndarray) -> np.ndarray:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return np.asarray(x * weights[f"{name}.weight"] + weights[f"{name}.bias"])

    count = len(tokens)
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][:count]
    for layer in (f"h.{k}" for k in range(LAYERS)):
        mixed = linear(f"{layer}.attn.c_attn", normalised(f"{layer}.ln_1", x))
        query, key, value = mixed.reshape(count, 3, HEADS, -1).transpose(1, 2, 0, 3)
        attention = nk.softmax(query @ key.mT / key.shape[-1] ** 0.5, -1, where=np.tri(count, dtype=bool))
        x = x + linear(f"{layer}.attn.c_proj", (attention @ value).swapaxes(0, 1).reshape(count, -1))
        hidden = linear(f"{layer}.mlp.c_fc", normalised(f"{layer}.ln_2", x))
        gelu = hidden / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (hidden + 0.044715 * hidden**3)))
        x = x + linear(f"{layer}.mlp.c_proj", gelu)
    return np.asarray(normalised("ln_f", x) @ weights["wte.weight"].T)


def plain_kl(logits: np.ndarray, target: np.ndarray) -> np.ndarray:
    log_q, log_p = scipy.special.log_softmax(logits, -1), scipy.special.log_softmax(target, -1)
    return np.asarray(np.sum(np.exp(log_p) * (log_p - log_q), -1))


def timed(kl: Callable[..., np.ndarray], *logits: np.ndarray) -> tuple[np.ndarray, float]:
    """The result, and the best time of a few."""
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        result = kl(*logits)
        seconds.append(time.perf_counter() - start)
    return result, min(seconds)


def main(plot: Path) -> None:
    print(f"Loading {MODEL}", flush=True)
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    weights = {name.removeprefix("transformer."): array for name, array in stored.items()}
    tokens = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile().encode(TEXT).ids
    original = predict(weights, tokens)
    surprise = -nk.log_softmax(original, -1)[np.arange(len(tokens) - 1), tokens[1:]].mean()
    print(f"{len(tokens)} tokens, perplexity {np.exp(surprise):.1f}. Errors are relative, beside float64.\n")

    figure = Figure((9, 6), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    print(f"{'weights':10}{'mean KL':>10}{'most':>10}   {'method':15}{'ms':>7}{'worst error':>13}{'< 0':>5}")
    for colour, (name, rounded) in enumerate(ROUNDINGS.items()):
        logits = predict({key: rounded(a) if a.ndim == 2 else a for key, a in weights.items()}, tokens)
        exact = plain_kl(logits.astype(float), original.astype(float))
        top.semilogy(exact, color=f"C{colour}", label=name)
        summary = f"{name:10}{exact.mean():10.1e}{exact.max():10.1e}"
        for method, kl, style in (("numkern", nk.kl_div_logits, "-"), ("plain float32", plain_kl, ":")):
            result, seconds = timed(kl, logits, original)
            error = np.abs(result / exact - 1)
            print(f"{summary:30}   {method:15}{seconds * 1e3:7.1f}{error.max():13.1e}{np.sum(result < 0):5}")
            bottom.semilogy(error, style, color=f"C{colour}", label=f"{name}, {method}")
            summary = ""

    top.set(title=f"{MODEL} with rounded weights", ylabel="KL from the original, in nats")
    bottom.set(xlabel="token", ylabel="relative error of that KL")
    for axes in (top, bottom):
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(plot, dpi=120)
    print(f"\nsaved {plot}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "output/weight_rounding.png"))
