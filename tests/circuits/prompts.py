"""Prompts after Wang et al. 2022. A source has other names in all three places, and so another answer."""

import random

import mechfourier as mf


def indirect_objects(count):
    names = [" Mary", " John", " Tom", " James", " Dan", " Martin", " Amy", " Anna", " Sarah", " Paul", " Kate", " Jim"]
    rng, both = random.Random(0), ([], [])
    for _ in range(count):
        people = rng.sample(names, 4)
        place, thing = rng.choice(["store", "park", "school"]), rng.choice(["drink", "ball", "book"])
        flip = rng.choice([1, -1])
        for own, (to, giver) in zip(both, [people[:2], people[2:]], strict=True):
            first, second = [to, giver][::flip]
            own.append((f"When{first} and{second} went to the {place},{giver} gave a {thing} to", to))
    return [mf.Problems(*zip(*own, strict=True)) for own in both]
