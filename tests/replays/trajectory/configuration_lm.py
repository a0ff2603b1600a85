from dataclasses import dataclass


@dataclass
class Config:
    vocab_size: int = 256
    width: int = 16
