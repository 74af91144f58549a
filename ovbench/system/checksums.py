"""A fast checksum of large files. It tells damage and change, and is no defence against forgery."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ovbench.system.files import remembered

# Stored checksums depend on this: each is the XXH3 of the XXH3s of pieces this long.
_PIECE_BYTES = 64 << 20
_READ_BYTES = 1 << 20
_THREADS = 4


@remembered
def checksum(path: Path) -> str:
    import xxhash

    size = path.stat().st_size

    def of_piece(start: int) -> bytes:
        digest, buffer = xxhash.xxh3_64(), memoryview(bytearray(min(size, _READ_BYTES)))
        with path.open("rb") as stream:
            stream.seek(start)
            for _ in range(start, min(size, start + _PIECE_BYTES), _READ_BYTES):
                digest.update(buffer[: stream.readinto(buffer)])
        return digest.digest()

    with ThreadPoolExecutor(_THREADS) as pool:
        return xxhash.xxh3_64_hexdigest(b"".join(pool.map(of_piece, range(0, size, _PIECE_BYTES))))


def checksums_of_ir(folder: Path) -> dict[str, str]:
    """Of the graphs and weights below a folder, by their relative paths."""
    files = sorted(path for path in folder.rglob("*") if path.suffix in (".xml", ".bin"))
    return {path.relative_to(folder).as_posix(): checksum(path) for path in files}


def first_changed(folder: Path, checksums: dict[str, str]) -> Path | None:
    """A file that is gone does not count: it cannot be run, or is derived again."""
    paths = {folder / name: stored for name, stored in checksums.items()}
    return next((path for path, stored in paths.items() if path.exists() and checksum(path) != stored), None)
