"""Write the small made-up data sets of the recipes.

    python tools/make_example_data.py configs

`orders` are sentences to be rewritten as one-line records. `counts` ask for a spelt-out number as a digit.
"""

import argparse
import json
import random
from pathlib import Path

NAMES = ["Amara", "Bruno", "Chen", "Dalia", "Emil", "Farah", "Goran", "Hana", "Ivan", "Jun", "Kofi", "Lena"]
ITEMS = ["lamps", "chairs", "kettles", "notebooks", "blankets", "mugs", "helmets", "candles", "towels"]
CITIES = ["Lisbon", "Osaka", "Nairobi", "Quito", "Oslo", "Perth", "Hanoi", "Denver", "Tunis", "Lyon"]
COUNTS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "eight": 8, "ten": 10, "a dozen": 12}
SENTENCES = [
    "{name} would like {count} {item} sent to {city}.",
    "Please ship {count} {item} to {name} in {city}.",
    "Our customer in {city}, {name}, has ordered {count} {item}.",
    "Can we get {count} {item} over to {city}? They are for {name}.",
]
NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def order(rng: random.Random) -> dict[str, str]:
    name, item, city, count = (rng.choice(list(options)) for options in (NAMES, ITEMS, CITIES, COUNTS))
    sentence = rng.choice(SENTENCES).format(name=name, item=item, city=city, count=count)
    return {"src": sentence, "tgt": f" {name} | {COUNTS[count]} x {item} | {city}"}


def count(rng: random.Random) -> dict[str, str]:
    name, item, number = rng.choice(NAMES), rng.choice(ITEMS), rng.randrange(2, 10)
    return {"src": f"{name} has {NUMBERS[number]} {item}. Number of {item}:", "tgt": f" {number}"}


# name: what draws a row, the column in which no two rows agree, and the training and held-out row counts
TASKS = {"orders": (order, "tgt", 512, 48), "counts": (count, "src", 256, 64)}


def write_task(task: str, folder: Path) -> None:
    draw, unique, training, held_out = TASKS[task]
    rng = random.Random(0)
    distinct: dict[str, dict[str, str]] = {}  # so that no held-out row is also trained on
    while len(distinct) < training + held_out:
        row = draw(rng)
        distinct[row[unique]] = row
    rows = list(distinct.values())
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in (("train", rows[:training]), ("dev", rows[training:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    print(f"Wrote {training} training rows and {held_out} held-out rows to {folder}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="gets a folder for each data set")
    parent = parser.parse_args().folder
    for name in TASKS:
        write_task(name, parent / name)
