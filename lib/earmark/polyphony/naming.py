"""The names that the shipped counters give, and their scores from YAMNet's 521 AudioSet classes.

The list is flat: the 26 classes of Abeßer et al., then six that natural soundscapes need. The mappings are
model-labelled.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

# Each name's AudioSet classes, separated by semicolons.
AUDIOSET_CLASSES = {
    "airplane": "Aircraft; Fixed-wing aircraft, airplane; Jet engine; Aircraft engine; Propeller, airscrew",
    "alarm": "Alarm; Alarm clock; Buzzer; Smoke detector, smoke alarm; Fire alarm; Car alarm",
    "birds": "Bird; Bird vocalization, bird call, bird song; Chirp, tweet; Squawk; Pigeon, dove; Coo; Crow; Caw; Owl; "
    "Hoot; Fowl; Chicken, rooster; Cluck; Crowing, cock-a-doodle-doo; Turkey; Gobble; Duck; Quack; Goose; Honk",
    "bus": "Bus",
    "car": "Car; Vehicle horn, car horn, honking; Toot; Air horn, truck horn; Car passing by; Race car, auto racing; "
    "Tire squeal; Skidding",
    "cheering": "Cheering; Applause; Crowd; Clapping",
    "church bell": "Church bell; Change ringing (campanology); Bell",
    "dogs": "Dog; Bark; Yip; Howl; Bow-wow; Growling; Whimper (dog); Canidae, dogs, wolves",
    "drilling": "Drill; Power tool; Dental drill, dentist's drill",
    "glass break": "Glass; Shatter; Breaking",
    "gunshot": "Gunshot, gunfire; Machine gun; Fusillade; Artillery fire",
    "hammer": "Hammer",
    "helicopter": "Helicopter",
    "jackhammer": "Jackhammer",
    "lawn mower": "Lawn mower",
    "motorcycle": "Motorcycle",
    "music": "Music; Musical instrument; Singing",
    "rain": "Rain; Raindrop; Rain on surface",
    "sawing": "Sawing; Chainsaw",
    "scream": "Screaming; Shout; Yell; Children shouting",
    "siren": "Siren; Civil defense siren; Emergency vehicle; Police car (siren); Ambulance (siren); "
    "Fire engine, fire truck (siren)",
    "speech": "Speech; Child speech, kid speaking; Conversation; Narration, monologue; "
    "Hubbub, speech noise, speech babble",
    "thunderstorm": "Thunderstorm; Thunder",
    "train": "Train; Rail transport; Railroad car, train wagon; Train whistle; Train horn; Train wheels squealing; "
    "Subway, metro, underground",
    "truck": "Truck; Air brake",
    "wind": "Wind; Wind noise (microphone); Rustling leaves",
    "engines": "Engine; Light engine (high frequency); Medium engine (mid frequency); Heavy engine (low frequency); "
    "Engine knocking; Engine starting; Idling; Accelerating, revving, vroom",
    "fire": "Fire; Crackle",
    "frogs": "Frog; Croak",
    "insects": "Insect; Cricket; Mosquito; Fly, housefly; Bee, wasp, etc.",
    "noise": "Noise; Static; White noise; Pink noise; Mains hum; Hum",
    "water": "Water; Stream; Ocean; Waves, surf; Gurgling; Drip; Pour; Trickle, dribble; Splash, splatter; "
    "Water tap, faucet; Toilet flush",
}
NAMES = list(AUDIOSET_CLASSES)

# Each name's classes among those that the shipped counters tag. YAMNet's speech and music are better than theirs.
TAG_CLASSES = {
    "airplane": "airplane",
    "alarm": "clock alarm",
    "birds": "chirping birds; crow; hen; rooster",
    "car": "car horn",
    "cheering": "clapping",
    "church bell": "church bells",
    "dogs": "dog; dog bark",
    "glass break": "glass breaking",
    "helicopter": "helicopter",
    "rain": "rain",
    "sawing": "chainsaw; hand saw",
    "siren": "siren",
    "thunderstorm": "thunderstorm",
    "train": "train",
    "wind": "wind",
    "engines": "engine",
    "fire": "crackling fire; fire crackling",
    "frogs": "frog",
    "insects": "crickets; insects",
    "water": "pouring water; sea waves; toilet flush; water drops",
}
MIN_TAG = 0.1  # a tag has met few recordings, so it cannot overrule a high score of YAMNet

# A broad name's score is lowered by a multiple of the best narrower name's, so that one sound gets one name.
# The multiple is 1 between peers. At 4, any narrower score over `THRESHOLD` keeps the broad one under it.
OUTRANKED_NAMES = {
    "airplane": (1, "helicopter"),
    "alarm": (1, "car; siren"),
    "drilling": (1, "jackhammer; sawing"),
    "engines": (
        4,
        "airplane; bus; car; drilling; helicopter; jackhammer; lawn mower; motorcycle; sawing; train; truck",
    ),
    "noise": (1, "rain; wind"),
    "water": (4, "noise; rain; thunderstorm"),
}
SQUARED_NAMES = "music; speech"  # AudioSet's commonest classes get middling scores on many other sounds
POOLED_PATCH_COUNT = 2
THRESHOLD = 0.2


class NameScorer:
    """Scores `NAMES`, from the probabilities of `audioset_classes` and, with `tag_weight`, those of `tag_classes`."""

    def __init__(self, audioset_classes: Sequence[str], tag_classes: Sequence[str], tag_weight: float) -> None:
        self.audioset_mask = _build_mask(AUDIOSET_CLASSES, audioset_classes)
        self.tag_mask = _build_mask(TAG_CLASSES, tag_classes)
        self.tag_weights = tag_weight * self.tag_mask.any(dim=1)
        self.exponents = torch.tensor([2 if name in SQUARED_NAMES.split("; ") else 1 for name in NAMES])
        self.narrower_mask = _build_mask({name: narrower for name, (_, narrower) in OUTRANKED_NAMES.items()}, NAMES)
        self.multiples = torch.tensor([OUTRANKED_NAMES.get(name, (0, ""))[0] for name in NAMES])

    def compute_scores(self, patch_probabilities: Tensor, tags: Tensor) -> Tensor:
        """Map ``(item_count, patch_count, 521)`` and ``(item_count, tag_count)`` to each name's score, from 0 to 1."""
        probabilities = patch_probabilities.topk(POOLED_PATCH_COUNT, dim=1).values.mean(dim=1)
        yamnet_scores = _select_maxima(probabilities, self.audioset_mask) ** self.exponents
        tag_scores = _select_maxima(tags, self.tag_mask).clamp_min(MIN_TAG)
        scores = yamnet_scores ** (1 - self.tag_weights) * tag_scores**self.tag_weights
        return (scores - self.multiples * _select_maxima(scores, self.narrower_mask)).clamp_min(0)


def _build_mask(members: Mapping[str, str], classes: Sequence[str]) -> Tensor:
    """Mark which of `classes` are among the `members` of each name, shape ``(name_count, class_count)``."""
    member_sets = [set(members.get(name, "").split("; ")) for name in NAMES]
    return torch.tensor([[label in member_set for label in classes] for member_set in member_sets])


def _select_maxima(values: Tensor, mask: Tensor) -> Tensor:
    """Return each name's maximum over the columns of `values` that `mask` marks, or 0 if it marks none."""
    return (values[:, None] * mask).amax(dim=2)
