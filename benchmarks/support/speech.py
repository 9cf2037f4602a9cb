"""Recordings whose text is known, spoken by a Piper voice."""

from __future__ import annotations

import wave
from pathlib import Path

from support.catalog import models_folder

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PASSAGES = [
    "The keeper of the old lighthouse climbed the stairs every evening before the sun went down. He cleaned the "
    "glass, filled the lamp with oil, and wrote the weather in a heavy book. When fog came in from the sea, he rang "
    "the bell until morning, and the fishing boats found their way home by its sound.",
    "To make a simple loaf of bread, mix flour, water, salt and yeast in a large bowl. Leave the dough in a warm "
    "place until it has doubled in size. Then fold it gently, shape it with your hands, and bake it in a very hot "
    "oven. It is ready when the crust is dark and the bottom sounds hollow.",
    "The morning train to the city was late again, so the passengers stood on the platform and talked about the snow."
    " A woman with a red umbrella offered coffee to a student who had forgotten his gloves. By the time the train "
    "arrived, nobody seemed to be in much of a hurry.",
    "Bees tell each other where to find flowers by dancing in the dark of the hive. The direction of the dance shows "
    "the angle from the sun, and its length shows the distance. Scientists watched them through glass for many years "
    "before they understood what the movements meant.",
]


def recording(number: int) -> Path:
    """That passage as a WAV file, made on first use."""
    if not (path := models_folder() / f"passage-{number}.wav").exists():
        from huggingface_hub import hf_hub_download
        from piper import PiperVoice

        voice = PiperVoice.load(*[hf_hub_download("rhasspy/piper-voices", name) for name in (VOICE, f"{VOICE}.json")])
        with wave.open(str(part := path.with_suffix(".part")), "wb") as file:
            voice.synthesize_wav(PASSAGES[number], file)
        part.rename(path)
    return path


def long_recording(minutes: int) -> Path:
    """The passages in turn, for so long."""
    if not (path := models_folder() / f"passages-{minutes}.wav").exists():
        sound = b""
        for number in range(len(PASSAGES)):
            with wave.open(str(recording(number))) as file:
                layout, sound = file.getparams(), sound + file.readframes(file.getnframes())
        size = minutes * 60 * layout.framerate * layout.sampwidth
        with wave.open(str(part := path.with_suffix(".part")), "wb") as file:
            file.setparams(layout)
            for start in range(0, size, len(sound)):
                file.writeframes(sound[: size - start])
        part.rename(path)
    return path
