"""An image by reference, and its pixels as a person sees them. None is held in memory between uses."""

import hashlib
import io
import os
import tempfile
import warnings
import weakref
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from oneloop.runtime.errors import UserError, brief

MAX_PIXELS, MAX_BYTES = 89_000_000, 1 << 28  # Pillow takes more pixels for an attack
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")  # some others would start a program
_TURNS = "FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"
UPRIGHT = {orientation: Image.Transpose[name] for orientation, name in enumerate(_TURNS, 2)}
NO_IMAGE = {
    b"ftyphei": "is HEIC, which Pillow does not read. Save it as JPEG",
    b"version https://git-lfs": "is a Git LFS pointer, and not the file itself. Run `git lfs pull` there",
}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")  # such an image is refused


class Spill:
    """A temporary file for the images that data holds as bytes, since Parquet cannot be read a row at a time.

    A node's ranks write the same bytes to the same places, so they share one for as long as it has a name.
    """

    def __init__(self, label: str) -> None:
        is_shared = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1
        owner = os.getppid() if is_shared else os.getpid(), os.environ.get("MASTER_PORT"), label
        name = hashlib.blake2b(repr(owner).encode(), digest_size=12).hexdigest()
        self.path, self.descriptor, self.size = Path(tempfile.gettempdir(), f"oneloop-images-{name}"), -1, 0

    def add(self, content: bytes) -> range:
        try:
            if self.descriptor < 0:
                self.descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
                weakref.finalize(self, os.close, self.descriptor)
            if os.fstat(self.descriptor).st_uid != os.geteuid():
                raise PermissionError("it is another user's")
            if os.pwrite(self.descriptor, content, self.size) < len(content):
                raise OSError("the disk is full")
        except OSError as error:
            raise UserError(
                f"Cannot copy the data's images to {self.path} ({brief(error)}). TMPDIR names another folder."
            ) from None
        self.size += len(content)
        return range(self.size - len(content), self.size)

    def unlink(self) -> None:
        """It stays readable, and goes with the last process that has it open."""
        if self.descriptor >= 0:
            self.path.unlink(missing_ok=True)


class ImageFile:
    """A file, or a part of a spill. `digest` is its content's, once start-up has read it."""

    __slots__ = ("digest", "name", "part", "spill")

    def __init__(self, name: str, spill: Spill | None = None, part: range = range(0)) -> None:
        self.name, self.spill, self.part, self.digest = name, spill, part, b""

    def __repr__(self) -> str:
        return self.name

    def read(self) -> bytes:
        try:
            size = len(self.part) if self.spill else Path(self.name).stat().st_size
            if size > MAX_BYTES:
                raise UserError(f"{self._said} has {size:,} bytes, and the limit is {MAX_BYTES:,}.")
            if self.spill:
                return os.pread(self.spill.descriptor, size, self.part.start)
            if not Path(self.name).is_file():
                raise UserError(f"{self._said} is not a file.")
            return Path(self.name).read_bytes()
        except FileNotFoundError:
            raise UserError(f"{self._said} is missing. A path is relative to the data file.") from None
        except OSError as error:
            raise UserError(f"{self._said} cannot be read ({error.strerror}).") from None

    def open(self, content: bytes | None = None) -> Image.Image:
        """In RGB. `content` is what `read` has just given."""
        content = self.read() if content is None else content
        if self.digest and digest_of(content) != self.digest:
            raise UserError(f"{self._said} has changed since the run started.")
        try:
            image = Image.open(io.BytesIO(content), formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return as_it_looks(image)
        except Image.DecompressionBombError:
            raise UserError(f"{self._said} has over {MAX_PIXELS:,} pixels. Scale it down.") from None
        except UnidentifiedImageError:
            other = f"is damaged, or none of {', '.join(FORMATS)}" if content else "is empty"
            cause = next((text for sign, text in NO_IMAGE.items() if sign in content[:32]), other)
            raise UserError(f"{self._said} {cause}.") from None
        except UserError as error:
            raise UserError(f"{self._said} {error}") from None
        except Exception as error:  # each decoder has its own
            raise UserError(f"{self._said} is damaged or cut short ({brief(error)}).") from None

    @property
    def _said(self) -> str:
        return "the image in this row" if self.spill and not self.digest else f"the image {self.name:.300}"


def digest_of(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:16]


def as_it_looks(image: Image.Image) -> Image.Image:
    """Upright, in RGB, and on white where it is transparent. An animation is its first frame."""
    image.load()  # which turns a TIFF, and takes its tag off
    has_16_bits = image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")
    # `ImageOps.exif_transpose` writes all tags again, and fails on any that a camera gave the wrong type.
    if (turn := UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
        image = image.transpose(turn)
    if has_16_bits:  # Pillow would clip it at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise UserError("has 32 bits a pixel, which leaves open what is white. Save it with 8 or 16.")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        inks = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if inks.profile.xcolor_space == "CMYK":  # some converters leave the profile of the RGB original in
            image = ImageCms.profileToProfile(image, inks, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info.clear()  # or vLLM, or a reward, would turn it once more
    return image
