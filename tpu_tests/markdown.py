"""Pieces of the hardware report, as lists of lines."""


def table(heading, rows):
    return [
        "| " + " | ".join(map(str, row)) + " |" for row in (heading, ["---"] * len(heading), *rows)
    ]


def quoted(text):
    return [f"    {line}" for line in text.splitlines()[-40:]]
