"""Recognises images by their first bytes, since a file's name cannot be trusted."""

import re

SVG = "image/svg+xml"
_SIGNATURES = {
    rb"\x89PNG\r\n\x1a\n": "image/png",
    rb"\xff\xd8\xff": "image/jpeg",
    rb"GIF8[79]a": "image/gif",
    rb"RIFF....WEBP": "image/webp",
    rb"....ftypavi[fs]": "image/avif",
    rb"BM....\0\0\0\0": "image/bmp",
    rb"\0\0\x01\0.\0": "image/x-icon",
}
_SVG_STARTS_WITHIN = 4096


def media_type(path: str, beginning: bytes) -> str | None:
    if path.lower().endswith(".svg") and b"<svg" in beginning[:_SVG_STARTS_WITHIN]:
        return SVG
    return next((kind for pattern, kind in _SIGNATURES.items() if re.match(pattern, beginning, re.DOTALL)), None)
