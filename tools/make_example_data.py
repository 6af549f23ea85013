"""Write a small made-up data set: orders in prose, to be rewritten as one-line records.

python tools/make_example_data.py outputs/example-data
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


def order(rng: random.Random) -> dict[str, str]:
    name, item, city, count = (rng.choice(list(options)) for options in (NAMES, ITEMS, CITIES, COUNTS))
    sentence = rng.choice(SENTENCES).format(name=name, item=item, city=city, count=count)
    return {"src": f"Order: {sentence}\nRecord:", "tgt": f" {name} | {COUNTS[count]} x {item} | {city}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    rng = random.Random(0)
    distinct: dict[str, dict[str, str]] = {}  # by answer, so that no held-out order is also trained on
    while len(distinct) < 560:
        row = order(rng)
        distinct[row["tgt"]] = row
    rows = list(distinct.values())
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in (("train", rows[:512]), ("dev", rows[512:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    print(f"Wrote 512 training rows and 48 held-out rows to {folder}")


if __name__ == "__main__":
    main()
