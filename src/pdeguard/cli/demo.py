"""`pdeguard demo`."""


def demo() -> None:
    raise NotImplementedError
