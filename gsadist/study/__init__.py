"""The validated study and its file."""

from gsadist.study.files import StudySource, load_study
from gsadist.study.study import Study

__all__ = ["Study", "StudySource", "load_study"]
