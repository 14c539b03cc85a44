"""Endless plain prose to bury facts in, so that no test or demo needs a download.

It mentions numbers and names of its own, so a fact does not stand out by having them.
"""

import random
from collections.abc import Iterator

_WORDS = {
    "person": "the harbour master|a young surveyor|the miller's daughter|an old ferryman|"
    "the schoolteacher|a travelling doctor|the night watchman|the baker|a retired judge|"
    "the postmistress|a visiting painter|the blacksmith|an apprentice printer|the innkeeper",
    "place": "the lower market|the stone bridge|the north road|the salt marsh|the town hall|"
    "the old quarry|the railway yard|the orchard|the lighthouse|the river mouth|the chapel|"
    "the upper meadow|the customs house|the public garden",
    "goods": "timber|wool|flour|coal|apples|rope|bricks|cheese|lamp oil|paper|barley|glass|tea",
    "time": "Early in the spring|After the autumn rains|On most mornings|Late that evening|"
    "During the long winter|By the end of the summer|A week before the fair|At low tide|"
    "The following year|Soon after dawn|On market days|Once the snow had gone",
    "weather": "a thick fog|a warm wind|steady rain|a hard frost|a sudden storm|bright sunshine",
    "work": "mend the fences|clear the ditches|paint the boats|count the stores|repair the roof|"
    "plant new hedges|sweep the square|copy the old maps|widen the path|sort the letters",
    "view": "a waste of money|long overdue|harder than it looked|good for trade|"
    "a matter for the council|best left until later|the talk of the valley",
}
_SENTENCES = (
    "{time}, {person} walked from {place} to {place2} to ask about the price of {goods}.",
    "{time}, {weather} settled over {place}, and few people left their houses.",
    "Carts loaded with {goods} waited near {place} while {person} checked the papers.",
    "It took {number} days to {work}, which {person} thought was {view}.",
    "Nobody at {place} could remember when {goods} had last been so scarce.",
    "{person} offered to {work} in return for a share of the {goods}.",
    "In {year} the town built a shed beside {place} to keep its {goods} dry.",
    "{time}, {person} met {person2} at {place}, and they talked until dark.",
    "The plan to {work} was {view}, according to {person}.",
    "About {number} families lived between {place} and {place2} in those days.",
    "When {weather} reached {place}, the traders covered their {goods} and went home.",
    "Children liked to watch {person} at work, though they were often sent away to {work}.",
    "A letter from {person} describes {place} as it stood in {year}.",
    "Most of the {goods} went down the river, and the rest was sold at {place}.",
    "{time}, volunteers gathered at {place} to {work}.",
    "There was some argument over who should {work}, but {person} settled it fairly.",
)


def sentences(rng: random.Random) -> Iterator[str]:
    """Yields random sentences without end."""
    choices = {kind: words.split("|") for kind, words in _WORDS.items()}
    while True:
        words = {"number": str(rng.randint(3, 400)), "year": str(rng.randint(1820, 1930))}
        for kind, options in choices.items():
            words[kind], words[f"{kind}2"] = rng.sample(options, 2)
        sentence = rng.choice(_SENTENCES).format(**words)
        yield sentence[0].upper() + sentence[1:]
