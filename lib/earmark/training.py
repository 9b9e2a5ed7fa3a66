"""The one training loop, and the checkpoints from which a killed training resumes. There are no pickles."""

import copy
import hashlib
import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from earmark.io.files import write_atomically
from earmark.validation import check_choice

DEVICES = ("auto", "cpu", "cuda")
SEEDS = range(2**31)
SAVE_INTERVAL_S = 120
CUDA_SYNC_STEPS = 50  # reading a loss blocks until the GPU is idle, so losses are read in groups


@dataclass
class TrainingState:
    """A training's state, apart from its model, its optimizer and the random number generators."""

    step: int = 0
    elapsed_s: float = 0.0
    first_loss: float = math.nan
    losses: list[float] = field(default_factory=list)  # since the last validation
    history: list[dict[str, float]] = field(default_factory=list)
    best_score: float = -math.inf
    best_weights: dict[str, Tensor] = field(default_factory=dict)


class Checkpointer:
    """Saves one training's state to a file named after `path_prefix` and `settings`; with no prefix, does nothing."""

    def __init__(
        self, path_prefix: Path | None, model: nn.Module, optimizer: torch.optim.Optimizer, settings: object
    ) -> None:
        digest = hashlib.sha256(repr((model, settings)).encode()).hexdigest()[:12]
        self.path = path_prefix and path_prefix.with_name(f"{path_prefix.name}-{digest}.safetensors")
        self.model = model
        self.optimizer = optimizer
        self.last_save_time = time.monotonic()

    def save(self, state: TrainingState, *, force: bool) -> None:
        """Replace the file atomically, if `force` is true or `SAVE_INTERVAL_S` has passed."""
        is_due = force or time.monotonic() - self.last_save_time >= SAVE_INTERVAL_S
        if not self.path or not is_due:
            return
        groups = {"model": self.model.state_dict(), "best": state.best_weights, "random": _get_rng_states()}
        groups |= {str(index): moments for index, moments in self.optimizer.state_dict()["state"].items()}
        tensors = {
            f"{group_name}/{key}": tensor.cpu().contiguous()
            for group_name, group in groups.items()
            for key, tensor in group.items()
        }
        metadata = {"progress": json.dumps(vars(state) | {"best_weights": {}})}
        write_atomically(self.path, safetensors.torch.save(tensors, metadata))
        self.last_save_time = time.monotonic()

    def resume(self, first_loss: float) -> TrainingState | None:
        """Restore the saved state if its `first_loss` matches; otherwise the code or the data has changed."""
        if not (self.path and self.path.exists()):
            return None
        groups: dict[str, dict[str, Any]] = {"best": {}}
        with safetensors.safe_open(self.path, "pt") as file:
            state = TrainingState(**json.loads(file.metadata()["progress"]))
            if not math.isclose(state.first_loss, first_loss, rel_tol=1e-3):
                return None
            for name in file.keys():  # noqa: SIM118 (not a dict)
                group_name, key = name.split("/")
                groups.setdefault(group_name, {})[key] = file.get_tensor(name).clone()
        self.model.load_state_dict(groups.pop("model"))
        state.best_weights = groups.pop("best")
        _set_rng_states(groups.pop("random"))
        self._restore_optimizer({int(index): moments for index, moments in groups.items()})
        return state

    def _restore_optimizer(self, moments_by_index: dict[int, dict[str, Tensor]]) -> None:
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments_by_index})
        for weights, moments in self.optimizer.state.items():
            for key in moments.keys() - {"step"}:  # fused Adam needs them in the weights' memory format
                moments[key] = torch.empty_like(weights).copy_(moments[key])


