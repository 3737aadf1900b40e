"""What the alias says about the parts of tensordict that tdfunc lacks."""

from typing import NoReturn


def lacking(name: str) -> str:
    """The message for a name or an option that is missing."""
    return f"{name} is not part of tdfunc, which stands in for tensordict here. See docs/migration.md in tdfunc."


class Placeholder(type):
    """The type of a class that exists only so that importing it succeeds. Nothing is an instance of it."""

    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(lacking(cls.__name__))

    def __getattr__(cls, name: str) -> NoReturn:
        raise AttributeError(lacking(f"{cls.__name__}.{name}"))
