"""The version that every pickle of this package starts with."""

PICKLE_VERSION = 1


def check_pickle_version(version: int) -> None:
    if version != PICKLE_VERSION:
        raise ValueError(f"this pickle has format version {version}, but this release reads {PICKLE_VERSION}")
