"""The one place where a user's file becomes text."""

from collections.abc import Iterable, Iterator

import webencodings

from nvfp4_rl.errors import UserError


def decoded(content: bytes) -> str:
    return "".join(decoded_chunks([content]))


def decoded_chunks(chunks: Iterable[bytes]) -> Iterator[str]:
    """Read UTF-8, or the UTF-16 that a byte-order mark announces. Other encodings cannot be told apart."""
    line = 1
    try:
        for text in webencodings.iter_decode(chunks, "utf-8", errors="strict")[0]:
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise UserError(f"line {line} has bytes that are not {error.encoding.upper()}. Save it as UTF-8.") from None


def well_formed(text: str) -> str:
    r"""JSON can spell half a character, such as \ud83d. Tokenizers refuse that, so it becomes U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
