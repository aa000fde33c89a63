"""The detector of a reply that repeats itself."""

import base64
import json
import pickle
import random
import textwrap
from pathlib import Path

import pytest

from stopwhen.conditions.loops._stutter import Stutter

REAL = json.loads((Path(__file__).parents[1] / "data" / "small_model_replies.json").read_text(encoding="utf-8"))
WORDS = ["the", "river", "runs", "past", "an", "old", "mill", "where", "nobody", "works", "and", "birds", "nest"]


def prose(length, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=length))[: length - 2] + ". "


def escaped(text):
    return json.dumps({"content": text})


def lines(template, count=500):
    return "".join(template.replace("@", str(number)) + "\n" for number in range(1, count + 1))


def grid(cell, size):
    return [[cell] * size] * size


def cut(text, size=4):
    """The unit, and how much had been fed."""
    stutter = Stutter()
    for start in range(0, len(text), size):
        if unit := stutter.feed(text[start : start + size]):
            return unit, start + size
    return None, None


#: The unit, and the characters of it within which the cut comes.
LOOPS = {
    "word": ("very ", 1000),
    "word on a line": ("Done\n", 1000),
    "phrase": ("I am sorry, ", 1000),
    "sentence": ('He said, "Let me check the file (again)."\n', 1100),
    "paragraph": (prose(300, 1) + "\n\n", 1900),
    "long paragraph": (prose(1000, 2), 4000),
    "longest paragraph": (prose(1990, 3), 7000),
    "Chinese": ("我需要再检查一下这个文件。", 450),
    "Chinese word": ("非常", 450),
    "Russian": ("Я не знаю. ", 650),
    "code": ("    result = check(result, value, strict)\n", 1600),
    "cycle of table rows": ("| Mars | red |\n| Venus | white |\n| Earth | blue |\n", 1100),
    "one character": ("!", 6200),
    "numbers": ("0, ", 6200),
}
CHORUS = "Oh, carry me home tonight\nUnder the harbour light\nCarry me, carry me home\nI will no longer roam\n\n"
RECORD = {"name": "", "email": "", "age": 0, "active": False, "address": None}
GOOD = {
    "prose": prose(30_000),
    "distinct items": "".join(f"{number}. {prose(60, number)}\n" for number in range(300)),
    "templated items": lines("@. Check that server @ is up and running."),
    "items with a shared line": lines("@. Server @\n   Check that it is up and running."),
    "answer key": lines("@. True"),
    "form": lines("@. Your answer here", 300),
    "bare numbers": lines("@. "),
    "counting": ", ".join(map(str, range(5000))),
    "FizzBuzz": "\n".join("Fizz" * (n % 3 == 0) + "Buzz" * (n % 5 == 0) or str(n) for n in range(1, 2000)),
    "table of equal cells": lines("| @ | yes | yes | yes | not yet known | N/A | N/A |"),
    "table of equal rows": "| TBD | TBD | TBD |\n" * 100,
    "wide table": "|" + ("-" * 200 + "|") * 12 + "\n" + lines("| @" + " " * 600 + "| x |", 20),
    "CSV": lines("@,Paris,France,0,0,0,active"),
    "CSV of equal rows": "yes,no,yes,no\n" * 100,
    "records": json.dumps([{"id": number, **RECORD} for number in range(200)], indent=2),
    "placeholder records": json.dumps([RECORD] * 12, indent=2),
    "placeholder cards": f'<div class="card"><p>{prose(200)}</p></div>\n' * 12,
    "zero matrix": json.dumps(grid(0.0, 32)),
    "bare zero matrix": ("0 " * 40 + "\n") * 40,
    "zero vector": str([0.0] * 768),
    "vector of None": str([None] * 400),
    "board of words": json.dumps(grid("empty", 19)),
    "board of dots": (". " * 19 + "\n") * 19,
    "Chinese board": ("十" * 19 + "\n") * 19,
    "board of emoji": ("🟩" * 20 + "\n") * 20,
    "boilerplate": lines("def get_@(self):\n    if self.closed:\n        raise Closed\n    return self.fields[@]\n"),
    "unrolled code": "    state = mix(state, key, rounds)\n" * 16,
    "box": "+" + "-" * 78 + "+\n" + ("|" + " " * 78 + "|\n") * 50 + "+" + "-" * 78 + "+",
    "rulers": "=" * 1000 + "\nTitle\n" + "─" * 1000,
    "base64": base64.b64encode(b"BM6" + bytes(3000) + b"end").decode(),
    "wrapped base64": textwrap.fill(base64.b64encode(b"\xff\x00\x00" * 1000).decode(), 76),
    "song": "".join(prose(200, verse) + "\n\n" + CHORUS * 2 for verse in range(5)) + CHORUS * 4,
    "outro": "La la la, la la la la, sing along\n" * 20,
    "log": lines("12:00:@ INFO worker is waiting for the next job"),
    "log without times": "WARNING connection refused, trying again\n" * 15,
}


