"""Tokenized rows on disk."""

import hashlib
from array import array

import numpy as np

from loraga.data.encoder import Row
from loraga.data.spool import Spool


class Rows:
    def __init__(self) -> None:
        self._spool = Spool()
        self._hash = hashlib.sha256()
        self._digest = ""  # Only this is left of the hash once the rows have been handed to another process.
        self.sizes = array("i")

    def append(self, row: Row, *, also_hashed: bytes = b"") -> None:
        packed = np.stack(row).astype("<i4").tobytes()
        self._spool.append(packed)
        self.sizes.append(row.size)
        self._hash.update(len(packed).to_bytes(8, "little") + packed + also_hashed)

    @property
    def digest(self) -> str:
        return self._digest or self._hash.hexdigest()

    def __getstate__(self) -> dict[str, object]:
        return {"_spool": self._spool, "sizes": self.sizes, "_digest": self.digest}

    def __len__(self) -> int:
        return len(self._spool)

    def __getitem__(self, index: int) -> Row:
        return Row(*np.frombuffer(self._spool[index], "<i4").reshape(2, -1))
