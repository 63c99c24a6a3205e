"""Word problems in the style of GSM8K, from model-generated templates. For timing, not scoring."""

import random

import datasets

NAMES = ["Ada", "Bruno", "Chen", "Dara", "Emil", "Farah", "Gus", "Hana"]
GOODS = ["apples", "pencils", "muffins", "stamps", "candles", "tickets"]
SPLIT_SIZES = {"train": 5, "test": 100}


def make_problem(rng: random.Random) -> dict[str, str]:
    name = rng.choice(NAMES)
    goods = rng.choice(GOODS)
    boxes = rng.randint(3, 9)
    per_box = rng.randint(10, 40)
    kept = rng.randint(2, 20)
    price = rng.randint(2, 9)
    total = boxes * per_box
    sold = total - kept
    income = sold * price
    question = (
        f"{name} buys {boxes} boxes of {goods} for the market on Saturday. "
        f"Each box holds {per_box} {goods}. "
        f"{name} keeps {kept} of them for a neighbour and sells all the others for ${price} each. "
        f"How much money does {name} make?"
    )
    answer = (
        f"{name} has {boxes} * {per_box} = {total} {goods}. "
        f"After keeping {kept}, there are {total} - {kept} = {sold} {goods} left to sell. "
        f"They bring in {sold} * {price} = {income} dollars.\n#### {income}"
    )
    return {"question": question, "answer": answer}


def load(**_: object) -> datasets.DatasetDict:
    """The data set that word_problems.yaml names. It is the same on every call."""
    rng = random.Random(0)
    splits = {
        split: datasets.Dataset.from_list([make_problem(rng) for _ in range(size)])
        for split, size in SPLIT_SIZES.items()
    }
    return datasets.DatasetDict(splits)
