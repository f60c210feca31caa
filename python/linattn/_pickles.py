"""The version that every pickle of this package starts with."""

# Version 2 added the fingerprint of a model's tokenizer.
PICKLE_VERSION = 2


def check_pickle_version(version: int) -> None:
    if version not in range(1, PICKLE_VERSION + 1):
        raise ValueError(f"this pickle has format version {version}, but this release reads up to {PICKLE_VERSION}")
