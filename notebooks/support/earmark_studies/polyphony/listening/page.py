"""The kernel half of the test page; page.js draws it. True counts stay here until the last answer is saved."""

import base64
import io
import time
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

import anywidget
import numpy as np
import soundfile
import traitlets
from matplotlib.figure import Figure

from earmark.polyphony.features import DURATION_S, POLYPHONIES, SAMPLE_RATE
from earmark_studies.polyphony import errors, figures
from earmark_studies.polyphony.listening.analysis import Listeners
from earmark_studies.polyphony.listening.answers import AGE_CHOICES, Answer, AnswerStore, ParticipantRecord, Study
from earmark_studies.polyphony.listening.stimuli import Item, StimulusSet
from earmark_studies.polyphony.results import Results

STEP_TITLES = {"stems": "Training 1 of 2: single sounds", "mixtures": "Training 2 of 2: mixtures"}
KEYBOARD_HELP = "Keyboard: Tab and Shift+Tab move, Space presses a button."


class ListeningTest(anywidget.AnyWidget):
    """Sign-in, two optional training steps, the test and the score. Nothing is written before sign-in.

    `screen` holds all that the browser shows. Each action names the `id` of the screen on which it was made, and is
    dropped if that screen has been replaced, so a repeated or delayed message cannot advance two steps.
    """

    _esm = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
    _css = Path(__file__).with_suffix(".css").read_text(encoding="utf-8")

    layout = None  # the page has no use for this model, which the extensions of scripts/listen.py cannot load
    screen: Any = traitlets.Dict(read_only=True).tag(sync=True)
    classes: Any = traitlets.List().tag(sync=True)
    age_groups: Any = traitlets.List(list(AGE_CHOICES)).tag(sync=True)
    record: ParticipantRecord

    def __init__(self, study: Study, stimuli: StimulusSet, answers_dir: str | Path, results: Results) -> None:
        super().__init__(classes=list(stimuli.classes))
        self.stimuli = stimuli
        self.results = results
        self.store = AnswerStore(answers_dir, study)
        self.assignment = study.assign_items([item.polyphony for item in stimuli.test])
        self.step = "stems"
        self.example_index = 0
        self.timer_start_s = 0.0
        self.on_msg(lambda _widget, request, _buffers: self.send(self.handle_request(request)))
        self._show_screen(
            "sign-in",
            "How many kinds of sound do you hear?",
            f"You will hear {study.per_participant} clips of 5 seconds. Use headphones, and start at a low volume. "
            "Give a participant code, not your name. To resume, give the same code and age group again.",
        )

    def __repr__(self) -> str:
        return "The listening test appears here when the notebook runs."

    def handle_request(self, request: dict[str, Any]) -> dict[str, str]:
        """Apply a message from the browser and return the reply. Jupyter would only log an exception."""
        try:
            self._apply_action(request)
        except (ValueError, OSError) as error:
            return {"error": f"{error}."}
        return {}

    def _apply_action(self, request: dict[str, Any]) -> None:
        is_current = request.get("screen_id") == self.screen["id"]
        match self.screen["name"], request["action"]:
            case "training", "select_category" if request["category"] in self.screen["categories"]:
                # Also from a replaced screen: arrow keys select faster than the kernel replies, and the last counts.
                self._save_training_time()
                self._show_example(request["category"], 0)
            case _ if not is_current:
                pass
            case "sign-in", "sign_in":
                self._sign_in(request["code"], request["age_group"])
            case "training", "next_example":
                self._save_training_time()
                self._show_example(self.screen["category"], self.example_index + 1)
            case "training", "next_step" if self.step == "stems":
                self._save_training_time()
                self._start_training("mixtures")
            case "training", "next_step" | "start_test":
                self._save_training_time()
                self._show_next_trial()
            case "test", "answer":
                self._save_answer(request["count"], certain=request["certain"], played=request["played"])

    def _show_screen(self, name: str, title: str, body_html: str, **fields: object) -> None:
        screen_id = self.screen.get("id", 0) + 1
        if name != "end":
            body_html = f"<p>{body_html} {KEYBOARD_HELP}</p>"
        self.set_trait("screen", {"id": screen_id, "name": name, "title": title, "body_html": body_html, **fields})

    def _sign_in(self, code: str, age_group: str) -> None:
        if not age_group:
            raise ValueError("Choose an age group")
        self.record = self.store.sign_in(code, age_group, self.stimuli.classes)
        if self.record.answers or not self.stimuli.training:
            self._show_next_trial()
        else:
            self._start_training("mixtures" if "mixtures" in self.record.training_s else "stems")

    def _start_training(self, step: str) -> None:
        self.step = step
        self.timer_start_s = time.monotonic()
        first_category = next(iter(self.stimuli.training[step]))
        self._show_example(first_category, 0)
        self._save_training_time()  # records the step, so that a reload resumes at it

    def _save_training_time(self) -> None:
        """Called at every action in training, so a reload loses only the time since the last one."""
        now_s = time.monotonic()
        self.record = self.store.add_training_time(self.record.participant, self.step, now_s - self.timer_start_s)
        self.timer_start_s = now_s

    def _show_example(self, category: str, index: int) -> None:
        examples_by_category = self.stimuli.training[self.step]
        examples = examples_by_category[category]
        self.example_index = index % len(examples)
        self._show_screen(
            "training",
            STEP_TITLES[self.step],
            "This step is optional. Listen to as many examples as you like.",
            categories=list(examples_by_category),
            category=category,
            **_encode_media(examples[self.example_index], ["waveform", "mel"]),
        )

    def _get_trial(self) -> tuple[int, str]:
        """Return the item index and the view of the first unanswered trial."""
        trials = self.assignment[self.assignment.participant == self.record.participant_index]
        trial = trials.iloc[len(self.record.answers)]
        return int(trial["item"]), str(trial["view"])

    def _show_next_trial(self) -> None:
        if self.record.finished:
            self._show_screen("end", "Thank you", format_score_html(self.record, self.results))
            return
        item_index, view = self._get_trial()
        self._show_screen(
            "test",
            f"Clip {len(self.record.answers) + 1} of {self.record.study.per_participant}",
            "How many different classes do you hear? Type the count, then press Certain or Uncertain. "
            "An answer is final.",
            **_encode_media(self.stimuli.test[item_index], [] if view == "none" else [view]),
        )

    def _save_answer(self, count: str, *, certain: bool, played: bool) -> None:
        if not played:
            raise ValueError("Play the clip before you answer")
        if count.strip() not in map(str, POLYPHONIES):
            raise ValueError("Type a count from 1 to 6")
        item_index, view = self._get_trial()
        item = self.stimuli.test[item_index]
        position = len(self.record.answers)
        answer = Answer(item_index, view, item.polyphony, item.stems, int(count), bool(certain))
        self.record = self.store.add_answer(self.record.participant, position, answer)
        self._show_next_trial()
        if self.record.answers[position] != answer:
            raise ValueError("That clip was already answered in another window, and the first answer is kept")


