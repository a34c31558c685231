"""Importing this names a missing library of the `engine` extra. The schemes need none."""

try:
    import huggingface_hub  # noqa: F401
    import safetensors  # noqa: F401
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        f"{error.name} is missing: the engine needs its extra, fusedops[engine]"
    ) from None
