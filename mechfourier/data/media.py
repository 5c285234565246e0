"""Images and audio clips. Files are checked when they are listed, and decoded only when they are used."""

import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mechfourier.core.errors import InputError, import_extra
from mechfourier.core.files import PathLike
from mechfourier.data.decoding import existing, format_of, unpacked_name
from mechfourier.data.fields import Examples
from mechfourier.data.folders import files_in, only_one
from mechfourier.data.labels import LABEL_COLUMNS, Label, parse_labels
from mechfourier.data.pixels import eight_bit
from mechfourier.data.tables import TABLE_SUFFIXES, Column, read_table

MAX_PIXELS = 100_000_000
MAX_CLIP_SECONDS = 120
TRANSCRIPT_COLUMNS = ("transcript", "transcription", "text", "sentence")
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff", ".aif")
_UNREADABLE_IMAGES = (".heic", ".heif", ".avif", ".jxl", ".dcm", ".svg")
_UNREADABLE_AUDIO = (".m4a", ".aac", ".wma", ".webm", ".sph")
_TIFF_SAMPLE_FORMAT, _UNSIGNED = 339, (1,)


@dataclass(frozen=True, repr=False)
class Images(Examples):
    """Images, with their labels if they have any.

    Attributes:
        sources: One path or PIL image for each example.
        labels: A class name or a class number for each image, or None.
        classes: What the class numbers stand for, where that is known.
    """

    sources: Sequence[Any]
    labels: Sequence[Label] | None = None
    classes: Sequence[str] = ()

    _columns = ("sources", "labels")

    def __repr__(self) -> str:
        return f"Images({len(self):,}, {'without' if self.labels is None else 'with'} labels)"

    def load(self, row: int) -> Any:
        """One image as upright 8-bit RGB, with anything transparent over white.

        Args:
            row: The index of the image.
        """
        pillow, source = import_extra("PIL.Image", "images"), self.sources[row]
        if isinstance(source, pillow.Image):
            return _as_rgb(f"Image {row}", source)
        with _open_image(source) as image:
            return _as_rgb(str(source), image)