def _encode_media(item: Item, views: Sequence[str]) -> dict[str, bytes | None]:
    """Return raw bytes, with no name, title or scale that depends on the item."""
    audio = item.render_audio()
    return {"audio": encode_wav(audio), "image": render_png(audio, views) if views else None}


def encode_wav(audio: np.ndarray) -> bytes:
    """Encode as 16-bit PCM, as the size of a compressed file would grow with the polyphony."""
    file = io.BytesIO()
    soundfile.write(file, audio, SAMPLE_RATE, "PCM_16", format="WAV")
    return file.getvalue()


def render_png(audio: np.ndarray, views: Sequence[str]) -> bytes:
    """Plot the views "waveform" and "mel", one above the other on the same time axis."""
    figure = Figure(figsize=(7, 1 + 1.4 * len(views)), layout="constrained")
    for view, ax in zip(views, figure.subplots(len(views), squeeze=False)[:, 0], strict=True):
        if view == "mel":
            figures.draw_mel(ax, audio)
        else:
            ax.plot(np.arange(len(audio)) / SAMPLE_RATE, audio, linewidth=0.5)
            ax.set(xlim=(0, DURATION_S), ylim=(-1, 1), xlabel="Time (s)", ylabel="Amplitude")
            ax.label_outer()
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=100)
    return file.getvalue()


def format_score_html(record: ParticipantRecord, results: Results) -> str:
    """Format a finished record's score, the reference scores, and a link that embeds the record's file."""
    listener = Listeners([record])
    answers = listener.answers
    machine_accuracy = listener.compute_machine_accuracy(results)
    scores = {
        "You": listener.accuracy,
        "The paper's listeners (published, on USM)": errors.PUBLISHED_SUMMARY["accuracy"],
    }
    for (method, task), accuracy in machine_accuracy.stack().dropna().items():
        scores[f"{method}, {task} count, on your clips"] = accuracy
    rows = "".join(f"<tr><td>{escape(name)}</td><td>{score:.2f}</td></tr>" for name, score in scores.items())
    note = "No machine's run covers these clips" if machine_accuracy.empty else f"Machines: {results.runs.caption}"
    correct_count = (answers.estimate == answers.truth).sum()
    data_url = "data:application/json;base64," + base64.b64encode(record.to_json().encode()).decode()
    return (
        f"<p>You counted {correct_count} of {len(answers)} clips right. Balanced accuracy weighs each true count "
        f"equally; guessing gives about {1 / len(POLYPHONIES):.2f}. So few clips give only a rough score.</p>"
        f"<table><tr><th></th><th>Balanced accuracy</th></tr>{rows}</table><p>{escape(note)}.</p>"
        f'<p><a download="{record.file_name}" href="{data_url}">Download your answers</a></p>'
    )
