"""Read and decode the images that a data set refers to. No image is held in memory between uses."""

import hashlib
import io
import os
import tempfile
import warnings
import weakref
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from oneloop.runtime.errors import UserError, summarize_error

MAX_PIXELS = 89_000_000  # Pillow takes a larger image for a decompression bomb.
MAX_BYTES = 1 << 28
# Pillow starts an external program to decode some of its other formats.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
# For each value of the EXIF orientation tag, the operation that makes the image upright.
TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Bytes near the start of a file that tell why Pillow cannot identify the file.
PROBLEM_BY_SIGNATURE = {
    b"ftyphei": "is HEIC, which Pillow does not read. Save it as JPEG",
    b"version https://git-lfs": "is a Git LFS pointer, and not the file itself. Run `git lfs pull` there",
}

# `ImageFile.open` refuses such an image with a message of its own.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")


class ImageTempFile:
    """A temporary file that holds the images which a data set embeds as bytes, end to end.

    The images are copied here because Parquet cannot be read one row at a time. All ranks of a node write the same
    bytes to the same offsets, so they share one file until `unlink` removes its name.
    """

    def __init__(self, label: str) -> None:
        """Choose the path of a temporary file for a data set's embedded images, without creating the file yet.

        All ranks of a node that pass the same `label` get the same path, and so share the file.
        """
        is_shared = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1
        owner_pid = os.getppid() if is_shared else os.getpid()
        identity = (owner_pid, os.environ.get("MASTER_PORT"), label)
        name = hashlib.blake2b(repr(identity).encode(), digest_size=12).hexdigest()
        self.path = Path(tempfile.gettempdir(), f"oneloop-images-{name}")
        self.descriptor = -1  # The first call of `add` opens the file.
        self.size = 0

    def add(self, content: bytes) -> range:
        """Append an image's bytes to the temporary file, and return the range of offsets at which they lie.

        The first call creates the file. Raise `UserError` if the file cannot be written.
        """
        try:
            if self.descriptor < 0:
                self.descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
                weakref.finalize(self, os.close, self.descriptor)
            if os.fstat(self.descriptor).st_uid != os.geteuid():
                raise PermissionError("it is another user's")
            bytes_written = os.pwrite(self.descriptor, content, self.size)
            if bytes_written < len(content):
                raise OSError("the disk is full")
        except OSError as error:
            raise UserError(
                f"Cannot copy the data's images to {self.path} ({summarize_error(error)}). "
                "Set TMPDIR to another folder."
            ) from None
        start = self.size
        self.size += len(content)
        return range(start, self.size)

    def unlink(self) -> None:
        """Remove the file's name. The file stays readable, and is freed when the last process closes it."""
        if self.descriptor >= 0:
            self.path.unlink(missing_ok=True)


