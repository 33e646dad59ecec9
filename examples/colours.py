"""Pictures of a circle and a square in two colours."""

import random

from PIL import Image, ImageDraw

COLOURS = ["red", "green", "blue", "yellow", "purple", "orange"]


def draw(seed):
    rng = random.Random(seed)
    circle, square = rng.sample(COLOURS, 2)
    image = Image.new("RGB", (256, 256), "white")
    pen = ImageDraw.Draw(image)
    shapes = (pen.ellipse, circle), (pen.rectangle, square)
    for (shape, colour), left in zip(shapes, rng.sample([10, 140], 2), strict=True):
        top, size = rng.randrange(10, 140), rng.randrange(60, 105)
        shape([left, top, left + size, top + size], fill=colour)
    return {"question": "What colour is the circle?", "image": image, "answer": circle}


def train():
    return [draw(seed) for seed in range(1000, 1200)]


def held_out():
    return [draw(seed) for seed in range(30)]


def shuffled():
    """Each answer with another row's picture: a model that looks can only score by chance."""
    rows = held_out()
    return [row | {"image": rows[index - 1]["image"]} for index, row in enumerate(rows)]


def only_the_colour(completions, answer):
    replies = [text.strip(" .\n").lower() for text in completions]
    return [float(reply == colour) for reply, colour in zip(replies, answer, strict=True)]
