"""A Hugging Face Hub on loopback, for the unmodified `huggingface_hub` and `hf_xet` clients.

    with LoopbackHub() as hub:
        subprocess.run(["hf", "upload", "me/run", "checkpoint-500"], env=hub.env(home), check=True)

`python -m ckptsync.testing` runs one by itself.

It serves model repos, buckets, Xet storage and the basic git-LFS transfer. Where the real Hub's behaviour is not
documented it takes the harsher reading, and it trusts the hashes that clients claim. A restart empties it. It has
no global dedup, no dataset repos and no check of a card's metadata.
"""

from ckptsync.testing.loopback import LoopbackHub

__all__ = ["LoopbackHub"]
