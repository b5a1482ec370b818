"""Text encodings that editors produce and that the server must accept."""

BYTE_ORDER_MARK = "\ufeff"


def encode_windows_text(text):
    """Encodes `text` as UTF-8 with a byte-order mark, CRLF, blank lines and no final newline."""
    return (BYTE_ORDER_MARK + text.strip().replace("\n", "\r\n\r\n")).encode()
