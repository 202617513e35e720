"""Reads a GNU MCSim or SBML file, told apart by content, into the keys of an `OdeModel`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gsadist.errors import InputError, require

MAX_BYTES = 50_000_000


def read_model(path: Path, inputs: Mapping[str, Any], start: Any) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(
                f"{path} is larger than {MAX_BYTES // 10**6} MB, the limit for a model."
            )
        # Only comments hold more than ASCII, and they come in every encoding.
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"Cannot read the model {path}: {error.strerror}.") from None
    try:
        if not text.lstrip().startswith("<"):
            from gsadist.models.mcsim.translate import translate

            return translate(
                text, str(path), inputs, start if isinstance(start, int | float) else 0
            )
        if inputs:
            raise InputError("model.inputs is for MCSim files. For SBML, use `set` or [[doses]].")
        require("libsbml", "sbml")
        from gsadist.models.sbml.translate import read

        return read(path)
    except RecursionError:
        raise InputError(f"{path} has an expression that nests too deeply. Split it up.") from None
