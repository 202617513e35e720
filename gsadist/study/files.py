"""Study files and bundled studies."""

import os
import tomllib
from pathlib import Path

from gsadist import cases
from gsadist.errors import InputError, suggest
from gsadist.schema import located
from gsadist.study.study import Study
from gsadist.tables import read_text

StudySource = Study | str | os.PathLike[str]


def load_study(source: StudySource) -> Study:
    """A study from a TOML file, or a bundled one by name.

    >>> load_study("ishigami").layout.compounds
    ('y',)
    """
    if isinstance(source, Study):
        return source
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"Expected a Study, a path or a bundled name, not {source!r:.60}.")
    path = Path(source)
    if not path.is_file():
        if source in cases.NAMES:
            return Study(**cases.study(str(source)))
        raise InputError(
            f"{source} is neither a study file nor a bundled study. "
            f"{suggest(str(source), cases.NAMES)}"
        )
    text = read_text(path)
    with located(str(path)):
        try:
            keys = tomllib.loads(text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            hint = "" if path.suffix == ".toml" else f" For a model file, run: gsadist init {path}"
            raise InputError(f"This is not valid TOML: {error}.{hint}") from None
        return Study(path.parent, **keys)