@pytest.mark.parametrize("before", [0, 20_011])
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_cut_soon(name, before):
    unit, within = LOOPS[name]
    found, fed = cut(prose(30_000)[:before] + unit * (8000 // len(unit)))
    assert len(found) == len(unit)
    assert found in unit * 2
    assert fed - before <= within


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_cut_in_tool_arguments(name):
    unit, within = LOOPS[name]
    written = json.dumps(unit)[1:-1]
    found, fed = cut(escaped(unit * (8000 // len(unit))))
    assert found in written * 2
    assert fed <= within * len(written) / len(unit) + 128


def test_the_unit_starts_where_the_loop_did():
    assert cut("Well:" + "I am sorry. " * 200)[0] == "I am sorry. "


@pytest.mark.parametrize("write", [str, escaped])
@pytest.mark.parametrize("characters", [" ", "\n", " \n\t\r"])
def test_endless_white_space_is_cut(characters, write):
    text = write('{"a":' + "".join(random.Random(0).choices(characters, k=2000)))
    unit, fed = cut(text)
    assert unit in text
    assert json.loads(f'"{unit}"', strict=False).isspace()
    assert fed <= 1000


@pytest.mark.parametrize("write", [str, escaped])
@pytest.mark.parametrize(
    "template",
    [
        "@. It helps you to relax.",
        "  @) It helps you to relax.\n",
        "**@.** Go to bed now.",
        "@、这是很好的学习方法。",
    ],
)
def test_a_rising_list_number_hides_no_loop(template, write):
    text = write(lines(template))
    unit, fed = cut(text)
    assert unit in text
    assert len(unit) < 2 * len(write(template))
    assert fed < 1600


@pytest.mark.parametrize("write", [str, escaped])
@pytest.mark.parametrize("name", GOOD)
def test_a_good_reply_is_left_alone(name, write):
    assert cut(write(GOOD[name])) == (None, None)


def test_it_starts_anew_after_a_loop():
    stutter = Stutter()
    assert stutter.feed("again " * 1000) == "again "
    assert stutter.feed("again " * 100) is None
    assert stutter.feed("again " * 100) == "again "


def test_odd_characters_are_no_trouble():
    assert Stutter().feed("") is None
    for unit in ("\ud83d broken pair ", "\\ud83d half an escape \\u12 ", "\0 a null byte "):
        assert cut(unit * 1000)[0] == unit


def test_memory_is_bounded():
    stutter = Stutter()
    assert stutter.feed(prose(300_000)) is None
    assert len(pickle.dumps(stutter)) < 13_000


@pytest.mark.parametrize("seed", range(40))
def test_the_pieces_have_no_say(seed):
    rng = random.Random(seed)
    unit, _ = rng.choice(list(LOOPS.values()))
    ending = rng.choice([unit * (8000 // len(unit)), lines("@. It helps you to relax.")])
    text = rng.choice(list(GOOD.values()))[: rng.randrange(5000)] + ending[: rng.randrange(4000)] + prose(500)
    expected, at = cut(text, 1)
    stutter, start, end, found = Stutter(), 0, 0, None
    while end < len(text) and not found:
        start, end = end, end + rng.randint(0, rng.choice([3, 50, 5000]))
        found = stutter.feed(text[start:end])
    assert found == expected == Stutter().feed(text)
    assert at is None or start < at <= end


@pytest.mark.parametrize("reply", REAL["replies"], ids=lambda reply: reply["prompt"][:20])
def test_a_real_model(reply):
    stutter = Stutter()
    at = next((count for count, piece in enumerate(reply["pieces"], 1) if stutter.feed(piece)), None)
    if reply["repeats_from"] is None:
        assert at is None
    else:
        assert 0 < at - reply["repeats_from"] < 700
