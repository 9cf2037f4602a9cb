"""Files as users have them, read as model inputs."""

import struct

import numpy as np
import pytest
from PIL import Image
from scipy.io import wavfile

from strop import InputError
from strop.ir import Quantization, symbol
from strop.runtime.binding import Spec
from strop.tools.audio import read_audio, read_wav
from strop.tools.images import Scaling, read_image
from strop.tools.inputs import read_arrays, read_lines

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
GREY = PIXELS[..., 0]


def spec(dtype, *shape, quantization=None):
    return Spec("x", shape, np.dtype(dtype), quantization)


@pytest.fixture
def saved(tmp_path):
    def save(image, name="an ïmage.png", **options):
        (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(tmp_path / name, **options)
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("mode", "name"),
    [("1", "a.png"), ("L", "a.png"), ("LA", "a.png"), ("P", "a.gif"), ("RGBA", "a.png"), ("CMYK", "a.tif")],
)
def test_every_mode_becomes_rgb(saved, mode, name):
    image = Image.fromarray(PIXELS).convert(mode)
    np.testing.assert_array_equal(read_image(saved(image, name), spec("uint8", 1, 6, 8, 3))[0], image.convert("RGB"))


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_sixteen_bits_are_scaled_not_clipped(saved, name):
    np.testing.assert_array_equal(read_image(saved(GREY * np.uint16(257), name), spec("uint8", 6, 8)), GREY)


