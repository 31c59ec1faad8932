"""A versioned FUSE filesystem on PostgreSQL. Start from pgfs.open(), or from pgfs.aio.open() in async code."""

__version__ = "0.1.0"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pgfs.exports import *  # noqa: F403
else:
    # The public names load on first use, since every command imports this package and most need few of them.

    def __getattr__(name: str) -> object:
        import importlib.util

        if name == "aio":
            return importlib.import_module("pgfs.aio")
        if name == "__all__" or not (name.startswith("_") or importlib.util.find_spec(f"pgfs.{name}")):
            exports = importlib.import_module("pgfs.exports")
            if name in ("__all__", *exports.__all__):
                return getattr(exports, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]
