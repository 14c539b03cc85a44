"""Invented names, dates and references, which a model can only copy and never guess."""

import random
from string import ascii_uppercase

_LISTS = {
    "first": "Amara|Bruno|Chiara|Dmitri|Elif|Farid|Greta|Hiroshi|Ines|Jonas|Kavya|Leif|Marisol|"
    "Nikolai|Odile|Priya|Quentin|Rosalind|Sanjay|Tamsin|Ulrich|Vera|Wendell|Ximena|Yusuf|Zofia",
    "stem": "Ash|Bram|Cald|Dun|Ever|Fen|Gal|Hart|Ing|Kes|Lind|Mor|Nor|Ock|Pem|Quar|Ros|Stan|Thorn|"
    "Ull|Vand|Wex|Yar|Zell",
    "ending": "berg|by|croft|dale|ford|holm|ley|mere|quist|ridge|ski|son|stead|ton|wick|worth",
    "month": "January|February|March|April|May|June|July|August|September|October|November|"
    "December",
    "road": "Street|Road|Lane|Avenue|Terrace|Close|Way",
    "trade": "Logistics|Foods|Systems|Textiles|Energy|Travel|Instruments|Supplies|Labs|Marine",
    "colour": "red|blue|green|black|white|grey|amber|silver|copper|navy|olive|ivory",
    "product": "desk lamp|rain jacket|coffee grinder|office chair|backpack|kettle|bookshelf|"
    "monitor stand|wool blanket|tool box|camping stove|wall clock|frying pan|bicycle pump",
    "team": "billing|shipping|security|design|support|research|legal|sales|facilities|payroll",
    "state": "pending|shipped|delayed|delivered|cancelled|on hold|returned",
    "topic": "sleep|running|saving money|houseplants|public speaking|cooking rice|learning Spanish|"
    "photography|packing light|job interviews|chess|cycling|writing|studying|gardening|swimming",
    "advice": "start small and build up slowly|keep a short diary of what works|ask a friend to "
    "join you|set aside the same hour each day|change one thing at a time|borrow what you need "
    "before you buy it|look back over your progress each week|learn the basics well|take a break "
    "when you are tired|find a local club|copy someone who does it well|plan the evening before",
    "chore": "update the handbook|review the budget|replace the old printers|train the new staff|"
    "check the fire doors|renew the insurance|tidy the shared drive|survey the customers|"
    "repaint the lobby|test the backups|shorten the weekly report|compare suppliers",
}
_CHOICES = {name: words.split("|") for name, words in _LISTS.items()}


def draw(rng: random.Random) -> dict[str, str]:
    """Returns one value of every kind, by the name that templates use for it."""

    def pick(name: str) -> str:
        return rng.choice(_CHOICES[name])

    def proper() -> str:
        return pick("stem") + pick("ending")

    def letters(count: int) -> str:
        return "".join(rng.choices(ascii_uppercase, k=count))

    number = rng.randint
    first, last, firm = pick("first"), proper(), proper()
    day, month = number(1, 28), pick("month")
    return {name: pick(name) for name in _CHOICES} | {
        "name": f"{first} {last}",
        "other": f"{pick('first')} {proper()}",
        "town": proper(),
        "place": proper(),
        "company": f"{firm} {pick('trade')}",
        "address": f"{number(2, 480)} {proper()} {pick('road')}",
        "email": f"{first}.{last}@{firm}.example".lower(),
        "site": f"https://{firm.lower()}.example/{pick('team')}/{number(100, 9999)}",
        "phone": f"{number(200, 989)}-555-{number(1000, 9999)}",
        "date": rng.choice(
            (f"{day} {month}", f"{month} {day}", f"{month} {day}, {number(2019, 2031)}")
        ),
        "day": f"{number(2019, 2031)}-{number(1, 12):02}-{day:02}",
        "time": f"{number(7, 21)}:{5 * number(0, 11):02}",
        "reference": rng.choice(
            (
                f"{letters(2)}-{number(10000, 99999)}",
                f"{letters(3)}{number(1000, 9999)}",
                str(number(10**6, 10**7 - 1)),
            )
        ),
        "price": f"${number(12, 980)}.{number(0, 99):02}",
        "count": str(number(2, 95)),
        "number": str(number(101, 9899)),
        "item": f"{pick('colour')} {pick('product')}",
        "advice2": pick("advice"),
    }


def sample_text(rng: random.Random, *templates: str) -> str:
    """Returns one of the templates, with fresh values."""
    return rng.choice(templates).format(**draw(rng))
