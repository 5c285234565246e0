"""Images and audio clips. Files are checked when they are listed, and decoded only when they are used."""

import io
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd
from pathlib import Path
from typing import Any

import numpy as np

from mechfourier.core.errors import InputError, import_extra
from mechfourier.core.files import PathLike
from mechfourier.data.decoding import existing, files_in
from mechfourier.data.labelled import LABEL_COLUMNS, Label, align, at, parse_labels
from mechfourier.data.tables import TABLE_SUFFIXES, Row, read_table

MAX_PIXELS = 100_000_000
MAX_CLIP_SECONDS = 120
TRANSCRIPT_COLUMNS = ("transcript", "transcription", "text", "sentence")
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp")
_AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".mp3", ".aiff")


@dataclass(frozen=True, repr=False)
class Images:
    """Images as paths or PIL images, with class names or numbers if they have them."""

    sources: Sequence[Any]
    labels: Sequence[Label] | None = None
    classes: Sequence[str] = ()

    def __post_init__(self) -> None:
        align(self, "sources", "labels")

    def __len__(self) -> int:
        return len(self.sources)

    def take(self, rows: Sequence[int]) -> "Images":
        return replace(self, sources=at(self.sources, rows), labels=at(self.labels, rows))

    def __repr__(self) -> str:
        return f"Images({len(self):,}, {'without' if self.labels is None else 'with'} labels)"

    def load(self, row: int) -> Any:
        """One image as upright 8-bit RGB, with anything transparent over white."""
        pillow, source = import_extra("PIL.Image", "images"), self.sources[row]
        image = source if isinstance(source, pillow.Image) else _open_image(source)
        try:
            upright = import_extra("PIL.ImageOps", "images").exif_transpose(image)
        except (OSError, SyntaxError) as error:
            raise _broken(source, "an image", error) from error
        if upright.mode.startswith("I"):  # Pillow would clip 16-bit grey to white.
            upright = pillow.fromarray((np.asarray(upright) // 257).astype(np.uint8))
        white = pillow.new("RGBA", upright.size, "white")
        return pillow.alpha_composite(white, upright.convert("RGBA")).convert("RGB")


@dataclass(frozen=True, repr=False)
class Audio:
    """Clips as paths, file contents or (samples, rate) pairs, with transcripts if they have them."""

    sources: Sequence[Any]
    transcripts: Sequence[str] | None = None

    def __post_init__(self) -> None:
        align(self, "sources", "transcripts")

    def __len__(self) -> int:
        return len(self.sources)

    def take(self, rows: Sequence[int]) -> "Audio":
        return replace(self, sources=at(self.sources, rows), transcripts=at(self.transcripts, rows))

    def __repr__(self) -> str:
        return f"Audio({len(self):,} clips, {'without' if self.transcripts is None else 'with'} transcripts)"

    def load(self, row: int, rate: int) -> np.ndarray:
        """One clip as mono samples at this rate."""
        from scipy.signal import resample_poly

        source = self.sources[row]
        if isinstance(source, tuple):
            samples, own_rate = np.asarray(source[0], dtype=np.float32), int(source[1])
            samples = samples.T if samples.ndim == 2 and len(samples) < samples.shape[1] else samples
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


def read_images(path: PathLike) -> Images:
    """The images in a folder, labelled by a table named `labels` (columns `file`, `label`) or by their subfolders."""
    root, files = _listing(path, _IMAGE_SUFFIXES, "images")
    for file in files:
        _open_image(file).close()
    if rows := _side_table(root, files, "labels", {"label": LABEL_COLUMNS}):
        return Images(files, parse_labels(rows))
    loose = [file for file in files if file.parent == root]
    if loose and len(loose) < len(files):
        raise InputError(f"{loose[0]} lies outside the class folders of {root}. Move it into one, or remove it.")
    folders = [file.parent.name for file in files]
    return Images(files, None if loose else [int(name) if name.isdigit() else name for name in folders])


def read_audio(path: PathLike) -> Audio:
    """The clips in a folder, with a table named `transcripts` (columns `file`, `transcript`) if there is one."""
    root, files = _listing(path, _AUDIO_SUFFIXES, "audio files")
    for file in files:
        _open_clip(file).close()
    rows = _side_table(root, files, "transcripts", {"transcript": TRANSCRIPT_COLUMNS})
    return Audio(files, [row.text("transcript") for row in rows] or None)


def _listing(path: PathLike, suffixes: tuple[str, ...], kind: str) -> tuple[Path, list[Path]]:
    found = existing(path)
    if found.is_file():
        return found.parent, [found]
    if not (files := files_in(found, suffixes)):
        raise InputError(f"{found} holds no {kind} ({', '.join(suffixes)}).")
    return found, files


def _side_table(root: Path, files: list[Path], stem: str, columns: dict[str, tuple[str, ...]]) -> list[Row]:
    """Each file's row in the folder's table, or nothing where there is no table."""
    tables = [p for p in root.iterdir() if p.stem.lower() in (stem, "metadata") and p.suffix.lower() in TABLE_SUFFIXES]
    if not tables:
        return []
    if len(tables) > 1:
        raise InputError(f"{root} has both {tables[0].name} and {tables[1].name}. Keep one.")
    rows: dict[Path, Row] = {}
    for row in read_table(tables[0], {"file": ("file", "file_name", "path"), **columns}):
        file = root / row.text("file").replace("\\", "/")
        if not file.is_file():
            raise InputError(f"{row.where} names {file}, which does not exist.")
        if rows.setdefault(file, row).cells != row.cells:
            raise InputError(f"{row.where} names {file.name} a second time, differently.")
    if missing := [file for file in files if file not in rows]:
        raise InputError(f"{tables[0]} has no row for {missing[0].name}. Add one, or move the file away.")
    return [rows[file] for file in files]


def _open_image(source: Any) -> Any:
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


def _open_clip(source: Any) -> Any:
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


def _broken(source: Any, kind: str, error: Exception) -> InputError:
    name = "A file's content" if isinstance(source, bytes) else source
    return InputError(f"{name} cannot be read as {kind}: {error}. Mend or remove it.")
