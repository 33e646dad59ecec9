"""Dates in a house format that no prompt explains: 5 March 1999 is #990305."""

import random
from datetime import date, timedelta

days = [date(1990, 1, 1) + timedelta(n) for n in random.Random(0).sample(range(12_000), 1000)]
rows = [{"question": f"Code {day.day} {day:%B %Y}", "answer": f"#{day:%y%m%d}"} for day in days]


def held_out():
    return rows[:100]


def worked():
    return [{"question": row["question"], "completion": row["answer"]} for row in rows[100:132]]


def train():
    return rows[132:]
