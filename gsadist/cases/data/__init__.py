"""Constants of the bundled studies."""

import csv
from importlib.resources import files


def table(name: str) -> list[dict[str, str]]:
    text = files(__name__).joinpath(name).read_text(encoding="utf-8")
    return list(csv.DictReader(text.splitlines()))
