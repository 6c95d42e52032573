"""A sound file becomes frames of log-mel energies, at one sample rate."""

import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from backthrough.errors import InputError
from backthrough.extras import how_to_install
from backthrough.tasks.shared.arrays import Floats

USUAL_RATE = 16_000
RATES = 1000, 768_000  # A file's own rate lies between these.
MOST_SAMPLES = 200_000_000  # of one file, over all its channels, before and after resampling
WINDOW, HOP = 0.025, 0.010  # seconds
FLOOR = 1e-10  # This power is added to every band. It is about the rounding noise of 16 bits.
_FRAMES_AT_ONCE = 4096
_UNKNOWN_SIZE = 0x7FFF0000  # A program that writes to a pipe declares this size or more.


@dataclass(frozen=True)
class LogMel:
    rate: int
    bands: int

    @property
    def names(self) -> list[str]:
        return [f"band {at + 1}" for at in range(self.bands)]

    @property
    def width(self) -> int:
        return round(WINDOW * self.rate)

    @property
    def hop(self) -> int:
        return round(HOP * self.rate)

    @property
    def size(self) -> int:
        """The Fourier transform takes this many samples, of which those past the window are zeros."""
        return 1 << (self.width - 1).bit_length()

    @cached_property
    def window(self) -> Floats:
        """Hann's window is scaled so that a band's power does not depend on the rate."""
        window = np.hanning(self.width + 1)[:-1]
        return np.asarray(window / math.sqrt(self.size * (window @ window)))

    @cached_property
    def filters(self) -> Floats:
        """Triangles (frequencies, bands) are evenly spaced in mel = 2595 log₁₀(1 + Hz / 700)."""
        edges = 700 * np.expm1(np.linspace(0, math.log1p(self.rate / 2 / 700), self.bands + 2))
        hertz = np.fft.rfftfreq(self.size, 1 / self.rate)
        return np.stack([np.interp(hertz, edges[at : at + 3], [0, 1, 0]) for at in range(self.bands)], axis=1)

    def count(self, samples: int) -> int:
        return 1 + max(samples - self.width, 0) // self.hop

    def __call__(self, samples: Floats) -> Floats:
        """Give the frames (steps, bands). A sound shorter than the window is filled up with silence."""
        samples = np.pad(samples, (0, max(self.width - len(samples), 0)))
        frames = np.lib.stride_tricks.sliding_window_view(samples, self.width)[:: self.hop]
        parts = np.split(frames, range(_FRAMES_AT_ONCE, len(frames), _FRAMES_AT_ONCE))
        power = (np.abs(np.fft.rfft(part * self.window, self.size)) ** 2 @ self.filters for part in parts)
        return np.asarray(np.log(np.concatenate(list(power)) + FLOOR))

    def of_windows(self, windows: Tensor) -> Tensor:
        """Do the same for (steps, width) samples in an export, of which one table of waves would be the most.

        The Fourier transform takes the two stages of Cooley and Tukey. With the sample n = columns · a + b and the
        frequency k = rows · d + c, the sum over a comes first.
        """
        columns = min(16, 1 << (self.size.bit_length() - 1) // 2)
        rows, used = self.size // columns, -(-self.width // columns)
        a, b, c, d = (np.arange(n)[:, None] for n in (used, columns, rows, columns // 2 + 1))
        table = partial(torch.tensor, dtype=windows.dtype)

        def turned(fractions: Floats) -> tuple[Tensor, Tensor]:
            return table(np.cos(2 * math.pi * fractions)), table(-np.sin(2 * math.pi * fractions))

        samples = pad(windows * table(self.window), (0, used * columns - self.width)).unflatten(
            1, (used, columns)
        )
        real, imaginary = (samples.transpose(1, 2) @ wave for wave in turned(a * c.T / rows))
        cos, sin = turned(b * c.T / self.size)
        twiddled = torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], 1)
        cos, sin = turned(d * b.T / columns)
        real, imaginary = (torch.cat(waves, 1) @ twiddled for waves in ([cos, -sin], [sin, cos]))
        power = (real * real + imaginary * imaginary).flatten(1)[:, : len(self.filters)]
        return (power @ table(self.filters) + FLOOR).log()


def header(source: Path | bytes, name: str) -> tuple[int, int]:
    """Check a file without decoding it, and give its number of samples and its rate."""
    with _opened(source, name) as file:
        # libsndfile reads what there is of a file that was cut off, and says so only in its log.
        sizes = r"(?:data|SSND|Data Size|riff|Riff size) +: (\d+) \(should be (\d+)\)"
        for declared, found in re.findall(sizes, file.extra_info):
            if int(found) < int(declared) < _UNKNOWN_SIZE:
                raise InputError(f"{name} is cut off: it holds {int(found):,} of {int(declared):,} bytes.")
        if "lacks an end-of-stream bit" in file.extra_info:
            raise InputError(f"{name} is cut off: its last page does not end the stream.")
        if not file.frames:
            raise InputError(f"{name} holds no sound.")
        if not RATES[0] <= file.samplerate <= RATES[1]:
            raise InputError(
                f"{name} has a rate of {file.samplerate:,} Hz, outside {RATES[0]:,} to {RATES[1]:,}."
            )
        if file.frames * file.channels > MOST_SAMPLES:
            raise InputError(f"{name} is damaged, or has more than the limit of {MOST_SAMPLES:,} samples.")
        return int(file.frames), int(file.samplerate)


def samples_of(source: Path | bytes, name: str, rate: int) -> Floats:
    """Decode a file that `header` has passed, as the mean of its channels at `rate`."""
    with _opened(source, name) as file:
        # Some codings, such as GSM, cannot seek, and so must be told how much to read.
        samples = file.read(file.frames, dtype="float32", always_2d=True).mean(1, dtype=np.float64)
        own = file.samplerate
        # The length in an MP3's header may be an estimate.
        if len(samples) < (file.frames if file.format != "MP3" else 0.9 * file.frames):
            raise InputError(f"{name} is cut off: it holds {len(samples):,} of {file.frames:,} samples.")
    if not np.isfinite(samples).all():
        raise InputError(f"{name} is damaged: some of its samples are not numbers.")
    if own == rate:
        return np.asarray(samples)
    if len(samples) * rate / own > MOST_SAMPLES:
        raise InputError(f"At {rate:,} Hz, {name} has more than the limit of {MOST_SAMPLES:,} samples.")
    from scipy.signal import resample_poly  # This import is slow.

    return np.asarray(resample_poly(samples, rate, own))


@contextmanager
def _opened(source: Path | bytes, name: str) -> Iterator[Any]:
    try:
        import soundfile
    except (ImportError, OSError) as error:
        raise InputError(f"Reading sound needs soundfile. Run: {how_to_install('sound')}") from error
    try:
        with soundfile.SoundFile(io.BytesIO(source) if isinstance(source, bytes) else source) as file:
            yield file
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"{name} is damaged, or is not WAV, FLAC, Ogg, MP3 or AIFF: {error.error_string.rstrip('.')}."
        ) from None
