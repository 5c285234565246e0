import numpy as np
import pandas as pd
import pytest
import soundfile
from PIL import Image

import mechfourier as mf
from tests.data.saving import saved

RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)


def blank_images(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(folder / name)


def test_images_of_any_mode_with_stray_files(tmp_path):
    grey = Image.fromarray(np.arange(64, dtype=np.uint8).reshape(8, 8) * 4)
    (tmp_path / "cat").mkdir()
    for mode in ("RGB", "L", "RGBA", "P"):
        grey.convert(mode).save(tmp_path / f"cat/{mode}.PNG")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "cat/deep.png")
    for stray in (".DS_Store", "cat/._RGB.png", "cat/Thumbs.db"):
        saved(tmp_path, stray, "\0")
    images = mf.read_images(tmp_path)
    assert images.labels == ["cat"] * 5
    assert {images.load(row).tobytes() for row in range(5)} == {grey.convert("RGB").tobytes()}
    saved(tmp_path, "cat/broken.jpg", "not an image")
    with pytest.raises(mf.InputError, match=r"broken\.jpg cannot be read"):
        mf.read_images(tmp_path)


def test_a_table_of_labels_must_cover_every_image(tmp_path):
    for name in "ab":
        Image.new("RGB", (4, 4)).save(tmp_path / f"{name}.png")
    saved(tmp_path, "labels.csv", "File,Label\nb.png,3\na.png,5\n")
    assert mf.read_images(tmp_path).labels == [5, 3]
    saved(tmp_path, "labels.csv", "file,label\nb.png,3\n")
    with pytest.raises(mf.InputError, match=r"no row for a\.png"):
        mf.read_images(tmp_path)


def test_stereo_audio_at_another_rate_gives_the_same_samples(tmp_path):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 220 * np.arange(rate) / rate)

    soundfile.write(tmp_path / "a.wav", np.stack([1.5 * tone(44100), 0.5 * tone(44100)], axis=1), 44100)
    saved(tmp_path, "transcripts.tsv", "file\ttranscript\na.wav\tA TONE\n")
    audio = mf.read_audio(tmp_path)
    assert audio.transcripts == ["A TONE"]
    assert audio.load(0, 16000)[100:-100] == pytest.approx(tone(16000)[100:-100], abs=2e-3)
    soundfile.write(tmp_path / "a.wav", np.zeros(121_000), 1000)
    with pytest.raises(mf.InputError, match="to 120 s"):
        mf.read_audio(tmp_path)


@pytest.mark.parametrize(
    ("dtype", "white"),
    [("float32", 1), ("float32", 255), ("float32", 65535), ("int32", 255), ("int32", 65535), ("int32", 2**31 - 1)],
)
def test_deep_tiffs_keep_their_greys(tmp_path, dtype, white):
    Image.fromarray((RAMP.astype(float) * white / 255).astype(dtype)).save(tmp_path / "a.tif")
    assert np.array_equal(np.asarray(mf.read_images(tmp_path).load(0))[..., 0], RAMP)


def test_an_unsigned_32_bit_tiff_keeps_its_greys(tmp_path):
    path = tmp_path / "a.tif"
    Image.fromarray(np.linspace(1000, 2**32 - 1, 256).reshape(16, 16).astype(np.uint32).view(np.int32)).save(path)
    sample_format = b"\x53\x01\x03\x00\x01\x00\x00\x00"  # Pillow only writes 2, for signed.
    path.write_bytes(path.read_bytes().replace(sample_format + b"\x02", sample_format + b"\x01"))
    assert np.array_equal(np.asarray(mf.read_images(tmp_path).load(0))[..., 0], RAMP)


@pytest.mark.parametrize("values", [[-1.0, 1.0], [0.0, np.nan], [0.0, 2.0], [0.0, 1e9]])
def test_floats_on_no_known_scale_are_refused_when_listed(tmp_path, values):
    Image.fromarray(np.array([values], dtype=np.float32)).save(tmp_path / "a.tif")
    with pytest.raises(mf.InputError, match=r"a\.tif has values from"):
        mf.read_images(tmp_path)


def test_a_linked_class_folder_is_read_once(tmp_path):
    blank_images(tmp_path, "set/cat/a.png", "elsewhere/b.png")
    for name, target in {"dog": "elsewhere", "alias": "set/cat", "cat/up": "."}.items():
        (tmp_path / "set" / name).symlink_to(tmp_path / target)
    assert mf.read_images(tmp_path / "set").labels == ["cat", "dog"]


def test_class_folders_are_all_numbers_or_all_names(tmp_path):
    blank_images(tmp_path, "7/a.png", "10/a.png")
    assert mf.read_images(tmp_path).labels == [10, 7]
    blank_images(tmp_path, "x/a.png")
    assert mf.read_images(tmp_path).labels == ["10", "7", "x"]


def test_images_one_level_below_their_classes_are_refused(tmp_path):
    blank_images(tmp_path, "cat/images/a.png", "dog/images/a.png")
    with pytest.raises(mf.InputError, match="all would get that label"):
        mf.read_images(tmp_path)


def test_a_table_of_labels_may_be_a_workbook_but_gives_way_to_its_export(tmp_path):
    blank_images(tmp_path, "a.png")
    pd.DataFrame({"file": ["a.png"], "label": ["cat"]}).to_excel(tmp_path / "labels.xlsx")
    assert mf.read_images(tmp_path).labels == ["cat"]
    saved(tmp_path, "labels.csv", "file,label\na.png,кот\n", "cp1251")
    with pytest.warns(mf.MechFourierWarning, match=r"not labels\.xlsx"):
        assert mf.read_images(tmp_path, encoding="cp1251").labels == ["кот"]


def test_transcripts_in_a_named_encoding(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(200), 1000)
    saved(tmp_path, "transcripts.csv", "file,transcript\na.wav,кот\n", "cp1251")
    assert mf.read_audio(tmp_path, encoding="cp1251").transcripts == ["кот"]


def test_integer_samples_are_as_loud_as_in_their_file():
    clip = mf.data.Audio([(np.full(200, 16384, dtype=np.int16), 1000)])
    assert clip.load(0, 1000).tolist() == [0.5] * 200


def test_samples_of_eight_bits_are_centred_and_scaled_like_any_others():
    samples = np.tile(np.array([0, 128, 192, 128], np.uint8), 500)
    assert mf.data.Audio([(samples, 8000)]).load(0, 8000)[:4].tolist() == [-1, 0, 0.5, 0]
