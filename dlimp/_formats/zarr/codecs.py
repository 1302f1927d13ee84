"""Which codecs may be run."""

from collections.abc import Iterator
from typing import Any

from dlimp._base.extras import require

# These only turn bytes into numbers or text. Others, such as `pickle`, can run code.
_GENERAL = """
    adler32 astype base64 bitround blosc bytes bz2 cast_value categorize crc32 crc32c delta endian
    fixedscaleoffset fletcher32 gzip jenkins_lookup3 json2 lz4 lzma msgpack2 packbits pcodec
    quantize scale_offset sharding_indexed shuffle transpose vlen-array vlen-bytes vlen-utf8 zfpy
    zlib zstd
"""
_OF_IMAGECODECS = """
    aec apng avif bfloat16 bitorder bitshuffle blosc blosc2 bmp brotli byteshuffle bz2 ccittfax3
    ccittfax4 ccittrle checksum cms dds deflate delta dicomrle eer float24 floatpred gif heif htj2k
    jetraw jpeg jpeg2k jpegls jpegxl jpegxr jpegxs lerc ljpeg lz4 lz4f lz4h5 lzf lzfse lzham lzma
    lzo lzw meshopt packbits packints pcodec pglz pixarlog png qoi quantize rcomp rgbe snappy sperr
    spng sz3 szip tiff ultrahdr webp xor zfp zlib zlibng zopfli zstd
"""
_HARMLESS = {*_GENERAL.split(), *(f"imagecodecs_{name}" for name in _OF_IMAGECODECS.split())}


def names_in(node: Any, is_codec: bool = False) -> Iterator[str]:
    """Those of all codecs in an array's description, in either version of Zarr."""
    if isinstance(node, list):
        for item in node:
            yield from names_in(item, is_codec)
    elif isinstance(node, dict):
        # Version 2 goes by `id` and version 3 by `name`, so neither may hide the other.
        if is_codec:
            yield from (str(node[label]) for label in ("id", "name") if label in node)
        for name in ("compressor", "filters", "codecs", "index_codecs", "configuration"):
            yield from names_in(node.get(name), name != "configuration")
    elif is_codec and node is not None:
        yield str(node)


def objection(descriptions: list[Any]) -> str | None:
    """What stands against a codec of theirs."""
    for name in names_in(descriptions):
        if name.removeprefix("numcodecs.") not in _HARMLESS:
            doubt = "" if "pickle" in name else "dlimp does not know, and which "
            return f"the codec {name!r}, which {doubt}could run code"
    return None


def register(description: Any) -> None:
    if any(name.startswith("imagecodecs") for name in names_in(description)):
        require("imagecodecs.numcodecs", extra="zarr").register_codecs(verbose=False)
