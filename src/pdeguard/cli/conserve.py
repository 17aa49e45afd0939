"""`pdeguard conserve`."""


def conserve() -> None:
    raise NotImplementedError
