"""HDF5, as Keras writes it. The superblock says where the file ends."""

from ckptsync.formats.file import File, Torn, Unsupported

MAGIC = b"\x89HDF\r\n\x1a\n"

# For each version of the superblock: the offsets of an address's width, of the flags and of the first address.
_LAYOUTS = {0: (13, 20, 24), 1: (13, 20, 28), 2: (9, 11, 12), 3: (9, 11, 12)}


def is_complete(file: File) -> bool:
    fixed = file.read(0, 24, "its superblock")
    version = fixed[8]
    if version not in _LAYOUTS:
        raise Unsupported
    width_at, flags_at, addresses_at = _LAYOUTS[version]
    width, is_open = fixed[width_at], fixed[flags_at] & 1
    # Before version 3 the flag binds nobody, and a file that has it set still opens.
    if is_open and version == 3:
        raise Torn("is still open for writing")
    end = int.from_bytes(file.read(addresses_at + 2 * width, width, "its superblock"), "little")
    file.must_reach(end, "its data")
    return end == file.size and not is_open
