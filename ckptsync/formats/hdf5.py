"""HDF5, as Keras writes it. The superblock says where the file ends."""

from ckptsync.formats.file import File, Torn, Unsupported

MAGIC = b"\x89HDF\r\n\x1a\n"

# For each version of the superblock: where the width of an address is given, and where the addresses begin.
_LAYOUTS = {0: (13, 24), 1: (13, 28), 2: (9, 12), 3: (9, 12)}


def is_whole(file: File) -> bool:
    fixed = file.read(0, 24, "its superblock")
    version = fixed[8]
    if version not in _LAYOUTS:
        raise Unsupported
    if version == 3 and fixed[11] & 1:
        raise Torn("is still open for writing")
    width_at, addresses_at = _LAYOUTS[version]
    width = fixed[width_at]
    end = int.from_bytes(file.read(addresses_at + 2 * width, width, "its superblock"), "little")
    file.must_reach(end, "its data")
    # The superblock is brought up to date last, so a longer file may be one that is being written.
    return end == file.size
