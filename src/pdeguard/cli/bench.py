"""`pdeguard bench`."""


def bench() -> None:
    raise NotImplementedError
