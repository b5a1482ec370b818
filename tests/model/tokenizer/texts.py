"""Generates seeded random text that covers a tokenizer's edge cases."""

from collections.abc import Sequence
from random import Random

WORDS = [
    *("the", "The", "THE", "and", "caravan", "camel", "desert", "water", "there", "oasis"),
    *("naïve", "Straße", "İstanbul", "ǅungla", "пустыня", "вода", "έρημος", "قافلة", "מדבר"),
    *("रेगिस्तान", "ทะเลทราย", "沙漠", "商队", "らくだ", "キャラバン", "사막", "x_y", "Ġt"),
]
CONTRACTIONS = ["'s", "'t", "'re", "'ve", "'m", "'ll", "'d", "'S", "'LL", "'Re", "'ſ", "’s", "'"]
# Every Unicode White_Space character, then non-whitespace control and zero-width characters.
SPACES = [
    *"\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000",
    *map(chr, range(0x2000, 0x200B)),
    *"\x00\x1c\x1f\u180e\u200b\u2060\ufeff▁",
]
COMMON_SPACES = [" ", " ", "  ", "\n", "\n\n", "\r\n", "\t", " \n"]
DIGITS = "0123456789" * 4 + "٣७９²½Ⅷ〇𝟗"
PUNCTUATION = [*'!"#$%&()*+,-./:;<=>?@[\\]^_`{|}~…—«。\ufffd', "...", "<0x41>", "<0x0A>"]
EMOJI = ["🐪", "🙂", "👍🏽", "👩\u200d🚀", "🇲🇦", "❤\ufe0f", "1\ufe0f\u20e3"]
COMBINING_MARKS = "\u0301\u0308\u0323\u093f\u0e31\u20d7"
# Latin, Greek, Cyrillic, Arabic, Devanagari, kana, Han, Hangul, emoji, and all code points.
UNICODE_RANGES = [
    *((0x61, 0x7B), (0x20, 0x7F), (0xA0, 0x250), (0x370, 0x400), (0x400, 0x460), (0x600, 0x700)),
    *((0x900, 0x980), (0x3040, 0x3100), (0x4E00, 0xA000), (0xAC00, 0xD7A4), (0x1F300, 0x1F700)),
    *((0, 0xD800), (0xE000, 0x20000), (0xE000, 0x110000)),
]


def generate_fragment(rng: Random, added_tokens: Sequence[str]) -> str:
    match rng.randrange(16):
        case 0 | 1 | 2:
            return " " + rng.choice(WORDS)
        case 3 | 4:
            return rng.choice(WORDS)
        case 5:
            return rng.choice(CONTRACTIONS)
        case 6:
            return "".join(rng.choices(SPACES, k=rng.randint(1, 3)))
        case 7 | 8:
            return rng.choice(COMMON_SPACES) * rng.choice([1, 1, 1, 2, 9])
        case 9:
            return "".join(rng.choices(DIGITS, k=rng.randint(1, 8)))
        case 10:
            return rng.choice(PUNCTUATION) * rng.choice([1, 1, 2, 5])
        case 11:
            return rng.choice([*EMOJI, *COMBINING_MARKS])
        case 12 | 13 if added_tokens:
            token = rng.choice(added_tokens)
            return token if rng.random() < 0.85 else token[:-1]
        case _:
            unicode_range = rng.choice(UNICODE_RANGES)
            return "".join(chr(rng.randrange(*unicode_range)) for _ in range(rng.randint(1, 5)))


def generate_text(rng: Random, added_tokens: Sequence[str], max_fragments: int) -> str:
    fragment_count = rng.randint(0, max_fragments)
    return "".join(generate_fragment(rng, added_tokens) for _ in range(fragment_count))
