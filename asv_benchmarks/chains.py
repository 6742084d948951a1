"""Best paths, samples and filters of chains, CTC, and moves that vary in time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import numkern as nk

from .common import FRAMEWORKS, OURS, _place, framework_call, ready
from .skipping import skips_what_is_missing

_JAX = [name for name in FRAMEWORKS if name == "jax"]
# The emissions' shape, and how far a move may go.
_CHAINS = {"one long": ((1, 100_000, 8), 8), "batch": ((256, 200, 32), 32), "band": ((1, 1000, 600), 12)}
_UTTERANCES, _FRAMES, _LABELS, _CLASSES = 32, 400, 80, 32
_BLANK = 0


def _viterbi_in_jax(jax: Any, emission: Any, transition: Any) -> Any:
    def advance(scores: Any, row: Any) -> tuple[Any, Any]:
        terms = scores[:, None] + transition
        return terms.max(0) + row, terms.argmax(0)

    def decode(rows: Any) -> Any:
        scores, pointers = jax.lax.scan(advance, rows[0], rows[1:])
        return jax.lax.scan(lambda state, row: (row[state], state), scores.argmax(), pointers, reverse=True)

    return jax.vmap(decode)(emission)


class Paths:
    param_names = ("case", "op", "library")
    params = list(_CHAINS), ["viterbi", "sample", "filter"], OURS + _JAX

    @skips_what_is_missing
    def setup(self, case: str, op: str, library: str) -> None:
        (shape, reach), rng = _CHAINS[case], np.random.default_rng(0)
        states = np.arange(shape[-1])
        moves = np.log(rng.dirichlet(np.ones(len(states)), len(states)))
        arrays = rng.normal(0, 3, shape), np.where(abs(states - states[:, None]) <= reach, moves, -np.inf)
        if library == "jax":
            if op != "viterbi":
                raise NotImplementedError  # asv's way to skip
            self.call = ready(library, framework_call(library, _viterbi_in_jax, *arrays))
            return
        function, given = getattr(nk, f"chain_{op}"), list(map(_place(library).put, arrays))
        self.call = ready(library, lambda: function(*given))

    def time_call(self, *parameters: str) -> None:
        self.call()


def _ctc_states(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The class of each state, and whether a path may skip the state before it."""
    classes = np.full((len(labels), 2 * labels.shape[1] + 1), _BLANK)
    classes[:, 1::2] = labels
    return classes, np.pad(classes[:, 2:] != classes[:, :-2], ((0, 0), (2, 0)))


def _ctc(logits: np.ndarray, labels: np.ndarray) -> tuple[Any, np.ndarray]:
    """The total loss, and its gradient for the logits."""
    classes, skips = _ctc_states(labels)
    states, log_probs = np.arange(classes.shape[1]), nk.linearize(nk.log_softmax, logits, axis=-1)
    transition = np.full((*classes.shape, len(states)), -np.inf, logits.dtype)
    transition[:, states, states] = transition[:, states[:-1], states[1:]] = 0
    transition[:, states[:-2], states[2:]] = np.where(skips[:, 2:], 0, -np.inf)
    initial = np.where(states < 2, 0, -np.inf).astype(logits.dtype)
    # Each state looks up its class's row of frames.
    table, firsts = log_probs.value.mT.reshape(-1, _FRAMES), _CLASSES * np.arange(len(labels))[:, None]
    emission = nk.linearize(nk.embedding, firsts + classes, table)
    total = nk.linearize(nk.chain_logsumexp, emission.value.mT, transition, initial, final=initial[::-1])
    by_class = emission.vjp(total.vjp(-1.0).mT).reshape(len(labels), _CLASSES, _FRAMES)
    return -total.value.sum(), log_probs.vjp(by_class.mT)


def _ctc_in_torch(torch: Any, logits: Any, labels: Any) -> tuple[Any, Any]:
    leaf, lengths = logits.detach().requires_grad_(), ([x.shape[1]] * len(x) for x in (logits, labels))
    loss = torch.nn.functional.ctc_loss(leaf.log_softmax(-1).transpose(0, 1), labels, *lengths, _BLANK, "sum")
    return loss, *torch.autograd.grad(loss, leaf)


def _ctc_in_jax(jax: Any, logits: Any, classes: Any, skips: Any) -> Any:
    jnp, never = jax.numpy, -1e30  # `-inf` would make the gradient NaN

    def advance(scores: Any, row: Any) -> tuple[Any, None]:
        padded = jnp.pad(scores, ((0, 0), (2, 0)), constant_values=never)
        terms = scores, padded[:, 1:-1], jnp.where(skips, padded[:, :-2], never)
        top = jax.lax.stop_gradient(jnp.maximum(jnp.maximum(*terms[:2]), terms[2]))
        return top + jnp.log(sum(jnp.exp(x - top) for x in terms)) + row, None

    def loss(logits: Any) -> Any:
        rows = jnp.take_along_axis(jax.nn.log_softmax(logits), classes[:, None], -1).swapaxes(0, 1)
        scores = jax.lax.scan(advance, rows[0].at[:, 2:].set(never), rows[1:])[0]
        return -jax.nn.logsumexp(scores[:, -2:], -1).sum()

    return jax.value_and_grad(loss)(logits)


class Ctc:
    """The loss and its gradient, from float32 logits."""

    param_names = ("library",)
    params = (["numkern", *(name for name in FRAMEWORKS if name != "torch.compile")],)

    @skips_what_is_missing
    def setup(self, library: str) -> None:
        rng = np.random.default_rng(0)
        logits = rng.standard_normal((_UTTERANCES, _FRAMES, _CLASSES), np.float32)
        labels = rng.integers(1, _CLASSES, (_UTTERANCES, _LABELS))
        calls: dict[str, Callable[[], Callable[[], object]]] = {
            "numkern": lambda: lambda: _ctc(logits, labels),
            "torch": lambda: framework_call(library, _ctc_in_torch, logits, labels),
            "jax": lambda: framework_call(library, _ctc_in_jax, logits, *_ctc_states(labels)),
        }
        self.call = ready(library, calls[library]())

    def time_call(self, library: str) -> None:
        self.call()


def _varying_in_jax(jax: Any, emission: Any, transition: Any) -> Any:
    def advance(scores: Any, step: tuple[Any, Any]) -> tuple[Any, None]:
        return jax.nn.logsumexp(scores[:, None] + step[1], 0) + step[0], None

    def total(emission: Any, transition: Any) -> Any:
        return jax.nn.logsumexp(jax.lax.scan(advance, emission[0], (emission[1:], transition))[0])

    return jax.value_and_grad(total, (0, 1))(emission, transition)


class TimeVarying:
    """The value and both gradients, for 800 steps of 3 states."""

    param_names = ("library",)
    params = (OURS + _JAX,)

    @skips_what_is_missing
    def setup(self, library: str) -> None:
        rng = np.random.default_rng(0)
        arrays = rng.standard_normal((800, 3)), np.log(rng.dirichlet(np.ones(3), (799, 3)))
        given = list(map(_place(library).put, arrays))

        def ours() -> object:
            total = nk.linearize(
                nk.chain_logsumexp, *given, time_varying=True, wrt=("emission", "transition")
            )
            return total.value, total.vjp()

        self.call = ready(
            library, framework_call(library, _varying_in_jax, *arrays) if library == "jax" else ours
        )

    def time_call(self, library: str) -> None:
        self.call()