@dataclass(frozen=True, repr=False)
class Audio(Examples):
    """Audio clips, with their transcripts if they have any.

    Attributes:
        sources: For each clip, a path, a file's contents, or a `(samples, rate)` pair.
        transcripts: The words that are spoken in each clip, or None.
    """

    sources: Sequence[Any]
    transcripts: Sequence[str] | None = None

    _columns = ("sources", "transcripts")

    def __repr__(self) -> str:
        return f"Audio({len(self):,} clips, {'without' if self.transcripts is None else 'with'} transcripts)"

    def load(self, row: int, rate: int) -> np.ndarray:
        """One clip as mono samples.

        Args:
            row: The index of the clip.
            rate: The clip is resampled to this many samples a second.
        """
        from scipy.signal import resample_poly

        source = self.sources[row]
        if isinstance(source, tuple):
            samples, own_rate = _frames(source[0]), int(source[1])
            _check_duration(f"Clip {row}", len(samples) / own_rate)
        else:
            with _open_clip(source) as clip:
                try:
                    samples, own_rate = clip.read(dtype="float32"), clip.samplerate
                except RuntimeError as error:
                    raise _broken(source, "audio", error) from error
        mono = samples.mean(1) if samples.ndim == 2 else samples
        common = gcd(rate, own_rate)
        return resample_poly(mono, rate // common, own_rate // common).astype(np.float32)


def read_images(path: PathLike, *, encoding: str | None = None) -> Images:
    """The images in a folder, labelled by a table named `labels` (columns `file`, `label`) or by their subfolders.

    Args:
        path: The folder, or one image.
        encoding: The table's encoding. By default it is detected.
    """
    root, files = _listing(path, "images", _IMAGE_SUFFIXES, _UNREADABLE_IMAGES)
    for file in files:
        with _open_image(file) as image:
            if image.mode in ("I", "F"):  # Only their values tell whether these can be read.
                _as_rgb(str(file), image)
    if table := _side_table(root, "labels"):
        return Images(files, parse_labels(_cells_of(files, table, "label", LABEL_COLUMNS, encoding)))
    return Images(files, _folder_labels(root, files))


def read_audio(path: PathLike, *, encoding: str | None = None) -> Audio:
    """The clips in a folder, with a table named `transcripts` (columns `file`, `transcript`) if there is one.

    Args:
        path: The folder, or one clip.
        encoding: The table's encoding. By default it is detected.
    """
    root, files = _listing(path, "audio files", _AUDIO_SUFFIXES, _UNREADABLE_AUDIO)
    for file in files:
        _open_clip(file).close()
    if table := _side_table(root, "transcripts"):
        return Audio(files, _cells_of(files, table, "transcript", TRANSCRIPT_COLUMNS, encoding).names())
    return Audio(files)


def _listing(path: PathLike, kind: str, suffixes: Sequence[str], unreadable: Sequence[str]) -> tuple[Path, list[Path]]:
    found = existing(path)
    if found.is_file():
        return found.parent, [found]
    if not (files := files_in(found, suffixes, unreadable)):
        raise InputError(f"{found} holds no {kind} ({', '.join(suffixes)}).")
    return found, files


def _folder_labels(root: Path, files: Sequence[Path]) -> list[Label] | None:
    loose = [file for file in files if file.parent == root]
    if len(loose) == len(files):
        return None
    if loose:
        raise InputError(f"{loose[0]} lies outside the class folders of {root}. Move it into one, or remove it.")
    names = [file.parent.name for file in files]
    if len(set(names)) == 1 and len({file.parent for file in files}) > 1:
        raise InputError(
            f"Every image of {root} is in some folder named {names[0]!r}, so all would get that label. "
            "Move each into its class's own folder, or add a table of labels."
        )
    if all(name.isdecimal() for name in names):
        return [int(name) for name in names]
    return list(names)


def _side_table(root: Path, stem: str) -> Path | None:
    tables = [
        path
        for path in root.iterdir()
        if unpacked_name(path).stem.lower() in (stem, "metadata") and format_of(path) in TABLE_SUFFIXES
    ]
    return only_one(tables) if tables else None


def _cells_of(files: Sequence[Path], path: Path, role: str, headers: Sequence[str], encoding: str | None) -> Column:
    """What the table at `path` says of each file, in the files' order."""
    table = read_table(path, {"file": ("file", "file_name", "path"), role: headers}, encoding=encoding)
    names, values = table["file"], table[role]
    rows: dict[Path, int] = {}
    for row, name in enumerate(names.names()):
        file = path.parent / name.replace("\\", "/")
        if not os.path.isfile(file):  # noqa: PTH113 (Path.is_file raises for a very long name)
            raise names.refusal(row, f"which does not exist in {path.parent}.")
        first = rows.setdefault(file, row)
        if first != row and values.cells[first] != values.cells[row]:
            raise InputError(f"{names.origins[row]} names {file.name} a second time, differently.")
    if missing := [file for file in files if file not in rows]:
        raise InputError(f"{path} has no row for {missing[0].name}. Add one, or move the file away.")
    return values.take([rows[file] for file in files])


def _as_rgb(name: str, image: Any) -> Any:
    pillow = import_extra("PIL.Image", "images")
    try:
        upright = import_extra("PIL.ImageOps", "images").exif_transpose(image)
    except (OSError, SyntaxError) as error:
        raise _broken(name, "an image", error) from error
    if upright.mode.startswith(("I", "F")):
        pixels = np.asarray(upright)
        tags = getattr(image, "tag_v2", None)
        if upright.mode == "I" and tags and tags.get(_TIFF_SAMPLE_FORMAT, _UNSIGNED) == _UNSIGNED:
            pixels = pixels.view(np.uint32)  # Pillow holds every 32-bit image as signed.
        upright = pillow.fromarray(eight_bit(name, pixels))
    white = pillow.new("RGBA", upright.size, "white")
    return pillow.alpha_composite(white, upright.convert("RGBA")).convert("RGB")


def _frames(samples: ArrayLike) -> np.ndarray:
    """Samples as floats from -1 to 1, with time first."""
    given = np.asarray(samples)
    frames = given.astype(np.float32)
    if given.dtype in (np.int16, np.int32):  # As scipy reads a WAV file.
        frames /= -float(np.iinfo(given.dtype).min)
    elif given.dtype == np.uint8:  # At 8 bits, silence is 128.
        frames /= 128
        frames -= 1
    channels_first = frames.ndim == 2 and len(frames) < frames.shape[1]
    return frames.T if channels_first else frames


def _open_image(source: object) -> Any:
    pillow = import_extra("PIL.Image", "images")
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"An image is a path or a PIL image, not {type(source).__name__}. Use PIL.Image.fromarray.")
    try:
        image = pillow.open(source)
    except (OSError, pillow.DecompressionBombError) as error:
        raise _broken(source, "an image", error) from error
    if image.width * image.height > MAX_PIXELS:
        raise InputError(f"{source} is {image.width} by {image.height}; the limit is {MAX_PIXELS:,} pixels.")
    return image


def _open_clip(source: object) -> Any:
    soundfile = import_extra("soundfile", "audio")
    if not isinstance(source, str | bytes | os.PathLike):
        raise InputError(f"A clip is a path or a (samples, rate) pair, not {type(source).__name__}.")
    try:
        clip = soundfile.SoundFile(io.BytesIO(source) if isinstance(source, bytes) else source)
    except RuntimeError as error:
        raise _broken(source, "audio", error) from error
    _check_duration("A clip" if isinstance(source, bytes) else str(source), clip.frames / clip.samplerate)
    return clip


def _check_duration(name: str, seconds: float) -> None:
    if not 0.1 <= seconds <= MAX_CLIP_SECONDS:
        raise InputError(f"{name} lasts {seconds:.2f} s, but a clip must last from 0.1 to {MAX_CLIP_SECONDS} s.")


def _broken(source: object, kind: str, error: Exception) -> InputError:
    name = "A file's content" if isinstance(source, bytes) else str(source)[:300]
    return InputError(f"{name} cannot be read as {kind}: {str(error)[:300]}. Mend or remove it.")
