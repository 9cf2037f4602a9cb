"""Speech to text, with Whisper."""

from strop.speech.transcriber import Transcriber
from strop.speech.transcript import Segment, Transcript

__all__ = ["Segment", "Transcriber", "Transcript"]
