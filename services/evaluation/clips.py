"""Generated videos with known answers: a moving shape, and two signs that come and go."""

import math
import random
from dataclasses import dataclass

from PIL import Image, ImageDraw, ImageFont

from shoal.services.engine.spec import ModelSpec
from shoal.services.engine.tokenizer import Tokenizer
from shoal.services.evaluation.needles import WORDS
from shoal.services.evaluation.questions import Document, Question
from shoal.services.media import layout

_COLOURS = ("red", "green", "blue", "yellow", "purple", "orange")
_CORNERS = {"circle": 64, "square": 4, "triangle": 3}
_BACKGROUNDS = ("white", "whitesmoke", "gainsboro", "ivory")
_TEXT_TOKENS_BY_FRAME, _OTHER_TOKENS = 13, 64
_SIGN_SHARE = 1 / 4  # of the frames, for each of the two signs
_ANSWER_TOKENS = 16


@dataclass(frozen=True)
class _Clip:
    """A seeded video, which is drawn again whenever its tiles are needed."""

    side: int
    frames: int
    colour: str
    shape: str
    signs: tuple[tuple[str, range], ...]
    seed: float

    def render(self) -> layout.MediaItem:
        """Draws the frames, no two of which are alike."""
        rng, side = random.Random(self.seed), self.side
        background, phase = rng.choice(_BACKGROUNDS), rng.uniform(0, 7)
        font = ImageFont.load_default(side // 8)
        sign_at = side * rng.uniform(0.4, 0.6), side * rng.choice((0.12, 0.88))
        frames = []
        for index in range(self.frames):
            draw = ImageDraw.Draw(image := Image.new("RGB", (side, side), background))
            angle = phase + 0.4 * index
            centre = (
                side * (0.5 + 0.3 * math.sin(angle)),
                side * (0.5 + 0.1 * math.cos(0.7 * angle)),
            )
            draw.regular_polygon((centre, side * 0.16), _CORNERS[self.shape], fill=self.colour)
            for text in (text for text, span in self.signs if index in span):
                draw.text(sign_at, text, "black", font, anchor="mm")
            frames.append(image.tobytes())
        return layout.video(frames, range(self.frames), self.frames)


def clip(tokenizer: Tokenizer, spec: ModelSpec, tokens: int, rng: random.Random) -> Document:
    """Returns questions on a video of about so many tokens, or as long as the model takes."""
    vision = spec.vision
    assert vision is not None
    fitting = (tokens - _OTHER_TOKENS) // (vision.tokens + _TEXT_TOKENS_BY_FRAME)
    frames = max(min(fitting, vision.most_frames), 2)
    length, half = math.ceil(_SIGN_SHARE * frames), frames // 2
    word, number = rng.choice(WORDS), str(rng.randrange(100, 1000))
    starts = [first + rng.randint(0, half - length) for first in rng.sample((0, half), 2)]
    spans = (range(start, start + length) for start in starts)
    colour, shape = rng.choice(_COLOURS), rng.choice(list(_CORNERS))
    signs = tuple(zip((word.upper(), number), spans, strict=True))
    video = _Clip(vision.side, frames, colour, shape, signs, rng.random())

    def prompt(question: str, item: layout.MediaItem) -> layout.MediaPrompt:
        turn = {"role": "user", "content": layout.parts_of(["", question], ["video"])}
        return layout.illustrated(tokenizer, vision, spec.vocabulary, [dict(turn)], [item])

    asks = [
        ("What color is the moving shape?", "The color of the shape is", colour),
        ("What shape is moving in the video?", "The moving shape is a", shape),
        ("What word is written in the video?", 'The word written in the video is "', word),
        ("What number is written in the video?", "The number written in the video is", number),
    ]
    item, questions = video.render(), []
    for question, lead, answer in asks:
        with_lead = prompt(question, item).tokens + tokenizer.encode(f" {lead}", whole=False)
        questions.append(Question("video", with_lead, [answer], answer_tokens=_ANSWER_TOKENS))
    return Document(tokens, questions, lambda: prompt("", video.render()).tiles)
