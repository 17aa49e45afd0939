"""`pdeguard simulate`."""


def simulate() -> None:
    raise NotImplementedError