def test_transparent_pixels_are_white(saved):
    assert (read_image(saved(np.zeros((6, 8, 4), np.uint8)), spec("uint8", 1, 6, 8, 3)) == 255).all()


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_undone(saved, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    np.testing.assert_array_equal(read_image(saved(np.rot90(PIXELS, turns), exif=exif), spec("uint8", 6, 8, 3)), PIXELS)


def test_channels_first_with_scaling_for_each_channel(saved):
    result = read_image(saved(PIXELS), spec("float32", symbol("n"), 3, 6, 8), Scaling([1, 2, 3], [2, 4, 8]))
    np.testing.assert_array_equal(result[0], ((PIXELS - np.array([1, 2, 3])) / [2, 4, 8]).transpose(2, 0, 1))


def test_a_free_width_keeps_the_proportions(saved):
    assert read_image(saved(PIXELS), spec("uint8", 1, 3, 12, symbol("w"))).shape == (1, 3, 12, 16)


def test_quantised_inputs_take_raw_or_scaled_pixels(saved):
    wanted = spec("int8", 1, 6, 8, 3, quantization=Quantization(0.5, -100))
    np.testing.assert_array_equal(read_image(saved(PIXELS), wanted)[0], PIXELS.astype(int) - 128)
    np.testing.assert_array_equal(
        read_image(saved(PIXELS), wanted, Scaling([0], [2]))[0], np.minimum(PIXELS.astype(int) - 100, 127)
    )


@pytest.mark.parametrize(
    ("wanted", "scaling", "message"),
    [
        (spec("float32", 1, 6, 8, 3), None, "--mean and --std"),
        (spec("float32", 1, 6, 8, 3), Scaling([0, 0], [1]), "1 or 3"),
        (spec("float32", 1, 6, 8, 3), Scaling([0], [0]), "no std may be 0"),
        (spec("float32", 1, 6, 8, 3), Scaling([0.5], [0.2, 0.4, 0.5]), "--mean 127.5 --std 51,102,127.5"),
        (spec("uint8", 1, 640), None, r"is an image, but input 'x' is uint8\[1, 640\]"),
    ],
)
def test_images_that_cannot_be_used(saved, wanted, scaling, message):
    with pytest.raises(InputError, match=message):
        read_image(saved(PIXELS), wanted, scaling)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_an_image_with_no_fixed_range_is_refused(saved, dtype):
    with pytest.raises(InputError, match="no fixed range"):
        read_image(saved(GREY.astype(dtype), "a.tif"), spec("uint8", 1, 6, 8, 1))


def test_bytes_in_a_16_bit_image_get_a_warning(saved):
    with pytest.warns(UserWarning, match="no value over 255"):
        read_image(saved(GREY.astype(np.uint16), "a.tif"), spec("uint8", 1, 6, 8, 1))


def tone(rate):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate // 10) / rate)


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
@pytest.mark.parametrize(
    ("dtype", "scale", "zero"), [("u1", 128, 128), ("i2", 2**15, 0), ("i4", 2**31, 0), ("f4", 1, 0)]
)
def test_wav_formats_rates_and_stereo(tmp_path, rate, dtype, scale, zero):
    stereo = np.c_[1.5 * tone(rate), 0.5 * tone(rate)]
    wavfile.write(tmp_path / "a.wav", rate, (stereo * scale + zero).astype(dtype))
    np.testing.assert_allclose(read_wav(tmp_path / "a.wav"), tone(16000), atol=0.012 if dtype == "u1" else 1e-4)


def test_a_long_recording_has_no_seams_and_no_aliases(tmp_path):
    def wave(hertz, rate):
        return 0.4 * np.sin(2 * np.pi * hertz * np.arange(int(20.123 * rate)) / rate)

    wavfile.write(tmp_path / "a.wav", 44100, np.float32(wave(440.37, 44100) + wave(9000.5, 44100)))
    np.testing.assert_allclose(read_wav(tmp_path / "a.wav")[800:320_000], wave(440.37, 16000)[800:320_000], atol=1e-3)


@pytest.mark.parametrize("length", [b"\xff" * 4, bytes(4)])
def test_extensible_24_bit_wav_with_an_odd_chunk_and_no_length(tmp_path, length):
    data = b"".join(int(sample * 2**23).to_bytes(3, "little", signed=True) for sample in tone(16000))
    layout = struct.pack("<HHIIHHHHIH14x", 0xFFFE, 1, 16000, 48000, 3, 24, 22, 24, 4, 1)
    (tmp_path / "a.wav").write_bytes(b"RIFF\0\0\0\0WAVEfmt (\0\0\0%bLIST\1\0\0\0a\0data%b%b" % (layout, length, data))
    np.testing.assert_allclose(read_wav(tmp_path / "a.wav"), tone(16000), atol=1e-6)


def test_recordings_are_fitted_to_the_input(tmp_path):
    wavfile.write(path := tmp_path / "a.wav", 16000, samples := np.float32(tone(16000)))
    np.testing.assert_array_equal(read_audio(path, spec("float32", symbol("n"), symbol("t"))), [samples])
    np.testing.assert_array_equal(read_audio(path, spec("float32", 2000)), np.r_[samples, np.zeros(400)])
    with pytest.warns(UserWarning, match="first 100 of 1600"):
        np.testing.assert_array_equal(read_audio(path, spec("float32", 1, 100)), [samples[:100]])
    for shape in [(1, 49, 10), (1, 3, "h", "w"), ("n", "t", 80), (1, 80, "t"), ("n", "c", "h", "w")]:
        with pytest.raises(InputError, match="features"):
            read_audio(path, spec("float32", *[symbol(dim) if isinstance(dim, str) else dim for dim in shape]))


@pytest.mark.filterwarnings("ignore")
def test_damaged_files_are_read_or_refused(tmp_path, saved):
    wavfile.write(tmp_path / "a.wav", 16000, np.int16([1, 2, 3, 4]))
    np.save(tmp_path / "a.npy", GREY)
    np.savez_compressed(tmp_path / "a.npz", x=GREY)
    readers = {tmp_path / "a.wav": read_wav, tmp_path / "a.npy": read_arrays, tmp_path / "a.npz": read_arrays}
    readers |= {
        saved(PIXELS, name): lambda path: read_image(path, spec("uint8", 6, 8, 3)) for name in ("a.png", "a.gif")
    }
    rng = np.random.default_rng(0)
    for path, read in readers.items():
        whole, refused = path.read_bytes(), 0
        for _ in range(100):
            data = bytearray(whole)
            data[rng.integers(len(data))] = rng.integers(256)
            path.write_bytes(data[: rng.integers(2 * len(data))])
            try:
                read(path)
            except InputError:
                refused += 1
        assert refused > 10


def test_pickles_are_never_loaded(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}]))
    with pytest.raises(InputError, match="cannot read its arrays"):
        read_arrays(tmp_path / "a.npy")


def test_lines_with_a_bom_any_endings_and_blanks(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffcafé\r\n\r\n two words \rlast\n\n".encode())
    assert list(filter(None, read_lines(tmp_path / "a.txt"))) == ["café", "two words", "last"]
    (tmp_path / "a.txt").write_bytes("café".encode("utf-16"))
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_lines(tmp_path / "a.txt")
