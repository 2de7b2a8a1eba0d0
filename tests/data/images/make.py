"""Writes small image files, and what Pillow and transformers' processors make of them."""

import hashlib
import json
import pathlib

import numpy
from PIL import Image, ImageOps
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

HERE = pathlib.Path(__file__).parent
TARGETS = [(23, 17), (8, 8), (48, 12), (64, 96)]
SIZES = [
    *((1, 1), (15, 17), (48, 48), (272, 304), (640, 480), (1080, 1920), (1920, 1080), (2048, 2048)),
    *((2064, 2064), (4032, 3024), (8000, 6000), (100, 3000), (6400, 32), (20, 4000)),
]


def picture(width: int, height: int, seed: int, mode: str = "RGB") -> Image.Image:
    """Flat patches of colour, which have hard edges and compress well."""
    shape = (min(height // 3, 14), min(width // 3, 14), 4)
    patches = numpy.random.default_rng(seed).integers(0, 256, shape, numpy.uint8)
    return Image.fromarray(patches).resize((width, height), Image.NEAREST).convert(mode)


def turned(orientation: int) -> dict[str, Image.Exif]:
    exif = Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif}


def write_files() -> None:
    def save(name: str, mode: str = "RGB", **options: object) -> None:
        picture(23, 17, 0, mode).save(HERE / name, **options)

    save("baseline.jpg")
    save("progressive.jpg", progressive=True, subsampling=0)
    save("gray.jpg", "L")
    save("cmyk.jpg", "CMYK")
    for orientation in range(2, 9):
        save(f"turned{orientation}.jpg", **turned(orientation))
    for mode in ("RGB", "RGBA", "L", "LA", "1"):
        save(f"{mode.lower()}.png", mode)
    save("palette.png", "P", transparency=bytes(range(0, 255, 16)))
    save("turned.png", **turned(6))
    deep = numpy.asarray(picture(23, 17, 0, "L"), numpy.uint16) * 257
    Image.fromarray(deep).save(HERE / "deep.png")
    save("lossy.webp")
    save("lossless.webp", "RGBA", lossless=True)
    save("turned.webp", **turned(8))
    save("refused-animation.webp", save_all=True, append_images=[picture(23, 17, 1)])
    save("refused.gif")

    # These are for the models in ../vision.
    picture(200, 130, 1).save(HERE / "wide.png")
    picture(200, 130, 2).save(HERE / "wide.webp", lossless=True)
    picture(220, 96, 3).save(HERE / "tall.jpg", **turned(6))


def as_seen(path: pathlib.Path) -> Image.Image:
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode == "I;16":  # Pillow would clip it to 8 bits, and not scale it.
        image = Image.fromarray((numpy.asarray(image) >> 8).astype(numpy.uint8))
    image = image.convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def resized(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Rows come first. By itself Pillow may take the other order, and so round otherwise."""
    return image.resize((size[0], image.height), Image.BICUBIC).resize(size, Image.BICUBIC)


def describe(path: pathlib.Path) -> dict[str, object]:
    image = as_seen(path)
    pixels = b"".join(resized(image, size).tobytes() for size in TARGETS)
    return {"name": path.name, "size": image.size, "sha256": hashlib.sha256(pixels).hexdigest()}


def fitted(width: int, height: int) -> dict[str, object]:
    """Rows and columns of tokens, with the published settings and at most 4,096 tokens."""
    qwen = smart_resize(height, width, 32, 1 << 16, 4096 * 32 * 32)
    gemma = get_aspect_ratio_preserving_size(height, width, 16, 280 * 9, 3)
    grids = {"qwen": [side // 32 for side in qwen], "gemma": [side // 48 for side in gemma]}
    return {"size": (width, height), **grids}


if __name__ == "__main__":
    write_files()
    paths = [p for p in sorted(HERE.iterdir()) if p.suffix in (".jpg", ".png", ".webp")]
    expected = {
        "targets": TARGETS,
        "files": [describe(path) for path in paths if not path.name.startswith("refused")],
        "fits": [fitted(*size) for size in SIZES],
    }
    (HERE / "expected.json").write_text(json.dumps(expected) + "\n")