class ImageFile:
    """A reference to an encoded image: either the file at the path `name`, or the byte range `part` of `temp_file`.

    `digest` is the hash of the image's bytes. It is empty until the start-up checks have read the image.
    """

    __slots__ = ("digest", "name", "part", "temp_file")

    def __init__(self, name: str, temp_file: ImageTempFile | None = None, part: range = range(0)) -> None:
        """Refer to the image file at the path `name`, or else to the byte range `part` of `temp_file`.

        With a `temp_file`, `name` is only a label for messages. Nothing is read yet.
        """
        self.name = name
        self.temp_file = temp_file
        self.part = part
        self.digest = b""

    def __repr__(self) -> str:
        return self.name

    def read(self) -> bytes:
        """Return the image's encoded bytes. Raise `UserError` if the file is missing, unreadable or over 256 MiB."""
        try:
            size = len(self.part) if self.temp_file else Path(self.name).stat().st_size
            if size > MAX_BYTES:
                raise UserError(f"{self._name_in_messages} has {size:,} bytes, and the limit is {MAX_BYTES:,}.")
            if self.temp_file:
                return os.pread(self.temp_file.descriptor, size, self.part.start)
            if not Path(self.name).is_file():
                raise UserError(f"{self._name_in_messages} is not a file.")
            return Path(self.name).read_bytes()
        except FileNotFoundError:
            raise UserError(f"{self._name_in_messages} is missing. A path is relative to the data file.") from None
        except OSError as error:
            raise UserError(f"{self._name_in_messages} cannot be read ({error.strerror}).") from None

    def open(self, content: bytes | None = None) -> Image.Image:
        """Read the image, and decode it to RGB, turned upright by its EXIF orientation.

        A caller that already has the encoded bytes may pass them as `content`. Raise `UserError` if the image cannot be
        read or decoded, has too many pixels, or has changed since the run started.
        """
        if content is None:
            content = self.read()
        if self.digest and digest_of(content) != self.digest:
            raise UserError(f"{self._name_in_messages} has changed since the run started.")
        try:
            image = Image.open(io.BytesIO(content), formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return to_upright_rgb(image)
        except Image.DecompressionBombError:
            raise UserError(f"{self._name_in_messages} has over {MAX_PIXELS:,} pixels. Scale it down.") from None
        except UnidentifiedImageError:
            raise UserError(f"{self._name_in_messages} {_why_unidentified(content)}.") from None
        except UserError as error:
            raise UserError(f"{self._name_in_messages} {error}") from None
        except Exception as error:  # Each decoder raises its own types of exception.
            raise UserError(f"{self._name_in_messages} is damaged or cut short ({summarize_error(error)}).") from None

    @property
    def _name_in_messages(self) -> str:
        """The words by which error messages refer to this image: "the image NAME".

        An image that is embedded in a data file, and has not been checked yet, is "the image in this row".
        """
        if self.temp_file and not self.digest:
            return "the image in this row"
        return f"the image {self.name:.300}"


def digest_of(content: bytes) -> bytes:
    """Return a 16-byte hash of an image's encoded bytes."""
    return hashlib.sha256(content).digest()[:16]


def to_upright_rgb(image: Image.Image) -> Image.Image:
    """Convert an image to 8-bit RGB without metadata, turned by its EXIF orientation, with white behind transparency.

    An animation gives its first frame. An image with 32-bit integer or float pixels raises `UserError`.
    """
    image.load()  # Loading a TIFF already makes it upright, and removes its orientation tag.
    has_16_bits = image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")

    # `ImageOps.exif_transpose` would write all tags again, and fail on any that a camera gave the wrong type.
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if orientation in TRANSPOSE_BY_ORIENTATION:
        image = image.transpose(TRANSPOSE_BY_ORIENTATION[orientation])

    if has_16_bits:  # Pillow's own conversion would clip the values at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise UserError("has 32 bits a pixel, which leaves open what is white. Save it with 8 or 16.")
    if image.mode == "CMYK":
        image = _apply_cmyk_profile(image)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    image = image.convert("RGB")
    image.info.clear()  # Otherwise vLLM or a reward would apply the orientation tag a second time.
    return image


def _apply_cmyk_profile(image: Image.Image) -> Image.Image:
    """Convert a CMYK image to sRGB through its ICC profile. Without a CMYK profile, return the image as it is."""
    profile_bytes = image.info.get("icc_profile")
    if not profile_bytes:
        return image
    profile = ImageCms.ImageCmsProfile(io.BytesIO(profile_bytes))
    if profile.profile.xcolor_space != "CMYK":  # Some converters leave the profile of the RGB original in the file.
        return image
    return ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB") or image


def _why_unidentified(content: bytes) -> str:
    """Explain why Pillow found no image in these bytes, in words that follow the image's name in a message."""
    if not content:
        return "is empty"
    for signature, problem in PROBLEM_BY_SIGNATURE.items():
        if signature in content[:32]:
            return problem
    return f"is damaged, or none of {', '.join(FORMATS)}"
