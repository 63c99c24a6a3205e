"""Arithmetic word problems in the style of GSM8K, from model-generated templates. For timing, not for scoring."""

import random

import datasets

NAMES = ["Ada", "Bruno", "Chen", "Dara", "Emil", "Farah", "Gus", "Hana"]
GOODS = ["apples", "pencils", "muffins", "stamps", "candles", "tickets"]


def problem(rng: random.Random) -> dict[str, str]:
    name, goods = rng.choice(NAMES), rng.choice(GOODS)
    boxes, each, kept, price = (
        rng.randint(3, 9),
        rng.randint(10, 40),
        rng.randint(2, 20),
        rng.randint(2, 9),
    )
    total, sold = boxes * each, boxes * each - kept
    question = (
        f"{name} buys {boxes} boxes of {goods} for the market on Saturday. Each box holds {each} {goods}. {name} keeps "
        f"{kept} of them for a neighbour and sells all the others for ${price} each. How much money does {name} make?"
    )
    answer = (
        f"{name} has {boxes} * {each} = {total} {goods}. After keeping {kept}, there are {total} - {kept} = {sold} "
        f"{goods} left to sell. They bring in {sold} * {price} = {sold * price} dollars.\n#### {sold * price}"
    )
    return {"question": question, "answer": answer}


def load(**_: object) -> datasets.DatasetDict:
    rng = random.Random(0)
    sizes = {"train": 5, "test": 100}
    return datasets.DatasetDict(
        {
            split: datasets.Dataset.from_list([problem(rng) for _ in range(size)])
            for split, size in sizes.items()
        }
    )