def _get_rng_states() -> dict[str, Tensor]:
    states = {"cpu": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state()
    return states


def _set_rng_states(states: dict[str, Tensor]) -> None:
    torch.set_rng_state(states["cpu"])
    if "cuda" in states and torch.cuda.is_available():
        torch.cuda.set_rng_state(states["cuda"])


def select_device(name: str) -> torch.device:
    """Resolve "auto", "cpu" or "cuda"."""
    check_choice("device", name, DEVICES)
    if name == "cuda" and not torch.cuda.is_available():
        raise ValueError("device is 'cuda', but PyTorch finds no GPU here. Use 'auto' or 'cpu'")
    torch.backends.cudnn.deterministic = True
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def count_parameters(model: nn.Module) -> int:
    """Count the trainable parameters."""
    return sum(weights.numel() for weights in model.parameters() if weights.requires_grad)


def train_model(
    model: nn.Module,
    compute_batch_loss: Callable[[], Tensor],
    *,
    steps: int,
    learning_rate: float = 1e-3,
    validate: Callable[[], float] | None = None,
    validation_count: int = 8,
    keep_best: bool = True,
    label: str = "Training",
    checkpoint_path: Path | None = None,
    skip_batch: Callable[[], object] = lambda: None,
) -> pd.DataFrame:
    """Train with Adam, a short warm-up and a cosine decay, and leave the model in evaluation mode.

    Parameters
    ----------
    compute_batch_loss
        Draws a batch and returns its loss.
    validate
        Scores the model on validation data; higher is better.
    validation_count
        How many times, evenly spaced, to log and validate.
    keep_best
        Whether to end with the best of the validated states, or with the last.
    checkpoint_path
        Where to keep the state, and to resume from: see `RunWriter.create_checkpoint_path`.
    skip_batch
        Advances any random number generator other than PyTorch's by one batch, for resuming.

    Returns
    -------
    A row for each validation: `step`, the mean `loss` since the one before, and `validation`. `attrs["training_s"]` is
    the wall time in seconds, including validation and the time before a resume.
    """
    from tqdm import tqdm

    optimizer = torch.optim.Adam(model.parameters(), learning_rate, fused=True)
    checkpointer = Checkpointer(checkpoint_path, model, optimizer, (label, steps, learning_rate, validation_count))
    state = TrainingState()
    validation_steps = {math.ceil(steps * (index + 1) / validation_count) for index in range(validation_count)}
    unread_losses: list[Tensor] = []
    start_time = time.monotonic()
    model.train()
    with tqdm(total=steps, desc=label, leave=False, mininterval=1) as progress_bar:
        while state.step < steps:
            loss = compute_batch_loss()
            if state.step == 0:
                state = checkpointer.resume(loss.item()) or TrainingState(first_loss=loss.item())
                if state.step > 0:
                    print(f"{label}: resumed at step {state.step} of {steps}")
                    for _ in range(state.step - 1):
                        skip_batch()
                    start_time = time.monotonic() - state.elapsed_s
                    continue
            optimizer.param_groups[0]["lr"] = learning_rate * _compute_schedule_factor(state.step, steps)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            state.step += 1
            unread_losses.append(loss.detach())
            if loss.is_cuda and len(unread_losses) < CUDA_SYNC_STEPS and state.step not in validation_steps:
                continue
            _record_losses(unread_losses, state, label)
            unread_losses.clear()
            if state.step in validation_steps:
                _record_validation(model, validate, state)
            state.elapsed_s = time.monotonic() - start_time
            checkpointer.save(state, force=state.step == steps)
            progress_bar.update(state.step - progress_bar.n)
    if keep_best and state.best_weights:
        model.load_state_dict(state.best_weights)
    model.eval()
    history = pd.DataFrame(state.history)
    history.attrs["training_s"] = state.elapsed_s
    return history


def _compute_schedule_factor(step: int, step_count: int) -> float:
    warmup = (step + 1) / (0.05 * step_count)
    cosine_decay = (1 + math.cos(math.pi * step / step_count)) / 2
    return min(warmup, cosine_decay)


def _record_losses(losses: list[Tensor], state: TrainingState, label: str) -> None:
    """Read the latest steps' losses in one transfer, and raise before a diverged state is validated or saved."""
    for step, value in enumerate(torch.stack(losses).flatten().tolist(), state.step - len(losses) + 1):
        if not math.isfinite(value):
            raise FloatingPointError(f"{label}: the loss is {value} at step {step}")
        state.losses.append(value)


@torch.no_grad()
def _record_validation(model: nn.Module, validate: Callable[[], float] | None, state: TrainingState) -> None:
    model.eval()
    score = validate() if validate else math.nan
    model.train()
    if score >= state.best_score:
        state.best_score = score
        state.best_weights = copy.deepcopy(model.state_dict())
    mean_loss = sum(state.losses) / len(state.losses)
    state.history.append({"step": state.step, "loss": mean_loss, "validation": score})
    state.losses.clear()
