"""Turn numba's report into a message that starts with the cause and the user's line."""

from minirt.native.read_only import READ_ONLY_ADVICE


def explain(error: Exception, kernel: str) -> str:
    text = str(error)
    advice = READ_ONLY_ADVICE if "readonly" in text else ""
    return f"Kernel {kernel} cannot be compiled. {advice}\n{text}"
