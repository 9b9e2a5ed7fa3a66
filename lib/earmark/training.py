"""The one training loop."""

import copy
import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import pandas as pd
import torch
from torch import Tensor, nn
from tqdm import tqdm

from earmark.progress import Progress, Saver

Model = TypeVar("Model", bound=nn.Module)


def pick_device(name: str) -> torch.device:
    """Resolve "auto", "cpu" or "cuda"."""
    if name == "cuda" and not torch.cuda.is_available():
        raise ValueError("device is 'cuda', but PyTorch finds no GPU here. Use 'auto' or 'cpu'")
    torch.backends.cudnn.deterministic = True
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def fast_precision(device: torch.device, *, enabled: bool = True) -> torch.autocast:
    """A context that computes in bfloat16 where the hardware has it; emulating it would be slower."""
    native = torch.cuda.is_bf16_supported(False) if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled and native)


def count_parameters(model: nn.Module) -> int:
    """The number of trainable parameters."""
    return sum(weights.numel() for weights in model.parameters() if weights.requires_grad)


def fold_norms(model: Model) -> Model:
    """Speed up a trained model: each batch norm that is declared right after a convolution becomes part of it."""
    for parent in list(model.modules()):
        for (name, layer), (next_name, norm) in itertools.pairwise(list(parent.named_children())):
            if isinstance(layer, nn.Conv2d) and type(norm) is nn.BatchNorm2d:
                parent.add_module(name, nn.utils.fuse_conv_bn_eval(layer, norm))
                parent.add_module(next_name, nn.Identity())
    return model


def fit(
    model: nn.Module,
    batch_loss: Callable[[], Tensor],
    *,
    steps: int,
    learning_rate: float = 1e-3,
    validate: Callable[[], float] | None = None,
    checks: int = 8,
    label: str = "Training",
    save_at: Path | None = None,
    skip_batch: Callable[[], object] = lambda: None,
) -> pd.DataFrame:
    """Train with Adam, a short warm-up and a cosine decay, and leave the model in evaluation mode.

    Parameters
    ----------
    batch_loss
        Draws a batch and returns its loss.
    validate
        Scores the model on validation data; higher is better. The best of the checked states is kept.
    checks
        How many times, evenly spaced, to log and validate.
    save_at
        Where to keep the state, and to resume from: see `RunWriter.next_state`.
    skip_batch
        Moves any random numbers that are not PyTorch's on by one batch, for resuming.

    Returns
    -------
    A row for each check: `step`, the mean `loss` since the last check, and `validation`.
    """
    optimiser = torch.optim.Adam(model.parameters(), learning_rate, fused=True)
    saver, done = Saver(save_at, model, optimiser, (label, steps, learning_rate, checks)), Progress()
    check_steps = {math.ceil(steps * (k + 1) / checks) for k in range(checks)}
    model.train()
    with tqdm(total=steps, desc=label, leave=False, mininterval=1) as bar:
        while done.step < steps:
            loss = batch_loss()
            if not loss.isfinite():
                raise FloatingPointError(f"{label}: the loss is {loss.item()} at step {done.step + 1}")
            if not done.step:
                done = saver.resume(loss.item()) or Progress(first_loss=loss.item())
                if done.step:
                    print(f"{label}: resumed at step {done.step} of {steps}")
                    for _ in range(done.step - 1):
                        skip_batch()
                    continue
            share = min((done.step + 1) / (0.05 * steps), (1 + math.cos(math.pi * done.step / steps)) / 2)
            optimiser.param_groups[0]["lr"] = learning_rate * share
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            done.step += 1
            done.losses.append(loss.item())
            if done.step in check_steps:
                _check(model, validate, done)
            saver.save(done, now=done.step == steps)
            bar.update(done.step - bar.n)
    if done.best_weights:
        model.load_state_dict(done.best_weights)
    model.eval()
    return pd.DataFrame(done.history)


@torch.no_grad()
def _check(model: nn.Module, validate: Callable[[], float] | None, done: Progress) -> None:
    model.eval()
    score = validate() if validate else math.nan
    model.train()
    if score >= done.best_score:
        done.best_score, done.best_weights = score, copy.deepcopy(model.state_dict())
    done.history.append({"step": done.step, "loss": sum(done.losses) / len(done.losses), "validation": score})
    done.losses.clear()
